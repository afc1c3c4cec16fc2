"""Llama's rotation of queries and keys, in three passes each way."""

import inspect
from typing import Any

import torch
from torch import Tensor

NAME = "apply_rotary_pos_emb"


def is_usual(file: Any) -> bool:
    """Whether the file's function turns the two halves of a head against each other, found by trying it."""
    own = getattr(file, NAME, None)
    own = getattr(own, "forward", own)  # Where the `kernels` package is installed, transformers wraps it in a module.
    if own is None or list(inspect.signature(own).parameters) != ["q", "k", "cos", "sin", "unsqueeze_dim"]:
        return False
    heads, angles = torch.linspace(-1, 2, 48).view(1, 2, 3, 8), torch.linspace(0, 3, 12).view(1, 3, 4).repeat(1, 1, 2)
    arguments = (heads, heads, angles.cos(), angles.sin())
    try:
        return torch.allclose(own(*arguments)[0], rotate(*arguments)[0], atol=1e-5)
    except RuntimeError:  # It takes its angles in another shape.
        return False


def rotate(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, unsqueeze_dim: int = 1) -> tuple[Tensor, Tensor]:
    cos, sin = cos.unsqueeze(unsqueeze_dim).to(q.dtype), sin.unsqueeze(unsqueeze_dim).to(q.dtype)
    return _Rotation.apply(q, cos, sin), _Rotation.apply(k, cos, sin)


class _Rotation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        return _turned(heads, cos, sin, 1)

    @staticmethod
    def backward(ctx: Any, outer: Tensor) -> tuple[Tensor, None, None]:
        cos, sin = ctx.saved_tensors
        return _turned(outer, cos, sin, -1), None, None


def _turned(heads: Tensor, cos: Tensor, sin: Tensor, direction: int) -> Tensor:
    """Channels beyond those that have an angle pass as they are."""
    half, extra = cos.shape[-1] // 2, heads.shape[-1] - cos.shape[-1]
    first, second = slice(0, half), slice(half, 2 * half)
    turned = heads * (torch.nn.functional.pad(cos, (0, extra), value=1) if extra else cos)
    turned[..., first].addcmul_(heads[..., second], sin[..., first], value=-direction)
    turned[..., second].addcmul_(heads[..., first], sin[..., first], value=direction)
    return turned
