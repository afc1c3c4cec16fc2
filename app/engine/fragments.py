"""Where this rank's share of each trained parameter lies in the optimizer, at any ZeRO stage."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from zerotune import ranks
from zerotune.errors import ReportedError
from zerotune.models.loading import gathered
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
    groups = wrapper.bit16_groups if stage in (1, 2) else []
    group_of = {parameter: index for index, group in enumerate(groups) for parameter in group}
    for name, parameter in trained_parameters(engine).items():
        whole = size_of(parameter)
        if stage == 0:
            size = math.ceil(whole / ranks.count()) if distinct else whole
            start = offset = size * ranks.rank() if distinct else 0
            holder = masters.get(parameter, parameter)
        elif stage == 3:
            group, offset, size = wrapper.grad_position[wrapper.get_param_id(parameter)]
            start, holder = size * ranks.rank(), wrapper.fp32_partitioned_groups_flat[group]
        else:
            # The parameter is a view of its group's flat buffer, in whatever order and with whatever padding.
            # DeepSpeed's own `_hp_mapping` assumes the plain order.
            flat = wrapper.bit16_groups_flat[group_of[parameter]]
            holder = wrapper.single_partition_of_fp32_groups[group_of[parameter]]
            place = parameter.storage_offset() - flat.storage_offset() - ranks.rank() * (len(flat) // ranks.count())
            start, offset = max(0, -place), max(0, place)
            size = len(holder) - offset
        size = min(size, whole - start)  # The last ranks' shares may be padding.
        if size > 0:
            yield Fragment(name, parameter, start, size, holder, offset)


def trained_parameters(engine: Any) -> dict[str, nn.Parameter]:
    return {name: parameter for name, parameter in engine.module.model.named_parameters() if parameter.requires_grad}


def whole_master(parameter: nn.Parameter, own: Fragment | None, device: torch.device) -> Tensor:
    """On rank 0, the optimizer's fp32 copy of a parameter. All ranks call this, each with its distinct fragment."""
    whole = torch.zeros(size_of(parameter), dtype=torch.float32, device=device)
    if own:
        whole.narrow(0, own.start, own.size).copy_(own.within(own.holder))
    torch.distributed.reduce(whole, dst=0)
    return whole.view(getattr(parameter, "ds_shape", parameter.shape))


def verify_fragments(engine: Any) -> None:
    """Makes sure that the ranks' fragments cover each trained parameter, and round to it. All ranks call this."""
    own, parameters = {fragment.name: fragment for fragment in fragments(engine)}, trained_parameters(engine)
    matching = torch.zeros(len(parameters), dtype=torch.int64)
    for index, (name, parameter) in enumerate(parameters.items()):
        with gathered([parameter]):
            if fragment := own.get(name):
                weights = parameter.detach().flatten().narrow(0, fragment.start, fragment.size)
                if fragment.within(fragment.holder).to(weights).equal(weights):
                    matching[index] = fragment.size
    torch.distributed.all_reduce(matching, group=ranks.connect())
    for (name, parameter), count in zip(parameters.items(), matching.tolist(), strict=True):
        if count != size_of(parameter):
            raise ReportedError(
                f"The optimizer's fp32 copy of {name} does not match the model's, so a save would hold wrong weights. "
                "DeepSpeed lays it out in a way that zerotune does not know. Try another --zero_stage, or no --ds_file."
            )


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
