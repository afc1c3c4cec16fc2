"""The config and tokenizer of a model that starts from random weights."""

from pathlib import Path
from typing import Any

import transformers

from zerotune.config.derived import DEFAULT_MAX_LEN
from zerotune.errors import UserError, suggestion
from zerotune.models.structure import first_position

FEED_FORWARD_KEYS = (
    "intermediate_size",
    "n_inner",
    "ffn_dim",
    "d_ff",
    "encoder_ffn_dim",
    "decoder_ffn_dim",
    "hidden_dim",
)
WORDPIECE_MARKS = ("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]")


def new_config(name: str, stated: Any, tokenizer: Any | None, max_len: int | None) -> Any:
    """What the file leaves open follows from the run, not from the published model's sizes."""
    kind = str(stated.get("model_type")) if isinstance(stated, dict) else "None"
    if kind not in transformers.CONFIG_MAPPING:
        hint = suggestion(kind, transformers.CONFIG_MAPPING.keys())
        raise UserError(f'{name} must be a config with a model_type that transformers knows, such as "llama".{hint}')
    published = transformers.CONFIG_MAPPING[kind]()
    aliases, known = published.attribute_map, published.to_dict()
    settings = {aliases.get(key, key): value for key, value in stated.items() if value is not None}
    hidden = settings.get(aliases.get("hidden_size", "hidden_size"), published.hidden_size)
    implied: dict[str, Any] = dict.fromkeys(FEED_FORWARD_KEYS, 4 * hidden)
    if tokenizer is not None:
        implied |= {f"{mark}_token_id": getattr(tokenizer, f"{mark}_token_id") for mark in ("pad", "bos", "eos")}
        implied["vocab_size"] = len(tokenizer)
    elif "vocab_size" not in settings:
        raise UserError(f"{name} gives no vocab_size, and has no tokenizer. Give --tokenizer_name or --vocab_file.")
    implied = {key: value for key, value in implied.items() if key in known}
    if published.is_encoder_decoder and tokenizer is not None:
        implied["decoder_start_token_id"] = tokenizer.pad_token_id
    try:
        config = type(published).from_dict(implied | settings)
    except Exception as error:  # Each config class validates in its own way.
        raise UserError(f"{name} is not a valid {kind} config: {' '.join(str(error).split())}") from None
    positions = aliases.get("max_position_embeddings", "max_position_embeddings")
    if positions in known and positions not in settings:
        setattr(config, positions, (max_len or DEFAULT_MAX_LEN) + first_position(config))
    return config


def wordpiece_tokenizer(path: Path) -> Any:
    try:
        tokens = path.read_text(encoding="utf-8-sig").rstrip("\n").split("\n")
    except (OSError, UnicodeError) as error:
        raise UserError(f"Cannot read --vocab_file {path} as UTF-8 text: {error}.") from None
    if missing := [mark for mark in WORDPIECE_MARKS if mark not in tokens]:
        raise UserError(f"--vocab_file {path} lacks {', '.join(missing)}. Add each on a line of its own.")
    vocabulary = {token: index for index, token in enumerate(tokens)}
    if len(vocabulary) < len(tokens):
        line = next(index for index, token in enumerate(tokens) if vocabulary[token] != index)
        raise UserError(f"--vocab_file {path}, line {line + 1}: {tokens[line]!r} comes again later. Keep one.")
    is_cased = any(token.isascii() and token.isalpha() and not token.islower() for token in tokens)
    return transformers.BertTokenizer(vocab=vocabulary, do_lower_case=not is_cased)
