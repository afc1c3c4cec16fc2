"""Hashes that tell when two things would make the same tokens."""

import hashlib
import json
from pathlib import Path
from typing import Any

PROBE = " A probe: Ünïcödé, 你好，世界！ don't  1234.50\tx\n\nＡ 🙂 "


def digest_of(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def tokenizer_fingerprint(tokenizer: Any | None) -> str | None:
    """Survives saving and loading, and a new version of the libraries. Shards carry it."""
    if tokenizer is None:
        return None
    vocabularies = [tokenizer.get_vocab(), getattr(tokenizer, "target_encoder", None)]
    return digest_of([vocabularies, tokenizer.encode(PROBE), tokenizer.eos_token_id])


def tokenizer_signature(tokenizer: Any) -> str:
    """Changes with anything in the tokenizer, at the price of sometimes changing without need. The cache uses it."""
    settings = [type(tokenizer).__name__, tokenizer.special_tokens_map, tokenizer.split_special_tokens]
    settings += [tokenizer.chat_template, tokenizer(text_target=PROBE)["input_ids"], tokenizer.encode(PROBE)]
    if tokenizer.is_fast:  # Encoding the probe has also undone any truncation and padding that an earlier call set.
        return digest_of([settings, tokenizer.backend_tokenizer.to_str()])
    paths = (tokenizer.init_kwargs.get(name) for name in tokenizer.vocab_files_names)
    files = [file_digest(Path(path)) for path in paths if isinstance(path, str) and Path(path).is_file()]
    return digest_of([settings, files, tokenizer_fingerprint(tokenizer)])
