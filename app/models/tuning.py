"""Tuning methods: which weights train."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import peft
import torch

from zerotune.config.options import TuningOptions
from zerotune.config.values import Values, comma_list
from zerotune.errors import UserError
from zerotune.models.files import reading
from zerotune.models.lora import add_lora, load_lora
from zerotune.models.prefix import SAVED_NAME, PrefixEncoder
from zerotune.models.source import ModelSource
from zerotune.models.structure import blocks_of, name_of

DEFAULT_TRAINED_BLOCKS = 2


def settle_tuning(source: ModelSource, options: TuningOptions, given: Values) -> TuningOptions:
    """An adapter that training continues from has its shape already."""
    if options.train_type == "ptuning" and source.kind != "causal":
        raise UserError(f"ptuning needs a causal model, and {source.base} is not one. Use --train_type lora.")
    if not source.adapter:
        return options
    if options.train_type != source.adapter_method:
        if "ptuning" in (options.train_type, source.adapter_method):
            raise UserError(
                f"{source.adapter} is a {source.adapter_method} adapter, from which --train_type "
                f"{options.train_type} cannot go on. Use --train_type {source.adapter_method}."
            )
        return options
    with reading(source.adapter):
        config = peft.PeftConfig.from_pretrained(source.adapter)
    if options.train_type == "ptuning":
        own: Values = {"pre_seq_len": config.num_virtual_tokens, "prefix_projection": False}
    else:
        targets = config.target_modules
        own = {
            "lora_dim": config.r,
            "lora_alpha": float(config.lora_alpha),
            "lora_module_name": targets if isinstance(targets, str) else ",".join(sorted(targets)),
        }
        options = replace(
            options,
            lora_dropout=given.get("lora_dropout", config.lora_dropout),
            load_in_4bit=given.get("load_in_4bit", source.notes.get("load_in_4bit", False)),
        )
    for name in sorted(own.keys() & given.keys()):
        if set(comma_list(str(own[name]))) != set(comma_list(str(given[name]))):
            raise UserError(f"The adapter {source.adapter} has {name} {own[name]}, not {given[name]}. Drop --{name}.")
    return replace(options, **own)


def as_saved(source: ModelSource) -> TuningOptions:
    """The options under which `tune` adds the source's adapter, if any, and nothing else."""
    return settle_tuning(source, TuningOptions(train_type=source.adapter_method or "all"), {})  # type: ignore[arg-type]


def tune(model: Any, source: ModelSource, options: TuningOptions, special_ids: Sequence[int] = ()) -> Any:
    """Works on a skeleton too, where it finds every mistake. `special_ids` are special tokens in the data."""
    dtype = model.dtype
    model = _with_method(model, source, options, special_ids)
    for parameter in model.parameters():  # PEFT makes adapters in fp32, and under ZeRO-3 nothing casts them.
        if parameter.requires_grad and not hasattr(parameter, "ds_id"):
            parameter.data = parameter.data.to(dtype)
    return model


def _with_method(model: Any, source: ModelSource, options: TuningOptions, special_ids: Sequence[int]) -> Any:
    if options.train_type == "lora" and source.adapter:
        return load_lora(model, source, options.lora_dropout)
    if options.train_type == "lora":
        return add_lora(model, source, options, special_ids)
    if options.train_type == "ptuning":
        return _add_prefix(model, source, options)
    if source.adapter:
        if any(hasattr(parameter, "ds_id") for parameter in model.parameters()):
            raise UserError(f"ZeRO-3 cannot merge the adapter {source.adapter}. Run zerotune export on it first.")
        model = merged(model, source).requires_grad_(True)
    if options.train_type == "freeze":
        _freeze(model, comma_list(options.freeze_module_name))
        if source.given_token_ids:
            model.get_input_embeddings().requires_grad_(True)
            model.get_output_embeddings().requires_grad_(True)
    return model


def merged(model: Any, source: ModelSource) -> Any:
    """The model with the source's LoRA added into its weights."""
    adapted = load_lora(model, source)
    head, embeddings = model.get_output_embeddings(), model.get_input_embeddings()
    if head.weight is embeddings.weight and any(
        isinstance(end, peft.tuners.lora.LoraLayer) for end in (head, embeddings)
    ):
        # An update of one must not reach the other.
        getattr(head, "base_layer", head).weight = torch.nn.Parameter(head.weight.clone())
        model.config.tie_word_embeddings = False
    return adapted.merge_and_unload()


def transformers_model(model: Any) -> Any:
    """The model inside PEFT's wrapper, adapters included."""
    return model.get_base_model() if isinstance(model, peft.PeftModel) else model


def _add_prefix(model: Any, source: ModelSource, options: TuningOptions) -> Any:
    encoder = PrefixEncoder(model.config, options.pre_seq_len, options.prefix_projection)
    if source.adapter:
        with reading(source.adapter):
            saved = peft.load_peft_weights(source.adapter, device="cpu")[SAVED_NAME]
        if saved.shape != encoder.embedding.shape:
            raise UserError(f"The prefix in {source.adapter} does not fit the layers of {source.base}.")
        encoder.embedding.data.copy_(saved)
    model.requires_grad_(False).prefix_encoder = encoder.to(model.dtype)
    return model


def _freeze(model: Any, parts: list[str]) -> None:
    parameters = list(model.named_parameters(remove_duplicate=False))
    top = blocks_of(model)[-DEFAULT_TRAINED_BLOCKS:]
    parts = parts or [f"{name_of(model, block)}." for block in top]
    for part in parts:
        if not any(part in name for name, _ in parameters):
            example = f"{name_of(model, top[-1])}.{next(top[-1].named_parameters())[0]}"
            raise UserError(f"--freeze_module_name {part} is part of no parameter's name. Names look like {example}.")
    trained = {parameter for name, parameter in parameters if any(part in name for part in parts)}
    for _, parameter in parameters:
        parameter.requires_grad_(parameter in trained)
