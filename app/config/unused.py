"""Options that were given a value, and that the other options leave without effect."""

from dataclasses import fields
from typing import Any

from zerotune.config.derived import RunLength
from zerotune.config.options import GenerateOptions, RunOptions

# Whether it applies, the reason, the options' section, and their names.
Case = tuple[Any, str, Any, str]


def unused_options(options: RunOptions, kind: str, source_count: int, length: RunLength) -> list[str]:
    """A line for each. `options` are settled; `kind` is the model's."""
    tuning, schedule, engine, batch = options.tuning, options.schedule, options.engine, options.batch
    method, shape, objective = tuning.train_type, schedule.lr_scheduler_type, options.data.objective
    with_method, with_shape = f"with --train_type {method}", f"with --lr_scheduler_type {shape}"
    is_cosine = "cosine" in shape or (shape == "warmup_decay" and schedule.use_cosine)
    is_polynomial = shape in ("polynomial", "warmup_decay") and not is_cosine
    has_answers = options.evaluation.eval_metrics
    return _lines(
        (method != "lora", with_method, tuning, "lora_dim lora_alpha lora_dropout lora_module_name"),
        (method != "freeze", with_method, tuning, "freeze_module_name"),
        (method != "ptuning", with_method, tuning, "pre_seq_len prefix_projection"),
        (objective != "dpo", f"with the objective {objective}", options.objectives, "dpo_beta"),
        (kind != "masked", f"with a {kind} model", options.objectives, "mask_probability disable_nsp"),
        (shape == "constant", with_shape, schedule, "lr_end decay_steps"),
        (shape != "warmup_decay", with_shape, schedule, "use_cosine"),
        (not is_cosine, with_shape, schedule, "num_cycles"),
        (not is_polynomial, with_shape, schedule, "power"),
        (schedule.warmup_steps is not None, "beside --warmup_steps", schedule, "warmup_ratio"),
        (length.warmup_steps == 0, "without warm-up steps", schedule, "warmup_type warmup_lr_init"),
        (batch.max_steps, "beside --max_steps", batch, "num_train_epochs"),
        (source_count == 1 and batch.mix == "temperature", "with one source", batch, "mix_temperature"),
        (engine.gradient_checkpointing is False, "without recomputation", engine, "recompute_granularity"),
        (engine.precision == "fp32", "in fp32", engine, "attention_softmax_fp32"),
        (not has_answers, "without --eval_metrics", options.evaluation, "max_new_tokens"),
    )


def unused_in_generation(options: GenerateOptions) -> list[str]:
    return _lines(
        (
            not options.input_path,
            "without --input_path",
            options,
            "prompt_key prompt_format ignore_columns encoding batch_size",
        ),
        (not options.temperature, "without --temperature", options, "seed"),
    )


def _lines(*cases: Case) -> list[str]:
    """Defaults are passed over, since a run's config.yaml states every option."""
    return [
        f"--{member.name} has no effect {reason}."
        for applies, reason, section, names in cases
        for member in fields(section)
        if applies and member.name in names.split() and getattr(section, member.name) != member.default
    ]
