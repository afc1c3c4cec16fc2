"""Attention over a pack's tree, plugged into transformers so that model code stays theirs."""

import functools
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

from zerotune.data.packs import Tree
from zerotune.models.flex import FlexPlan
from zerotune.models.prefix import Prefix
from zerotune.models.tiled_attention import Weighing, attend_in_tiles
from zerotune.models.tiles import cut_tiles

PACKED = "zerotune_packed"
HARMLESS_ARGUMENTS = {"position_ids", "cache_position"}


@dataclass(frozen=True)
class Window:
    """Stands in for a layer's mask. The model hands each layer the one for its kind."""

    size: int | None


class PackAttention:
    """Travels as a forward argument, so a recomputed layer sees its own pack. Plans are shared by the layers."""

    def __init__(self, tree: Tree, flex: bool, weighing: Weighing, prefix: Prefix | None) -> None:
        self.flex, self.weighing, self.prefix = flex, weighing, prefix
        trunk = prefix[0][0].shape[2] if prefix else 0
        tree = tree.under(trunk)
        self.longest = int(tree.positions.max()) + 1
        self.flex_plan = functools.cache(functools.partial(FlexPlan, tree))
        self.tiles = functools.cache(functools.partial(cut_tiles, tree, trunk))


def _window(local_size: int | None = None, **_: Any) -> Window:
    return Window(local_size)


def _attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Window | None,
    *,
    pack_attention: PackAttention,
    scaling: float | None = None,
    dropout: float = 0.0,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """Takes [1, heads, tokens, channels] and returns [1, tokens, heads, channels]."""
    unknown = {name for name, other in others.items() if isinstance(other, Tensor)} - HARMLESS_ARGUMENTS
    if unknown or isinstance(attention_mask, Tensor):
        raise NotImplementedError(f"{type(module).__name__} shapes its attention with {unknown or 'its own mask'}")
    window = attention_mask.size if attention_mask else None
    if window is not None and window >= pack_attention.longest:
        window = None
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    if pack_attention.prefix:  # It stands in the tree as a trunk without queries.
        prefix_key, prefix_value = pack_attention.prefix[module.layer_idx]
        key, value = torch.cat([prefix_key, key], dim=2), torch.cat([prefix_value, value], dim=2)
    if pack_attention.flex and not dropout and s_aux is None:
        return pack_attention.flex_plan(window, query.device).attend(query, key, value, scale, softcap), None
    tiles = pack_attention.tiles(window, query.device, query.dtype)
    weighing = replace(pack_attention.weighing, softcap=softcap, dropout=dropout)
    with torch.autocast(query.device.type, enabled=False):
        return attend_in_tiles(tiles, query, key, value, scale, s_aux, weighing), None


AttentionInterface.register(PACKED, _attend)
AttentionMaskInterface.register(PACKED, _window)
