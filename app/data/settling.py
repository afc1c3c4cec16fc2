"""Fills in the data and batch options that follow from others, and refuses those that cannot apply."""

import codecs
import io
from dataclasses import replace
from pathlib import Path
from typing import Any

from zerotune.config import derived
from zerotune.config.data_options import (
    CLEANING_DEFAULTS,
    DEFAULT_MIX_TEMPERATURE,
    DEFAULT_TAR_SHUFFLE_N,
    BatchOptions,
    DataOptions,
    Mix,
)
from zerotune.data.reading.locations import absolute
from zerotune.errors import UserError

PROMPT_OPTIONS = ("prompt_key", "answer_key", "prompt_format", "answer_format")
# Shares typed as 0.33 0.33 0.33 are meant to add up.
SHARE_TOLERANCE = 0.011


def settle_files(options: DataOptions) -> DataOptions:
    """All that can be settled without the model."""
    try:
        io.TextIOWrapper(io.BytesIO(), options.encoding)
    except LookupError:
        raise UserError(f"--encoding {options.encoding} is not a text encoding that Python knows.") from None
    if not (options.src_file_name or options.eval_src_file_name):
        _refuse(options, "has no effect without --src_file_name", "reverse_lang_direction", "src_tags")
    if not options.src_file_name:
        _refuse(options, "has no effect without --src_file_name", "clean")
    if not options.clean:
        _refuse(options, "has no effect without --clean", *CLEANING_DEFAULTS)
    if options.text_key:
        _refuse(options, "is for prompts and answers, and --text_key for plain text", *PROMPT_OPTIONS)
    for part in ("prompt", "answer"):
        if getattr(options, f"{part}_format"):
            _refuse(options, f"and --{part}_format both say where the {part} is", f"{part}_key")
    if options.val_size and options.val_size > 1 and not options.val_size.is_integer():
        raise UserError(f"--val_size {options.val_size:g} is neither a share below 1 nor a whole number of rows.")
    if options.tar_files and len(options.tar_files) != len(options.metadata_file):
        raise UserError(
            f"--tar_files gives {len(options.tar_files)} patterns for {len(options.metadata_file)} in --metadata_file. "
            "Give one for each, in quotes so that the shell does not expand it."
        )
    changes: dict[str, Any] = {
        name: tuple(map(absolute, getattr(options, name))) for name in ("train_path", "eval_path", "test_path")
    }
    if options.chat_template and (template := Path(options.chat_template).expanduser()).exists():
        changes["chat_template"] = str(template.resolve())
    if options.clean:
        changes |= {name: value for name, value in CLEANING_DEFAULTS.items() if getattr(options, name) is None}
    tar_files = tuple(str(Path(pattern).expanduser().absolute()) for pattern in options.tar_files)
    return replace(options, encoding=codecs.lookup(options.encoding).name, tar_files=tar_files, **changes)


def check_objective(options: DataOptions, kind: str) -> None:
    if options.objective not in (("causal", "dpo") if kind == "causal" else (kind,)):
        raise UserError(
            f"--objective {options.objective} does not fit this {kind} model. Leave it out, or choose another model."
        )
    if kind == "masked":
        prompt_options = ("system_prompt", *PROMPT_OPTIONS, "max_src_len", "max_tgt_len", "is_skip")
        _refuse(options, "is for prompts and answers, and a masked model learns from text", *prompt_options)


def settle_batch(batch: BatchOptions, data: DataOptions, ranks: int) -> BatchOptions:
    if batch.tokens_in_batch:
        sizes = ("global_batch_size", "per_device_train_batch_size", "gradient_accumulation_steps")
        _refuse(batch, "is for steps of so many rows, not for --tokens_in_batch", *sizes, "drop_last", "group_prompts")
    if data.objective in ("seq2seq", "masked"):
        _refuse(batch, f"saves nothing under --objective {data.objective}", "group_prompts")
    if batch.shard_strategy == "replicate" and (data.train_path or data.src_file_name or not data.metadata_file):
        raise UserError("--shard_strategy replicate is for training on shards alone. Give only --metadata_file.")
    window = DEFAULT_TAR_SHUFFLE_N if batch.tar_shuffle_n is None else batch.tar_shuffle_n
    has_window = data.metadata_file and batch.shuffle and not batch.tokens_in_batch
    if not has_window and window not in (0, 1, DEFAULT_TAR_SHUFFLE_N):
        _refuse(batch, "needs --metadata_file and --shuffle, and no --tokens_in_batch", "tar_shuffle_n")
    mix = _mix(batch)
    return replace(
        batch,
        global_batch_size=None if batch.tokens_in_batch else derived.global_batch_size(batch, ranks),
        per_device_train_batch_size=None,
        gradient_accumulation_steps=None,
        mix=mix,
        mix_temperature=batch.mix_temperature or DEFAULT_MIX_TEMPERATURE if mix == "temperature" else None,
        tar_shuffle_n=window if has_window else None,
    )


def _mix(batch: BatchOptions) -> Mix:
    implied: Mix = "temperature" if batch.mix_temperature else "probabilities" if batch.mix_probabilities else "concat"
    mix = batch.mix or implied
    others = (f"mix_{other}" for other in ("temperature", "probabilities") if other != mix)
    _refuse(batch, f"contradicts --mix {mix}", *others)
    if batch.mix_probabilities and abs((total := sum(batch.mix_probabilities)) - 1) > SHARE_TOLERANCE:
        raise UserError(f"--mix_probabilities add up to {total:g}. Make them add up to 1.")
    return mix


def _refuse(options: object, reason: str, *names: str) -> None:
    for name in names:
        if (value := getattr(options, name)) is not None and value is not False and value not in ((), ""):
            raise UserError(f"--{name} {reason}. Leave it out.")
