"""Tree attention on any device: runs of queries meet only the keys that one of them can see."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from zerotune.data.packs import Indices, Tree
from zerotune.models.fused.dropout import dropout as drop

CPU_QUERIES, GPU_QUERIES = 128, 1024
# Query-key pairs per head whose probabilities may be kept for the backward pass. More are recomputed.
KEPT_PAIRS = 1 << 20


@dataclass(frozen=True)
class AttentionSettings:
    flex: bool = False
    softmax_fp32: bool = True
    keeps_scores: bool = True  # for the backward pass, where they are few


@dataclass(frozen=True)
class Tile:
    queries: int
    keys: Indices
    mask: Tensor  # [queries, 1, the last keys]; every query sees the keys before these


class TilePlan:
    def __init__(self, tree: Tree, window: int | None, device: torch.device, dtype: torch.dtype) -> None:
        self.bands: list[list[Tile]] = [[]]
        pairs = 0
        for start, stop in _query_runs(tree, CPU_QUERIES if device.type == "cpu" else GPU_QUERIES):
            tile = _tile(tree, start, stop, window, device, dtype)
            if self.bands[-1] and pairs + tile.queries * len(tile.keys) > KEPT_PAIRS:
                self.bands.append([])
                pairs = 0
            self.bands[-1].append(tile)
            pairs += tile.queries * len(tile.keys)
        self.keys = [torch.from_numpy(np.concatenate([tile.keys for tile in band])).to(device) for band in self.bands]

    def attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scale: float,
        softcap: float | None,
        sinks: Tensor | None,
        dropout: float,
        settings: AttentionSettings,
    ) -> Tensor:
        # [key heads, tokens, queries per key head, channels]: heads that share keys share one product.
        grouped = query[0].unflatten(0, (key.shape[1], -1)).transpose(1, 2)
        grouped = grouped.contiguous() * scale
        band_queries = grouped.split([sum(tile.queries for tile in band) for band in self.bands], dim=1)
        softmax = _softmax if settings.softmax_fp32 else _softmax_in_own_type
        outputs = []
        for band, keys, queries in zip(self.bands, self.keys, band_queries, strict=True):
            attend = functools.partial(_attend_band, band, keys, softcap, dropout, softmax)
            if band is not self.bands[0] or not settings.keeps_scores:
                attend = functools.partial(checkpoint, attend, use_reentrant=False)
            outputs += attend(queries, key[0], value[0], sinks)
        return torch.cat(outputs).flatten(1, 2)[None]


def _attend_band(
    band: list[Tile],
    keys: Tensor,
    softcap: float | None,
    dropout: float,
    softmax: Callable[[Tensor], Tensor],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sinks: Tensor | None,
) -> list[Tensor]:
    # One gather and one split: the backward pass of a slice per tile would fill a whole tensor each.
    sizes = [len(tile.keys) for tile in band]
    tile_keys, tile_values = (part.index_select(1, keys).split(sizes, dim=1) for part in (key, value))
    tile_queries = query.split([tile.queries for tile in band], dim=1)
    heads, _, group, _ = query.shape
    outputs = []
    for tile, q, k, v in zip(band, tile_queries, tile_keys, tile_values, strict=True):
        scores = torch.bmm(q.flatten(1, 2), k.mT)
        if softcap:
            scores = torch.tanh(scores / softcap) * softcap
        # Adding a constant changes no gradient, so autograd need not see it.
        scores.detach().view(heads, tile.queries, group, -1)[..., -tile.mask.shape[-1] :].add_(tile.mask)
        if sinks is None:
            weights = softmax(scores)
        else:
            sink = sinks.view(heads, 1, group, 1).expand(-1, tile.queries, -1, -1).flatten(1, 2)
            weights = softmax(torch.cat([scores, sink.to(scores.dtype)], dim=-1))[..., :-1]
        if dropout:
            weights = drop(weights, dropout)
        outputs.append(torch.bmm(weights, v).view(heads, tile.queries, group, -1).transpose(0, 1))
    return outputs


def _softmax(scores: Tensor) -> Tensor:
    return scores.softmax(-1)  # torch's kernel works in fp32, and rounds only its result.


def _softmax_in_own_type(scores: Tensor) -> Tensor:
    powers = (scores - scores.detach().amax(-1, keepdim=True)).exp()
    return powers / powers.sum(-1, keepdim=True)


def _query_runs(tree: Tree, most: int) -> list[tuple[int, int]]:
    """Runs end where a branch does, unless that would make them tiny."""
    size = len(tree.positions)
    branch_ends = np.flatnonzero(tree.seen_until == np.arange(1, size + 1)) + 1
    runs = []
    start = 0
    while start < size:
        end = int(branch_ends[np.searchsorted(branch_ends, min(size, start + most // 2))])
        pieces = -(-(end - start) // most)
        runs.append((start, start + -(-(end - start) // pieces)))
        start = runs[-1][1]
    return runs


def _tile(tree: Tree, start: int, stop: int, window: int | None, device: torch.device, dtype: torch.dtype) -> Tile:
    keys = np.flatnonzero((tree.seen_from < stop) & (tree.seen_until > start))
    queries = np.arange(start, stop)[:, None]
    visible = (tree.seen_from[keys] <= queries) & (queries < tree.seen_until[keys])
    if window is not None:
        visible &= tree.positions[queries] - tree.positions[keys] < window
        is_seen = visible.any(axis=0)
        keys, visible = keys[is_seen], visible[:, is_seen]
    seen_by_all = int(visible.all(axis=0).argmin())
    mask = torch.from_numpy(np.where(visible[:, None, seen_by_all:], np.float32(0), np.float32("-inf")))
    return Tile(stop - start, keys, mask.to(device, dtype))
