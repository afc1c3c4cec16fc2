"""`zerotune export`: a standalone model, with its adapter merged."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from zerotune import new_folder, ranks
from zerotune.commands.preparation import prompt_settings
from zerotune.config.options import ExportOptions, ModelOptions
from zerotune.config.values import Values, build
from zerotune.errors import ReportedError, UserError, cause_and_remedy
from zerotune.models import chatglm
from zerotune.models.allocator import frugal_loading
from zerotune.models.files import read_file, read_json, stored_weights
from zerotune.models.loading import DTYPES, load_base
from zerotune.models.source import NOTES_FILE, ModelSource
from zerotune.models.tuning import merged
from zerotune.models.writing import companion_files, is_finite, saved_tensors, write_model

ADAPTER_NOTES = {"format", "base_fingerprint", "base_checksum", "load_in_4bit", "row_starts"}
CHATGLM_CODE = ("configuration_chatglm.py", "modeling_chatglm.py", "tokenization_chatglm.py", "quantization.py")


def run(given: Values) -> None:
    options = build(ExportOptions, given)
    folder, source = options.output_dir, ModelSource.find(build(ModelOptions, given))
    is_chatglm = isinstance(source.config, chatglm.ChatGLMConfig)
    if source.adapter_method == "ptuning":
        raise UserError(
            f"{source.name} is a prefix, which no weights can take in. Load it with PEFT or zerotune generate."
        )
    if options.layout == "original" and not is_chatglm:
        raise UserError(f"--layout original is for ChatGLM, and {source.base} has only one layout. Leave it out.")
    ranks.say(f"Weights: {source}")
    try:
        with new_folder.filling(folder, last=("config.json",)) as aside:
            _write(source, options, aside)
    except OSError as error:
        raise ReportedError(
            f"Cannot write {folder}: {cause_and_remedy(error, folder)}, or choose another --output_dir."
        ) from None
    ranks.say(f"Saved {folder}")


def _write(source: ModelSource, options: ExportOptions, folder: Path) -> None:
    model = _merged_model(source, options.save_dtype or ("fp16" if source.config.dtype == torch.float16 else "bf16"))
    tokenizer, originals = source.tokenizer, {}
    if options.layout == "original":
        originals = _published_files(source)
    elif isinstance(model, chatglm.ChatGLM2ForCausalLM):
        model, tokenizer = chatglm.to_native(model, tokenizer), tokenizer and chatglm.with_chat_template(tokenizer)
    elif isinstance(source.config, chatglm.ChatGLMConfig):
        vars(model.config).pop("auto_map", None)
    template, _ = prompt_settings(source, "auto", None)
    notes = {name: source.notes[name] for name in source.notes if name not in ADAPTER_NOTES}
    if tokenizer is not source.tokenizer:
        notes.pop("mode", None)  # Its chat template now says the same.
    companions = companion_files(model, tokenizer, template.stop_ids if template else [], notes, folder) | originals
    write_model(model, {name: tensor.detach() for name, tensor in saved_tensors(model).items()}, companions, folder)


@torch.no_grad()
def _merged_model(source: ModelSource, dtype: str) -> Any:
    source = replace(source, wants_pair_head=any("seq_relationship" in name for name, _ in stored_weights(source.base)))
    in_4bit = source.notes.get("load_in_4bit", False)  # Such an adapter has learnt to suit the rounded weights.
    with frugal_loading():
        model = load_base(source, dtype, torch.device("cpu"), in_4bit)
    model = model.dequantize(dtype=DTYPES[dtype]) if in_4bit else model
    model = merged(model, source) if source.adapter else model
    for name, weight in model.named_parameters():
        weight.data = weight.data.to(DTYPES[dtype])
        if not is_finite(weight):
            remedy = "It overflows fp16: use --save_dtype bf16." if dtype == "fp16" else "The model is damaged."
            raise UserError(f"The weight {name} is not finite in {dtype}. {remedy}")
    return model


def _published_files(source: ModelSource) -> dict[Path, bytes]:
    """The checkpoint's own code, copied and never run, and the tokenizer settings that name it."""
    holder: str | None = source.base
    while holder and not read_file(holder, CHATGLM_CODE[1]):
        holder = read_json(holder, NOTES_FILE).get("started_from") if Path(holder).is_dir() else None
    if not holder:
        ranks.say(
            f"{source.base} has no {CHATGLM_CODE[1]}, so the export holds no code. Copy it in from the published model."
        )
        return {}
    contents = {Path(name): read_file(holder, name) for name in (*CHATGLM_CODE, "tokenizer_config.json")}
    return {name: content for name, content in contents.items() if content is not None}
