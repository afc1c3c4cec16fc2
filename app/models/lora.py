"""LoRA through PEFT: which layers get an adapter, and loading one."""

from collections.abc import Sequence
from typing import Any

import peft

from zerotune.config.options import TuningOptions
from zerotune.config.values import comma_list
from zerotune.errors import UserError, suggestion
from zerotune.models.files import reading
from zerotune.models.loading import gathered
from zerotune.models.source import ModelSource
from zerotune.models.structure import blocks_of, name_of
from zerotune.models.vocabulary import embedding_parameters, untrained_tokens

TASKS = {"causal": "CAUSAL_LM", "seq2seq": "SEQ_2_SEQ_LM", "masked": None}


def load_lora(model: Any, source: ModelSource, dropout: float = 0.0) -> Any:
    assert source.adapter
    with reading(source.adapter):
        config = peft.PeftConfig.from_pretrained(source.adapter)
        config.lora_dropout, config.inference_mode = dropout, False
        config.init_lora_weights = _plain_init(source, config)
        with gathered(embedding_parameters(model) if config.trainable_token_indices else ()):
            adapted = peft.get_peft_model(model, config)
        if next(model.parameters()).is_meta:
            return adapted
        saved = peft.load_peft_weights(source.adapter, device="cpu")
    try:
        with gathered([parameter for parameter in adapted.parameters() if parameter.requires_grad], writing=True):
            report = peft.set_peft_model_state_dict(adapted, saved)
        misfits = report.unexpected_keys + [key for key in report.missing_keys if "lora_" in key]
    except RuntimeError as error:
        misfits = [line.strip() for line in str(error).splitlines()[1:]]
    if misfits:
        raise UserError(f"The adapter {source.adapter} does not fit the model {source.base}: {misfits[0]}")
    return adapted


def _plain_init(source: ModelSource, config: Any) -> bool:
    if str(config.init_lora_weights).lower().startswith(("pissa", "olora", "corda", "loftq")):
        raise UserError(
            f"The adapter {source.adapter} changes its base ({config.init_lora_weights}). Convert it to plain LoRA."
        )
    return True


def add_lora(model: Any, source: ModelSource, options: TuningOptions, special_ids: Sequence[int]) -> Any:
    names = comma_list(options.lora_module_name)
    is_default = names in ([], ["all"], ["all-linear"])
    with gathered(embedding_parameters(model) if special_ids or source.given_token_ids else ()):
        # LoRA cannot teach a token whose embedding was never trained, so those rows train too.
        tokens = sorted({*source.given_token_ids, *untrained_tokens(model, special_ids)})
        holders = [model.get_input_embeddings(), model.get_output_embeddings()][: len(embedding_parameters(model))]
        config = peft.LoraConfig(
            task_type=TASKS[source.kind],
            r=options.lora_dim,
            lora_alpha=int(options.lora_alpha) if options.lora_alpha.is_integer() else options.lora_alpha,
            lora_dropout=options.lora_dropout,
            target_modules=_linear_names(model) if is_default else _checked(model, names),
            trainable_token_indices={name_of(model, holder): tokens for holder in holders} if tokens else None,
        )
        try:
            return peft.get_peft_model(model, config)
        except ValueError as error:
            raise UserError(f"LoRA cannot adapt {', '.join(sorted(config.target_modules))}: {error}") from None


def _adaptable(model: Any, kinds: tuple[str, ...]) -> list[str]:
    return [
        name for name, module in model.named_modules() if any(cls.__name__ in kinds for cls in type(module).__mro__)
    ]


def _linear_names(model: Any) -> list[str]:
    """The linear layers of the blocks, by last name where that picks nothing else."""
    blocks = tuple(f"{name_of(model, block)}." for block in blocks_of(model))
    chosen = {name for name in _adaptable(model, ("Linear", "Conv1D")) if name.startswith(blocks)}
    if "mamba" in model.config.model_type or model.config.model_type in ("falcon_h1", "nemotron_h"):
        chosen = {name for name in chosen if not name.endswith(".out_proj")}  # Their kernels read it directly.
    taken = {name.rpartition(".")[2] for name, _ in model.named_modules() if name not in chosen}
    return sorted({name if name.rpartition(".")[2] in taken else name.rpartition(".")[2] for name in chosen})


def _checked(model: Any, names: list[str]) -> list[str]:
    adaptable = _adaptable(model, ("Linear", "Conv1D", "Embedding"))
    known = list(dict.fromkeys(name.rpartition(".")[2] for name in adaptable))
    for name in names:
        if not any(f".{module}".endswith(f".{name}") for module in adaptable):
            raise UserError(
                f"--lora_module_name {name} matches no linear layer.{suggestion(name, known)} "
                f"This model has {', '.join(known)}."
            )
    return names
