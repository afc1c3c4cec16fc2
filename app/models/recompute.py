"""Activation recomputation, for as many layers as need it."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from zerotune.models.structure import attention_modules, blocks_of


def recompute_top_blocks(model: nn.Module, count: int, only_attention: bool) -> None:
    """The top ones, because blocks below the lowest trained one keep no activations anyway."""
    for block in blocks_of(model)[::-1][:count]:
        for module in attention_modules(block) if only_attention else [block]:
            module.forward = functools.partial(_recomputed, module.forward)


def _recomputed(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    # Tensors are passed, not closed over: dropout repeats only on devices that `checkpoint` finds among them.
    return checkpoint(lambda args, kwargs: forward(*args, **kwargs), args, kwargs, use_reentrant=False)
