"""Keeps the sum of many packs' 16-bit gradients from drifting, at ZeRO stages 0 and 1.

There, autograd adds each pack to `.grad`. DeepSpeed's own fp32 sum does not exist at stage 0. At stage 1 it takes
another optimizer, and memory and traffic that a step of few packs does not need.
"""

from typing import Any

import torch
from torch import Tensor, nn

from zerotune.config.ds_config import MOST_16_BIT_TERMS


class GradientSums:
    """For one step. It holds nothing until the step has had many packs."""

    def __init__(self, engine: Any) -> None:
        self.module, self.is_needed = engine.module, engine.zero_optimization_stage() < 2
        self.packs = 0
        self.sums: dict[nn.Parameter, Tensor] = {}

    def before_backward(self) -> None:
        if self.is_needed and self.packs and self.packs % MOST_16_BIT_TERMS == 0:
            self._take_gradients()
        self.packs += 1

    def before_step(self) -> None:
        """Puts the whole sum back, rounded once."""
        if self.sums:
            self._take_gradients()
        while self.sums:
            parameter, total = self.sums.popitem()
            parameter.grad = total.to(parameter.dtype)

    def _take_gradients(self) -> None:
        for parameter in self.module.parameters():
            if parameter.grad is None or parameter.dtype == torch.float32:
                continue
            if parameter in self.sums:
                self.sums[parameter] += parameter.grad
            else:
                self.sums[parameter] = parameter.grad.float()
            parameter.grad = None
