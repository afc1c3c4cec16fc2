"""RMS norm in a few passes, keeping only its input for the backward pass."""

import copy
import inspect
from typing import Any

import torch
from torch import Tensor, nn


def weight_offset(module: Any) -> int | None:
    """What an RMS norm adds to its weight, found by trying it. None for any other module."""
    is_named_so = type(module).__name__.endswith(("RMSNorm", "T5LayerNorm"))
    if not (
        is_named_so and [*module._parameters] == ["weight"] and len(inspect.signature(module.forward).parameters) == 1
    ):
        return None
    size = getattr(module.weight, "ds_shape", getattr(module.weight, "shape", ()))
    if len(size) != 1 or _epsilon(module) is None:
        return None
    inputs, weight = torch.linspace(-1, 2, 2 * size[0]).view(1, 2, -1), torch.linspace(1, 2, size[0])
    trial = copy.copy(module)
    trial._parameters = {"weight": weight}
    found = type(module).forward(trial, inputs)
    expected = {offset: nn.functional.rms_norm(inputs, size, weight + offset, _epsilon(module)) for offset in (0, 1)}
    return next((offset for offset in expected if torch.allclose(found, expected[offset], atol=1e-5)), None)


def _epsilon(module: Any) -> Any:
    return getattr(module, "variance_epsilon", getattr(module, "eps", None))


def rms_norm_forward(module: Any, offset: int, inputs: Tensor) -> Tensor:
    if inputs.is_cpu:
        return _RmsNorm.apply(inputs, module.weight, offset, _epsilon(module))
    if offset or inputs.dtype != module.weight.dtype:  # The sum needs fp32, and the GPU's kernel takes one type.
        return type(module).forward(module, inputs)
    return nn.functional.rms_norm(inputs, inputs.shape[-1:], module.weight, _epsilon(module))


class _RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, offset: int, epsilon: float) -> Tensor:
        wide = inputs.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
        scale = (torch.linalg.vector_norm(wide, dim=-1, keepdim=True).square_() / len(weight) + epsilon).rsqrt_()
        ctx.save_for_backward(inputs, weight, scale)
        ctx.offset = offset
        return wide.mul_(scale).mul_(weight.float() + offset).to(weight.dtype)

    @staticmethod
    def backward(ctx: Any, outer: Tensor) -> tuple[Tensor | None, ...]:
        # A CPU has one kernel for layer norm's gradient. With a mean of zero, that is ours but for one term.
        inputs, weight, scale = ctx.saved_tensors
        factors, outer = weight.float() + ctx.offset, outer.to(inputs.dtype).contiguous()
        inputs_gradient, weight_gradient, _ = torch.ops.aten.native_layer_norm_backward(
            outer,
            inputs,
            weight.shape,
            torch.zeros_like(scale),
            scale,
            factors,
            None,
            (True, ctx.needs_input_grad[1], False),
        )
        missing_term = (outer @ (factors / len(weight)).to(outer.dtype))[..., None] * scale
        return inputs_gradient.add_(missing_term.to(outer.dtype)), weight_gradient, None, None
