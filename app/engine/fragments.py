"""Where this rank's share of each trained parameter lies in the optimizer, at any ZeRO stage."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from zerotune import ranks
from zerotune.models.structure import size_of


@dataclass(frozen=True)
class Fragment:
    """Elements `start` to `start + size` of the flattened parameter, at `offset` in the tensor that AdamW steps."""

    name: str
    parameter: nn.Parameter
    start: int
    size: int
    holder: Tensor
    offset: int

    def within(self, like_holder: Tensor) -> Tensor:
        return like_holder.detach().view(-1).narrow(0, self.offset, self.size)


def inner_optimizer(engine: Any) -> torch.optim.Optimizer:
    return engine.lr_scheduler.optimizer


def fragments(engine: Any, distinct: bool = True) -> Iterator[Fragment]:
    """At stage 0 every rank holds everything; `distinct` then gives each rank a part that no other is given."""
    wrapper, stage = engine.optimizer, engine.zero_optimization_stage()
    masters = unsharded_masters(engine)
    for name, parameter in engine.module.model.named_parameters():
        if not parameter.requires_grad:
            continue
        whole = size_of(parameter)
        if stage == 0:
            size = -(-whole // ranks.count()) if distinct else whole
            start = offset = size * ranks.rank() * distinct
            holder = masters.get(parameter, parameter)
        elif stage == 3:
            group, offset, size = wrapper.grad_position[wrapper.get_param_id(parameter)]
            start, holder = size * ranks.rank(), wrapper.fp32_partitioned_groups_flat[group]
        elif mapping := parameter._hp_mapping:
            start, size = mapping.lp_fragment_address.start, mapping.lp_fragment_address.numel
            (holder,) = inner_optimizer(engine).param_groups[mapping.param_group_index]["params"]
            offset = mapping.hp_fragment_address.start
        else:
            continue
        if start < whole:  # The last ranks' shares may be padding.
            yield Fragment(name, parameter, start, min(size, whole - start), holder, offset)


def unsharded_masters(engine: Any) -> dict[Tensor, Tensor]:
    """The fp32 copies that stage 0 keeps of 16-bit weights."""
    wrapper = engine.optimizer
    groups = zip(wrapper.fp16_groups, wrapper.fp32_groups, strict=True) if hasattr(wrapper, "fp32_groups") else ()
    return {parameter: master for group, masters in groups for parameter, master in zip(group, masters, strict=True)}


def spread_masters(engine: Any) -> None:
    """Makes the model's weights those of the optimizer, as the end of a step does."""
    wrapper, stage = engine.optimizer, engine.zero_optimization_stage()
    if stage == 3:
        wrapper.empty_partition_cache()
        for group in range(len(wrapper.fp32_partitioned_groups_flat)):
            wrapper._reassign_or_swap_out_partitioned_parameters(group)
    elif stage:
        wrapper.update_lp_params()
    for parameter, master in unsharded_masters(engine).items():
        parameter.data.copy_(master.data)
