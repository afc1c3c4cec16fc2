"""Dropout that draws its mask in bulk. On a CPU, torch's draws one number at a time, seven times slower."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import numpy as np
import torch
from torch import Tensor, nn

LEVELS = 1 << 16
_stream: ContextVar[torch.Generator | None] = ContextVar("stream", default=None)


@contextmanager
def seeded_apart(seed: int) -> Iterator[None]:
    """The masks that `torch.manual_seed(seed)` would give, for this thread alone. Recomputation cannot repeat them."""
    token = _stream.set(torch.Generator().manual_seed(seed))
    try:
        yield
    finally:
        _stream.reset(token)


def dropout_forward(module: nn.Dropout, inputs: Tensor) -> Tensor:
    return dropout(inputs, module.p) if module.training else inputs


def draw_seed() -> int:
    """By default from torch's stream, which recomputation rewinds."""
    return int(torch.randint(1 << 62, (), generator=_stream.get()))


def dropout(inputs: Tensor, probability: float) -> Tensor:
    if not inputs.is_cpu:
        return nn.functional.dropout(inputs, probability)
    return seeded_dropout(inputs, probability, draw_seed())


def seeded_dropout(inputs: Tensor, probability: float, seed: int) -> Tensor:
    """The mask follows from the seed and the shape."""
    threshold = min(LEVELS - 1, round(probability * LEVELS))
    if inputs.is_cpu:
        draws = np.random.SFC64(seed).random_raw(inputs.numel() // 4 + 1).view(np.uint16)[: inputs.numel()]
        is_kept = torch.from_numpy((draws >= threshold).view(np.uint8)).view(inputs.shape).to(inputs.dtype)
    else:
        generator = torch.Generator(inputs.device).manual_seed(seed)
        is_kept = inputs.new_empty(inputs.shape).bernoulli_(1 - threshold / LEVELS, generator=generator)
    return (inputs * is_kept).mul_(LEVELS / (LEVELS - threshold))
