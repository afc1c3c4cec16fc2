"""Cuts tree attention into tiles: runs of queries, each with only the keys that one of them can see."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from zerotune.data.packs import Tree

CPU_QUERIES, GPU_QUERIES = 128, 1024
# Query-key pairs per head whose probabilities may be kept for the backward pass. More are recomputed.
KEPT_PAIRS = 1 << 20


@dataclass(frozen=True)
class Tile:
    queries: slice
    keys: list[slice]
    mask: Tensor  # [queries, the last keys]; every query sees the keys before these
    is_kept: bool

    def gather(self, heads: Tensor) -> Tensor:
        return torch.cat([heads[:, span] for span in self.keys], dim=1)

    def add_back(self, heads: Tensor, gathered: Tensor) -> None:
        parts = gathered.split([span.stop - span.start for span in self.keys], dim=1)
        for span, part in zip(self.keys, parts, strict=True):
            heads[:, span].add_(part)


def cut_tiles(tree: Tree, trunk: int, window: int | None, device: torch.device, dtype: torch.dtype) -> list[Tile]:
    """The tree's first `trunk` tokens have keys, but no queries."""
    tiles, pairs = [], 0
    for start, stop in _query_runs(tree, trunk, CPU_QUERIES if device.type == "cpu" else GPU_QUERIES):
        keys = np.flatnonzero((tree.seen_from < stop) & (tree.seen_until > start))
        queries = np.arange(start, stop)[:, None]
        visible = (tree.seen_from[keys] <= queries) & (queries < tree.seen_until[keys])
        if window is not None:
            visible &= tree.positions[queries] - tree.positions[keys] < window
            is_seen = visible.any(axis=0)
            keys, visible = keys[is_seen], visible[:, is_seen]
        pairs += visible.size
        spans = [slice(int(run[0]), int(run[-1]) + 1) for run in np.split(keys, np.flatnonzero(np.diff(keys) > 1) + 1)]
        seen_by_all = int(visible.all(axis=0).argmin())
        mask = torch.from_numpy(np.where(visible[:, seen_by_all:], np.float32(0), np.float32("-inf")))
        tiles.append(Tile(slice(start - trunk, stop - trunk), spans, mask.to(device, dtype), pairs <= KEPT_PAIRS))
    return tiles


def _query_runs(tree: Tree, start: int, most: int) -> list[tuple[int, int]]:
    """Runs end where a branch does, unless that would make them tiny."""
    size = len(tree.positions)
    branch_ends = np.flatnonzero(tree.seen_until == np.arange(1, size + 1)) + 1
    runs = []
    while start < size:
        end = int(branch_ends[np.searchsorted(branch_ends, min(size, start + most // 2))])
        pieces = -(-(end - start) // most)
        runs.append((start, start + -(-(end - start) // pieces)))
        start = runs[-1][1]
    return runs
