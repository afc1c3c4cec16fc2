"""AdamW and the learning-rate schedule, as objects that DeepSpeed drives."""

from collections import defaultdict
from typing import Any

import torch
from torch import nn

from zerotune import ranks
from zerotune.config.options import OptimizerOptions
from zerotune.models.structure import blocks_of, depths, size_of
from zerotune.schedules import Schedule, layer_scale

GROUP_ELEMENTS = 1 << 25  # on one rank


def parameter_groups(model: nn.Module, options: OptimizerOptions) -> list[dict[str, Any]]:
    depth_of, blocks = depths(model), len(blocks_of(model))
    groups = defaultdict(list)
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            is_matrix = len(getattr(parameter, "ds_shape", parameter.shape)) > 1
            decay = options.weight_decay if is_matrix and "norm" not in name and not name.endswith("bias") else 0.0
            groups[decay, layer_scale(options.layer_decay, depth_of[parameter], blocks)].append(parameter)
    return [
        {"params": part, "weight_decay": decay, "lr_scale": scale}
        for (decay, scale), group in groups.items()
        for part in _split(group)
    ]


def _split(group: list[nn.Parameter]) -> list[list[nn.Parameter]]:
    """ZeRO makes an fp32 copy of one group's gradient at a time, so smaller groups need less memory."""
    parts: list[list[nn.Parameter]] = []
    room = 0
    for parameter in group:
        if size_of(parameter) > room:
            parts.append([])
            room = GROUP_ELEMENTS * ranks.count()
        parts[-1].append(parameter)
        room -= size_of(parameter)
    return parts


def adamw(model: nn.Module, options: OptimizerOptions, needs_guard: bool) -> torch.optim.AdamW:
    return (_GuardedAdamW if needs_guard else torch.optim.AdamW)(
        parameter_groups(model, options),
        lr=options.learning_rate,
        betas=(options.adam_beta1, options.adam_beta2),
        eps=options.adam_epsilon,
        fused=True,
    )


class _GuardedAdamW(torch.optim.AdamW):
    """At stage 0 in fp32, DeepSpeed steps the bare optimizer, whatever the gradient. It does read `overflow`."""

    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        gradients = [p.grad for group in self.param_groups for p in group["params"] if p.grad is not None]
        self.clipped_norm = nn.utils.get_total_norm(gradients)
        self.overflow = not self.clipped_norm.isfinite()
        if not self.overflow:
            super().step()


class Scheduler:
    def __init__(self, optimizer: torch.optim.Optimizer, schedule: Schedule) -> None:
        self.optimizer, self.schedule = optimizer, schedule
        self.load_state_dict({"taken": 0})

    def step(self) -> None:
        self.load_state_dict({"taken": self.taken + 1})

    def get_last_lr(self) -> list[float]:
        return [group["lr"] for group in self.optimizer.param_groups]

    def state_dict(self) -> dict[str, int]:
        return {"taken": self.taken}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self.taken = state["taken"]
        self.rate = self.schedule(self.taken)
        for group in self.optimizer.param_groups:
            group["lr"] = self.rate * group["lr_scale"]
