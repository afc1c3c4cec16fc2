"""Cross-entropy straight from hidden states, in chunks: the tokens-by-vocabulary matrix never exists."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from peft.tuners import lora
from peft.tuners.trainable_tokens import TrainableTokensLayer
from peft.utils.other import TrainableTokensWrapper
from torch import Tensor, nn

CPU_LOGITS, GPU_LOGITS = 1 << 24, 1 << 28  # per chunk
CACHED_LOGITS = 1 << 18  # A core takes the softmax of this many at a time, while they are in its cache.
# The head's gradient sums over a chunk before any loss scale is known; this keeps that within fp16's range.
HEADROOM = 64
LEAST_PROBABILITY = 1e-30


@dataclass(frozen=True)
class LogitTransform:
    """What a model does to its head's output: cap * tanh(scale * x / cap)."""

    scale: float = 1.0
    cap: float | None = None

    def __call__(self, logits: Tensor) -> Tensor:
        scaled = logits if self.scale == 1 else logits * self.scale
        return scaled if self.cap is None else torch.tanh(scaled / self.cap) * self.cap

    @staticmethod
    def probe(size: int) -> Tensor:
        return torch.cat([torch.tensor([2.0**-10, 2.0**30]), torch.linspace(-100, 100, size - 2)])

    @classmethod
    def fit(cls, response: Tensor) -> "LogitTransform":
        """The transform that turns `probe` into `response`. Measuring needs no list of config keys."""
        probe = cls.probe(len(response))
        scale, far_scale = (response[:2] / probe[:2]).tolist()
        cap = None if math.isclose(scale, far_scale, rel_tol=1e-3) else response[1].item()
        transform = cls(1.0 if math.isclose(scale, 1, rel_tol=1e-6) else scale, cap)
        if not torch.allclose(transform(probe), response, rtol=1e-5, atol=1e-5):
            raise NotImplementedError("the model does more to its logits than scale and cap them")
        return transform


def head_weights(head: Any) -> tuple[Tensor, Tensor | None]:
    """The weight and bias that the head amounts to, its adapter included."""
    if isinstance(head, TrainableTokensWrapper):
        head = head.token_adapter
    if isinstance(head, TrainableTokensLayer):
        return head.get_merged_weights(head.active_adapters), head.base_layer.bias
    if isinstance(head, nn.Linear):
        return head.weight, head.bias
    # A merged adapter is exact in fp32 only: in 16 bits, small updates would be rounded away.
    if isinstance(head, lora.Linear) and head.weight.dtype == torch.float32:
        (name,) = head.active_adapters
        if isinstance(head.lora_dropout[name], nn.Identity) and name not in head.lora_variant:
            update = head.lora_B[name].weight @ head.lora_A[name].weight
            return head.weight + head.scaling[name] * update, head.bias
    raise NotImplementedError(f"the head is a {type(head).__module__}.{type(head).__name__}")


class Scored(NamedTuple):
    total: Tensor  # the weighted sum of the losses; only this has a gradient
    losses: Tensor
    correct: Tensor  # whether each target is the likeliest token; all false while training


# A weight per label, or a function from the labels' losses to their weights.
Weights = Tensor | Callable[[Tensor], Tensor]


def score_logits(logits: Tensor, targets: Tensor, weights: Weights) -> Scored:
    losses = nn.functional.cross_entropy(logits.float(), targets, reduction="none")
    weights = weights if isinstance(weights, Tensor) else weights(losses.detach())
    return Scored(losses @ weights, losses.detach(), logits.argmax(-1) == targets)


def score_hidden(hidden: Tensor, model: Any, transform: LogitTransform, targets: Tensor, weights: Weights) -> Scored:
    weight, bias = head_weights(model.get_output_embeddings())
    if (late_bias := getattr(model, "final_logits_bias", None)) is not None:  # BART and Marian
        bias = late_bias[0].to(weight.dtype)
    arguments = (hidden.to(weight.dtype), weight, bias, transform, targets)
    needs = [torch.is_grad_enabled() and part is not None and part.requires_grad for part in (hidden, weight, bias)]
    if not isinstance(weights, Tensor) and any(needs[1:]):  # The head's own gradient cannot wait for the weights.
        with torch.no_grad():
            weights = weights(_ChunkedLoss.apply(*arguments, torch.ones_like(targets).float(), [False] * 3)[1])
    return Scored(*_ChunkedLoss.apply(*arguments, weights, needs))


class _ChunkedLoss(torch.autograd.Function):
    """Takes each chunk's gradient while its logits are at hand, so nothing is computed twice."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        transform: LogitTransform,
        targets: Tensor,
        weights: Any,
        needs: list[bool],
    ) -> tuple[Tensor, Tensor, Tensor]:
        on_cpu, vocabulary = hidden.device.type == "cpu", len(weight)
        rows = max(1, (CPU_LOGITS if on_cpu else GPU_LOGITS) // vocabulary)
        softmax_rows = torch.get_num_threads() * max(1, CACHED_LOGITS // vocabulary) if on_cpu else rows
        kinds = ((hidden.shape, torch.float32), (weight.shape, weight.dtype), ((vocabulary,), torch.float32))
        ctx.dtype = weight.dtype
        ctx.gradients = hidden_gradient, weight_gradient, bias_gradient = [
            hidden.new_zeros(shape, dtype=dtype) if need else None
            for (shape, dtype), need in zip(kinds, needs, strict=True)
        ]
        parts, likeliest = [], []
        for start in range(0, len(hidden), rows):
            chunk = slice(start, start + rows)
            logits = nn.functional.linear(hidden[chunk], weight, bias)
            for part, part_targets in zip(logits.split(softmax_rows), targets[chunk].split(softmax_rows), strict=True):
                transformed = transform(part.float())
                probabilities, part_losses = _softmax_and_losses(transformed, part_targets[:, None])
                parts.append(part_losses[:, 0])
                if any(needs):
                    part.copy_(_gradient(probabilities, part_targets, transformed, transform))
                else:  # On a CPU, only NumPy's argmax is vectorised.
                    likeliest.append(torch.from_numpy(transformed.numpy().argmax(-1)) if on_cpu else part.argmax(-1))
            if hidden_gradient is not None:
                hidden_gradient[chunk] = logits @ weight
            if weight_gradient is not None:
                weighted = (hidden[chunk] * (weights[chunk, None] / HEADROOM)).to(logits.dtype)
                weight_gradient.addmm_(logits.T, weighted)
            if bias_gradient is not None:
                bias_gradient += weights[chunk] @ logits.float()
        losses = torch.cat(parts)
        correct = torch.cat(likeliest) == targets if likeliest else torch.zeros_like(targets, dtype=torch.bool)
        weights = weights if isinstance(weights, Tensor) else weights(losses)
        if hidden_gradient is not None:
            hidden_gradient *= weights[:, None]
        ctx.mark_non_differentiable(losses, correct)
        return losses @ weights, losses, correct

    @staticmethod
    def backward(ctx: Any, outer: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        gradients, ctx.gradients = ctx.gradients, None
        factors = zip(gradients, (outer, outer * HEADROOM, outer), strict=True)
        return *(None if inner is None else inner.mul_(factor).to(ctx.dtype) for inner, factor in factors), *[None] * 4


def _softmax_and_losses(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    if logits.is_cpu:  # There this is twice as fast, but a target's probability may underflow.
        probabilities = logits.softmax(-1)
        if (chances := probabilities.gather(1, targets)).min() > LEAST_PROBABILITY:
            return probabilities, -chances.log()
    logarithms = logits.log_softmax(-1)
    losses = -logarithms.gather(1, targets)
    return logarithms.exp_(), losses


def _gradient(probabilities: Tensor, targets: Tensor, transformed: Tensor, transform: LogitTransform) -> Tensor:
    """Of each row's loss, by its logits. It overwrites `probabilities`."""
    gradient = probabilities.scatter_add_(1, targets[:, None], transformed.new_full((len(targets), 1), -1))
    if transform.cap is not None:
        gradient *= 1 - (transformed / transform.cap).square()
    return gradient if transform.scale == 1 else gradient.mul_(transform.scale)
