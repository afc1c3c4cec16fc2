"""Writes a model or adapter in the layout of transformers or PEFT, and reads it back to verify."""

import copy
import json
import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import peft
import torch
from safetensors import safe_open
from torch import Tensor
from transformers import AutoTokenizer

from zerotune import durable
from zerotune.errors import ReportedError
from zerotune.models.generation import all_stop_ids
from zerotune.models.prefix import prefix_of
from zerotune.models.source import NOTES_FILE, NOTES_FORMAT

TOKENIZER_PROBE = "Zero 零 🙂\n  tune"
SHARD_SIZE = "4GB"


def saved_tensors(model: Any) -> dict[str, Tensor]:
    """What a save holds: of an adapter only what trains. `model` may be PEFT's wrapper."""
    if isinstance(model, peft.PeftModel) or prefix_of(model):
        return {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    return model.state_dict(keep_vars=True)


def is_finite(weight: Tensor) -> bool:
    """Needs no memory, unlike `isfinite`."""
    return weight.numel() == 0 or all(bound.isfinite() for bound in weight.aminmax())


def companion_files(
    model: Any, tokenizer: Any | None, stop_ids: list[int], notes: dict[str, Any], output_dir: Path
) -> dict[Path, bytes]:
    """What lies beside the weights: tokenizer, template, generation config and our notes.

    They are made in `output_dir`, because a node's temporary folder is often small or full.
    """
    with tempfile.TemporaryDirectory(prefix=durable.ASIDE, dir=output_dir) as name:
        folder = Path(name)
        (folder / NOTES_FILE).write_text(json.dumps({"format": NOTES_FORMAT} | notes, indent=2) + "\n")
        if model.can_generate():
            generation = copy.deepcopy(model.generation_config)
            generation.eos_token_id, generation._from_model_config = all_stop_ids(model, stop_ids) or None, False
            generation.to_json_file(folder / "generation_config.json")
        if tokenizer is not None:
            with _writing_errors():
                tokenizer.save_pretrained(folder)
            _verify_tokenizer(tokenizer, folder)
        return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@contextmanager
def _writing_errors() -> Iterator[None]:
    """tokenizers and safetensors report the system's errors only as text."""
    try:
        yield
    except Exception as error:
        if found := re.search(r"os error (\d+)", str(error)):
            raise OSError(int(found[1]), os.strerror(int(found[1]))) from None
        raise


def _verify_tokenizer(tokenizer: Any, folder: Path) -> None:
    if "auto_map" in tokenizer.init_kwargs:  # Reading it back would run its code again.
        return
    copied = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    if (
        copied.encode(TOKENIZER_PROBE) != tokenizer.encode(TOKENIZER_PROBE)
        or copied.chat_template != tokenizer.chat_template
    ):
        raise ReportedError(f"The tokenizer of {tokenizer.name_or_path} comes back changed when it is saved and read.")


@_writing_errors()
def write_model(model: Any, weights: dict[str, Tensor], companions: dict[Path, bytes], folder: Path) -> None:
    """`weights` stand for `saved_tensors(model)`, on the host and in the type to save."""
    expected = list({(weight.data_ptr(), weight.shape): weight for weight in weights.values()}.values())
    if prefix := prefix_of(model):
        expected = [prefix.save(expected, model.name_or_path, folder)]
    elif isinstance(model, peft.PeftModel):
        model.save_pretrained(folder, state_dict=dict(weights), save_embedding_layers=False)
        (folder / "README.md").unlink(missing_ok=True)  # an empty form
    else:
        model.save_pretrained(folder, state_dict=dict(weights), max_shard_size=SHARD_SIZE)
        config = copy.deepcopy(model.config)
        config.dtype = max(expected, key=Tensor.numel).dtype
        config.save_pretrained(folder)
    for name, content in companions.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(content)
    _verify_weights(folder, expected)


def _verify_weights(folder: Path, expected: list[Tensor]) -> None:
    """Saving may rename, split and join tensors, so compare what survives that: their count and sum of bits."""

    def digest(tensor: Tensor) -> Tensor:
        words = tensor.reshape(-1).view(torch.uint8 if tensor.itemsize == 1 else torch.int16)
        return torch.tensor([tensor.numel(), int(words.numpy().sum(dtype="int64"))])

    def stored_digest(path: Path, name: str) -> Tensor:
        with safe_open(path, "pt") as file:  # Closing it after each tensor gives its pages back.
            return digest(file.get_tensor(name))

    found = torch.zeros(2, dtype=torch.int64)
    for path in folder.glob("*.safetensors"):
        with safe_open(path, "pt") as file:
            found += sum(stored_digest(path, name) for name in file.keys())  # noqa: SIM118
    if not (found[0] > 0 and found.equal(sum(map(digest, expected), torch.zeros_like(found)))):
        raise ReportedError(f"The weights read back from {folder} are not the ones that were written.")
