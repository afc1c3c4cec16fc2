"""A model's files, in a folder or on the hub."""

import json
import pickle
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from transformers.utils import cached_file

from zerotune.errors import ReportedError, UserError

WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin", "adapter_model.safetensors", "adapter_model.bin")


@contextmanager
def reading(name: str) -> Iterator[None]:
    """Turns the libraries' complaints about a model's files into one line."""
    try:
        yield
    except pickle.UnpicklingError:
        raise UserError(
            f"The .bin files of {name} are damaged, or hold code beside weights. Download them again."
        ) from None
    except (OSError, ValueError, KeyError, ImportError, SafetensorError) as error:
        cause = str(error).strip().partition("\n")[0]
        if "trust_remote_code" in str(error):
            cause = "it comes with code of its own. If you trust that code, pass --trust_remote_code."
        elif isinstance(error, OSError) and not Path(name).exists():
            cause = f"there is no such folder, and it did not come from the hub. {cause}"
        raise UserError(f"Cannot load --model_name_or_path {name}: {cause}") from None


@contextmanager
def interpreting(name: str) -> Iterator[None]:
    """As `reading`, around code that takes a config or a tokenizer at its word, and may fail on it in any way."""
    try:
        with reading(name):
            yield
    except ReportedError:
        raise
    except Exception as error:
        raise UserError(
            f"Cannot load --model_name_or_path {name}: its config or tokenizer is not valid "
            f"({type(error).__name__}: {' '.join(str(error).split())[:300]}). Mend it, or download it again."
        ) from None


def find_file(source: str | Path, name: str) -> Path | None:
    if not source or Path(source).is_file():
        return None
    # Offline, a file that is absent from the hub cannot be told from one that was never downloaded.
    path = cached_file(
        str(source), name, _raise_exceptions_for_missing_entries=False, _raise_exceptions_for_connection_errors=False
    )
    return Path(path) if path else None


def read_file(source: str | Path, name: str) -> bytes | None:
    path = find_file(source, name)
    return path.read_bytes() if path else None


def read_json(source: str | Path, name: str) -> dict[str, Any]:
    """A JSON file's settings; none if there is no such file."""
    try:
        return json.loads(read_file(source, name) or b"{}")
    except ValueError as error:
        raise UserError(f"{source}: {name} is not valid JSON ({error}). Download it again.") from error


def _weight_files(source: str) -> list[Path]:
    for name in WEIGHT_FILES:
        if path := find_file(source, name):
            return [path]
        if index := read_json(source, f"{name}.index.json"):
            return [Path(cached_file(source, shard)) for shard in sorted(set(index["weight_map"].values()))]
    raise UserError(f"{source} holds no weights. To start from random ones, pass --from_scratch.")


def stored_weights(source: str) -> Iterator[tuple[str, torch.Tensor]]:
    """Mapped, not read: only what the caller touches is fetched from disk."""
    with reading(source):
        for path in _weight_files(source):
            if path.suffix == ".safetensors":
                with safe_open(path, "pt") as file:
                    names = file.keys()
                for name in names:
                    with safe_open(path, "pt") as file:  # Closing it after each tensor gives its pages back.
                        yield name, file.get_tensor(name)
                continue
            try:
                yield from torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path)).items()
            except (RuntimeError, EOFError):
                raise UserError(f"{path} is cut short or damaged. Download it again.") from None
