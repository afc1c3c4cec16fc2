"""The learning rate as a pure function of the steps already taken."""

import math
from dataclasses import dataclass

from zerotune.config.options import ScheduleOptions
from zerotune.errors import UserError

POLYNOMIAL_END = 1e-7


@dataclass(frozen=True)
class Schedule:
    options: ScheduleOptions
    peak: float
    warmup_steps: int
    decay_steps: int

    def __post_init__(self) -> None:
        if self.options.lr_scheduler_type == "constant":
            return
        if self.end > self.peak or (self._is_polynomial and self.end == self.peak):
            raise UserError(f"--lr_end ({self.end:g}) must be below --learning_rate ({self.peak:g}).")

    @property
    def _is_polynomial(self) -> bool:
        kind = self.options.lr_scheduler_type
        return kind == "polynomial" or (kind == "warmup_decay" and not self.options.use_cosine)

    @property
    def end(self) -> float:
        if self.options.lr_end is not None:
            return self.options.lr_end
        return POLYNOMIAL_END if self._is_polynomial else 0.0

    def __call__(self, taken: int) -> float:
        if taken < self.warmup_steps:
            return self._warming_up(taken)
        kind = self.options.lr_scheduler_type
        if kind == "constant":
            return self.peak
        if taken >= self.decay_steps:
            return self.end
        start = 0 if kind == "warmup_decay" else self.warmup_steps
        return self.end + (self.peak - self.end) * self._remaining((taken - start) / max(1, self.decay_steps - start))

    def _warming_up(self, taken: int) -> float:
        if self.options.warmup_type == "log":
            risen = math.log(taken + 1) / math.log(max(2, self.warmup_steps))
        else:
            risen = taken / self.warmup_steps
        return self.options.warmup_lr_init + (self.peak - self.options.warmup_lr_init) * risen

    def _remaining(self, progress: float) -> float:
        """The share of the way from the end to the peak that is left."""
        kind, cycles = self.options.lr_scheduler_type, self.options.num_cycles
        if kind == "linear":
            return 1 - progress
        if self._is_polynomial:
            return (1 - progress) ** self.options.power
        if kind == "cosine_with_restarts":
            return (1 + math.cos(math.pi * ((cycles or 1) * progress % 1))) / 2
        return (1 + math.cos(2 * math.pi * (cycles or 0.5) * progress)) / 2


def layer_scale(decay: float, depth: int, blocks: int) -> float:
    """Embeddings have depth 0, block i has i + 1, and the final norm and the head `blocks` + 1."""
    return decay ** (blocks + 1 - depth)
