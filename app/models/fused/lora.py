"""A linear layer and its LoRA as one operation."""

from typing import Any

import torch
from peft.tuners import lora
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D


def is_plain_lora(module: Any) -> bool:
    if type(module) is not lora.Linear:
        return False
    (name,) = module.active_adapters
    has_extras = name in module.lora_variant or module.lora_B[name].bias is not None
    return type(module.base_layer) in (nn.Linear, Conv1D) and not has_extras


def lora_forward(module: Any, inputs: Tensor) -> Tensor:
    (name,) = module.active_adapters
    base, dropout = module.base_layer, module.lora_dropout[name]
    dropped = dropout(inputs) if module.training and not isinstance(dropout, nn.Identity) else None
    down, up = module.lora_A[name].weight, module.lora_B[name].weight
    return _LoraLinear.apply(
        inputs, dropped, down, up, base.weight, base.bias, module.scaling[name], type(base) is Conv1D
    )


class _LoraLinear(torch.autograd.Function):
    """The base layer's product is added onto the adapter's, in both directions.

    The other order is faster, but in 16 bits it rounds a small update away.
    """

    @staticmethod
    def forward(
        ctx: Any,
        inputs: Tensor,
        dropped: Tensor | None,
        down: Tensor,
        up: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        scale: float,
        is_transposed: bool,
    ) -> Tensor:
        adapter_inputs = (inputs if dropped is None else dropped).reshape(-1, inputs.shape[-1])
        narrow = (adapter_inputs @ down.T).mul_(scale)
        outputs = inputs.new_empty(*inputs.shape[:-1], len(up))
        flat = torch.mm(narrow, up.T, out=outputs.view(-1, len(up)))
        flat.addmm_(inputs.reshape(-1, inputs.shape[-1]), weight if is_transposed else weight.T)
        # Parameters are saved as they are: a view would keep ZeRO-3 from freeing them.
        ctx.save_for_backward(adapter_inputs, narrow, down, up, weight)
        ctx.scale, ctx.is_transposed, ctx.has_dropout = scale, is_transposed, dropped is not None
        return outputs if bias is None else outputs.add_(bias)

    @staticmethod
    def backward(ctx: Any, outer: Tensor) -> tuple[Tensor | None, ...]:
        adapter_inputs, narrow, down, up, weight = ctx.saved_tensors
        flat = outer.reshape(-1, outer.shape[-1])
        narrow_gradient = (flat @ up).mul_(ctx.scale)
        inputs_gradient = dropped_gradient = None
        if ctx.needs_input_grad[0]:
            shape = (*outer.shape[:-1], -1)
            through_adapter, weight = narrow_gradient @ down, weight.T if ctx.is_transposed else weight
            if ctx.has_dropout:
                inputs_gradient, dropped_gradient = (flat @ weight).view(shape), through_adapter.view(shape)
            else:
                inputs_gradient = through_adapter.addmm_(flat, weight).view(shape)
        up_gradient = (narrow.T @ flat).T.contiguous()  # It is cheaper to transpose the narrow side.
        return inputs_gradient, dropped_gradient, narrow_gradient.T @ adapter_inputs, up_gradient, *[None] * 4
