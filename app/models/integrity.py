"""Whether a model is the one that it is taken for: by the checksums beside it, and by its weights and config."""

import hashlib
import json
from pathlib import Path
from typing import Any

import torch
from xxhash import xxh3_128

from zerotune import checksums, ranks
from zerotune.errors import UserError
from zerotune.models.files import stored_weights

CHECKSUMS_FILE = "checksums.json"
CHECKSUMS_FORMAT = 1
CHUNK_ELEMENTS = 1 << 20
# Old checkpoints store these tables, which the model computes anew.
DERIVED_BUFFERS = ("inv_freq", ".attn.bias", ".attention.bias", ".masked_bias")
# Keys of a config that change nothing in what the model computes.
LABEL_KEYS = {"_name_or_path", "transformers_version", "architectures", "auto_map", "dtype", "use_cache"}


def write_checksums(folder: Path, files: dict[str, str]) -> None:
    (folder / CHECKSUMS_FILE).write_text(json.dumps({"format": CHECKSUMS_FORMAT, "files": files}, indent=2) + "\n")


def is_weights_file(name: str) -> bool:
    return name.endswith(".safetensors")


def first_changed(folder: Path, expected: dict[str, str]) -> str | None:
    """The name of a file that is gone or has another checksum. All ranks call this, and each reads a share."""

    def has_changed(name: str) -> bool:
        return not (folder / name).is_file() or checksums.of_file(folder / name) != expected[name]

    own = sorted(expected)[ranks.rank() :: ranks.count()]
    return ranks.first(next(filter(has_changed, own), None))


def refuse_changed_files(name: str, weights: bool) -> None:
    """Checks the weights of a folder that has checksums, or its other files. All ranks call this."""
    path = Path(name) / CHECKSUMS_FILE
    if not path.is_file():
        return
    try:
        listed = json.loads(path.read_bytes())["files"].items()
        expected = {file: checksum for file, checksum in listed if is_weights_file(file) == weights}
    except (ValueError, KeyError, TypeError, AttributeError):
        changed: str | None = CHECKSUMS_FILE
    else:
        changed = first_changed(path.parent, expected)
    if changed:
        raise UserError(
            f"{name} is damaged: {changed} is not as zerotune wrote it. Use another save or another copy. "
            f"If you changed it on purpose, remove {path}."
        )


def weights_checksum(source: str) -> str:
    """Of every weight. Renaming, resharding or widening them does not change it. All ranks call this, and share it."""
    weights = (weight for name, weight in stored_weights(source) if not name.endswith(DERIVED_BUFFERS))
    own = {
        _tensor_checksum(weight)
        for index, weight in enumerate(weights)
        if index % ranks.count() == ranks.rank() and weight.is_floating_point()
    }
    return xxh3_128(b"".join(sorted(set().union(*ranks.gather(own))))).hexdigest()


def _tensor_checksum(weight: torch.Tensor) -> bytes:
    digest = xxh3_128()
    for part in weight.flatten().split(CHUNK_ELEMENTS):
        narrow = part.bfloat16()  # Most models are stored so, and need no conversion.
        fits = narrow is part or narrow.to(part.dtype).equal(part)
        digest.update((narrow if fits else part.float()).view(torch.uint8).numpy())
    return digest.digest()


def weights_fingerprint(source: str) -> str:
    """Of each matrix's first and last row. Format 1 of runs and adapters knows a model by this alone."""
    rows = {
        weight.flatten(0, -2)[[0, -1]].float().numpy().tobytes()
        for _, weight in stored_weights(source)
        if weight.ndim > 1 and weight.is_floating_point()
    }
    return hashlib.sha256(b"".join(sorted(rows))).hexdigest()[:32]


def computing_settings(config: Any) -> dict[str, Any]:
    def without_labels(settings: dict[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in settings.items() if key not in LABEL_KEYS}

    return json.loads(config.to_json_string(use_diff=False), object_hook=without_labels)
