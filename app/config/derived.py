"""Settings that follow from other settings."""

import math
from dataclasses import dataclass

from zerotune.config.data_options import BatchOptions
from zerotune.config.options import ScheduleOptions
from zerotune.errors import UserError

DEFAULT_GLOBAL_BATCH_SIZE = 16
DEFAULT_WARMUP_RATIO = 0.03
DEFAULT_MAX_LEN = 4096


@dataclass(frozen=True)
class RunLength:
    steps_per_epoch: int
    total_steps: int
    warmup_steps: int
    decay_steps: int


def global_batch_size(batch: BatchOptions, ranks: int) -> int:
    per_device, accumulation = batch.per_device_train_batch_size, batch.gradient_accumulation_steps
    if per_device is None and accumulation is None:
        return batch.global_batch_size or DEFAULT_GLOBAL_BATCH_SIZE
    size = (per_device or 1) * (accumulation or 1) * ranks
    if batch.global_batch_size is None:
        return size
    # With one factor left open, it is whatever makes up the global size.
    is_consistent = (
        batch.global_batch_size == size if per_device and accumulation else batch.global_batch_size % size == 0
    )
    if not is_consistent:
        raise UserError(
            f"--global_batch_size {batch.global_batch_size} contradicts --per_device_train_batch_size x "
            f"--gradient_accumulation_steps x ranks = {size}. Give one or the other."
        )
    return batch.global_batch_size


def run_length(batch: BatchOptions, schedule: ScheduleOptions, per_epoch: int) -> RunLength:
    # Rounding first keeps 0.29 x 100 from coming out as 28.
    total = batch.max_steps or max(1, math.ceil(round(batch.num_train_epochs * per_epoch, 6)))
    ratio = DEFAULT_WARMUP_RATIO if schedule.warmup_ratio is None else schedule.warmup_ratio
    warmup = int(round(ratio * total, 6)) if schedule.warmup_steps is None else schedule.warmup_steps
    return RunLength(per_epoch, total, warmup, schedule.decay_steps or total)


def max_len(asked: int | None, context: int | None) -> int:
    if asked and context and asked > context:
        raise UserError(f"--max_len {asked} is beyond the model's context of {context} tokens. Lower it.")
    return asked or min(context or DEFAULT_MAX_LEN, DEFAULT_MAX_LEN)
