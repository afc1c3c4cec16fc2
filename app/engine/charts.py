"""What TensorBoard draws for a step."""

from typing import Any

import torch

from zerotune import ranks
from zerotune.engine.fragments import Fragment, fragments, inner_optimizer
from zerotune.engine.loop import StepReport
from zerotune.engine.memory import MemoryModel
from zerotune.models.structure import blocks_of, depths


def step_scalars(report: StepReport, sources: list[str], memory: MemoryModel) -> dict[str, float | None]:
    shape, hardware = memory.shape, memory.hardware
    scalars = {
        "train/loss": report.loss,
        "train/learning_rate": report.lr,
        "train/grad_norm": report.grad_norm,
        "train/loss_scale": report.loss_scale,
        "speed/tokens_per_second": report.tokens / report.seconds,
        "speed/computed_share": report.computed_tokens / report.tokens,
        "speed/peak_memory_gb": hardware.peak_memory() / 2**30,
    }
    if hardware.peak_rate and memory.options.engine.precision != "fp32":
        operations = shape.operations(report.computed_tokens, report.label_tokens)
        scalars["speed/utilisation"] = operations / (report.seconds * hardware.peak_rate * ranks.count())
    for name, (share, loss) in zip(sources, report.sources, strict=True):
        if len(sources) > 1:
            scalars |= {f"source_loss/{name}": loss, f"source_share/{name}": share}
    return scalars


class Norms:
    """Norms of the trained weights and of their gradients, from the shards that each rank's optimizer steps."""

    def __init__(self, engine: Any) -> None:
        model = engine.module.model
        self.depth_of, self.fragments = depths(model), list(fragments(engine))
        layers = ["embeddings", *(f"layer_{index:02}" for index in range(len(blocks_of(model)))), "head"]
        self.layers = {depth: layers[depth] for parameter, depth in self.depth_of.items() if parameter.requires_grad}
        self.squares = torch.zeros(2, len(layers), dtype=torch.float64, device=engine.device)
        inner_optimizer(engine).register_step_pre_hook(self._measure_gradients)

    def _measure_gradients(self, optimizer: Any, *_: Any) -> None:
        """ZeRO steps one group at a time, and only that one has its gradient."""
        stepped = {holder for group in optimizer.param_groups for holder in group["params"] if holder.grad is not None}
        for fragment in self.fragments:
            if fragment.holder in stepped:
                self._add(1, fragment, fragment.holder.grad)

    def _add(self, row: int, fragment: Fragment, like_holder: Any) -> None:
        self.squares[row, self.depth_of[fragment.parameter]] += (
            fragment.within(like_holder).norm().to(self.squares) ** 2
        )

    def scalars(self, grad_norm: float | None) -> dict[str, float | None]:
        """All ranks call this after each step."""
        for fragment in self.fragments:
            self._add(0, fragment, fragment.holder)
        torch.distributed.all_reduce(self.squares)
        weights, gradients = self.squares.cpu().clone()
        self.squares.zero_()
        kinds = {"weight_norm": weights}
        if grad_norm:  # The optimizer sees them after clipping.
            kinds["gradient_norm"] = gradients * grad_norm**2 / gradients.sum()
        scalars: dict[str, float | None] = {}
        for kind, squares in kinds.items():
            scalars[f"{kind}/all"] = squares.sum().sqrt().item()
            scalars |= {f"{kind}/{name}": squares[depth].sqrt().item() for depth, name in self.layers.items()}
        return scalars
