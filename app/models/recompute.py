"""Activation recomputation, for as many layers as need it."""

import functools
from collections.abc import Callable
from typing import Any

from torch import nn
from torch.utils.checkpoint import checkpoint

from zerotune.models.structure import blocks_of


def recompute_top_blocks(model: nn.Module, count: int) -> None:
    """The top ones, because blocks below the lowest trained one keep no activations anyway."""
    for block in list(blocks_of(model))[::-1][:count]:
        block.forward = functools.partial(_recomputed, block.forward)


def _recomputed(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return checkpoint(functools.partial(forward, **kwargs), *args, use_reentrant=False)
