"""Writes the trained model or adapter: aside, read back, then renamed into place."""

import copy
import json
import shutil
from pathlib import Path
from typing import Any

import peft
import torch
from deepspeed.utils import safe_get_full_fp32_param
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn
from transformers import AutoTokenizer

from zerotune import ranks
from zerotune.data.templates import Template
from zerotune.errors import ReportedError
from zerotune.models.loading import DTYPES, gathered
from zerotune.models.source import NOTES_FILE, NOTES_FORMAT

TOKENIZER_PROBE = "Zero 零 🙂\n  tune"


def save_model(
    engine: Any, model: Any, folder: Path, dtype: str, template: Template | None, system_prompt: str | None
) -> None:
    """All ranks call this, and rank 0 writes. `model` may be PEFT's wrapper."""
    weights = _collect(engine, model, DTYPES[dtype])
    overflows = dtype == "fp16" and not all(weight.isfinite().all() for weight in weights.values())
    if any(ranks.gather(overflows)):
        ranks.say("Some weights overflow fp16, so all are saved as bf16.")
        weights.clear()
        return save_model(engine, model, folder, "bf16", template, system_prompt)
    if ranks.rank() == 0:
        aside = folder.with_name(f".{folder.name}.partial")
        shutil.rmtree(aside, ignore_errors=True)
        try:
            _verify_weights(aside, _write_weights(model, weights, aside, DTYPES[dtype]))
            _write_text_settings(model, aside, template, system_prompt)
        except (OSError, SafetensorError) as error:
            raise ReportedError(f"Cannot write {folder}: {error}") from None
        for path in aside.glob("*.safetensors"):  # The library makes them private, whatever the umask.
            path.chmod(aside.stat().st_mode & 0o666)
        aside.rename(folder)
    return ranks.check_in()


def _collect(engine: Any, model: Any, dtype: torch.dtype) -> dict[str, Tensor]:
    """The weights to save, on rank 0's host. Trained ones come from the optimizer's fp32 copy."""
    is_adapter = isinstance(model, peft.PeftModel)
    unsharded_masters: dict[nn.Parameter, Tensor] = {}
    if hasattr(engine.optimizer, "fp32_groups"):  # stage 0 in 16 bits
        for group, masters in zip(engine.optimizer.fp16_groups, engine.optimizer.fp32_groups, strict=True):
            unsharded_masters |= zip(group, masters, strict=True)

    copies: dict[Tensor, Tensor] = {}  # Tied weights stay one tensor.
    held = model.state_dict(keep_vars=True)
    if is_adapter:
        held = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    for tensor in dict.fromkeys(held.values()):
        whole = unsharded_masters.get(tensor)
        if whole is None and tensor.requires_grad and engine.zero_optimization():
            whole = safe_get_full_fp32_param(tensor)
        with gathered([tensor] if whole is None else []):
            if ranks.rank() == 0:
                saved_type = dtype if isinstance(tensor, nn.Parameter) and tensor.is_floating_point() else tensor.dtype
                copies[tensor] = (tensor if whole is None else whole).detach().to("cpu", saved_type, copy=True)
    return {name: copies[tensor] for name, tensor in held.items() if tensor in copies}


def _write_weights(model: Any, weights: dict[str, Tensor], folder: Path, dtype: torch.dtype) -> list[Tensor]:
    """Returns the tensors that the files must hold."""
    expected = list(dict.fromkeys(weights.values()))
    if isinstance(model, peft.PeftModel):
        model.save_pretrained(folder, state_dict=weights, save_embedding_layers=False)
        (folder / "README.md").unlink(missing_ok=True)  # an empty form
    else:
        model.save_pretrained(folder, state_dict=weights)
        model.config.dtype = dtype
        model.config.save_pretrained(folder)
    return expected


def _verify_weights(folder: Path, expected: list[Tensor]) -> None:
    """Saving may rename, split and join tensors, so compare what survives that: their count and sum of bits."""

    def digest(tensor: Tensor) -> Tensor:
        words = tensor.reshape(-1).view(torch.uint8 if tensor.itemsize == 1 else torch.int16)
        return torch.tensor([tensor.numel(), sum(int(part.sum(dtype=torch.int64)) for part in words.split(1 << 22))])

    found = torch.zeros(2, dtype=torch.int64)
    for path in folder.glob("*.safetensors"):
        with safe_open(path, "pt") as file:
            found += sum(digest(file.get_tensor(name)) for name in file.keys())  # noqa: SIM118
    if not (found[0] > 0 and found.equal(sum(map(digest, expected), torch.zeros_like(found)))):
        raise ReportedError(f"The weights read back from {folder} are not the ones that were trained.")


def _write_text_settings(model: Any, folder: Path, template: Template | None, system_prompt: str | None) -> None:
    if template is None:
        return
    generation = copy.deepcopy(model.generation_config)
    own_stops = generation.eos_token_id if isinstance(generation.eos_token_id, list) else [generation.eos_token_id]
    generation.eos_token_id = [token for token in dict.fromkeys(template.stop_ids + own_stops) if token is not None]
    generation._from_model_config = False
    generation.to_json_file(folder / "generation_config.json")
    notes = {"format": NOTES_FORMAT, "mode": template.mode, "system_prompt": system_prompt}
    (folder / NOTES_FILE).write_text(json.dumps(notes, indent=2) + "\n")

    template.tokenizer.save_pretrained(folder)
    if "auto_map" in template.tokenizer.init_kwargs:  # Reading it back would run its code again.
        return
    copied = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    is_same = copied.encode(TOKENIZER_PROBE) == template.tokenizer.encode(TOKENIZER_PROBE)
    if not (is_same and copied.chat_template == template.tokenizer.chat_template):
        raise ReportedError(f"The tokenizer read back from {folder} is not the one that training used.")
