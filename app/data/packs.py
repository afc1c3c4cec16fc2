"""The collator: sequences to the arrays of one forward pass."""

from dataclasses import dataclass
from enum import Enum

import numpy as np
from numpy.typing import NDArray

from zerotune.data.examples import Ids, Sequence
from zerotune.data.rows import UNLABELLED

Indices = NDArray[np.int64]


class Layout(Enum):
    TREE = "padding-free packs with shared prefixes"
    PADDED = "rows padded on the right"
    SINGLE = "one row at a time"


@dataclass(frozen=True)
class Tree:
    """A pack's tokens in depth-first order. Token j is visible to token i if j <= i < seen_until[j]."""

    positions: Indices
    seen_until: Indices


@dataclass(frozen=True)
class Pack:
    """The token at flat index `label_at[i]` should predict `targets[i]`, `weights[i]` times."""

    input_ids: Indices  # [rows, tokens]
    is_token: NDArray[np.bool_]
    tree: Tree | None
    label_at: Indices
    targets: Indices
    weights: NDArray[np.float32]


def label_places(sequence: Sequence) -> Indices:
    """The places of the tokens that predict a label."""
    return np.flatnonzero(sequence.labels[1:] != UNLABELLED)


def needed_ids(sequence: Sequence) -> Ids:
    """The tokens that some label depends on: never the last one."""
    places = label_places(sequence)
    return sequence.input_ids[: places[-1] + 1] if len(places) else sequence.input_ids


def common_length(first: Ids, second: Ids) -> int:
    size = min(len(first), len(second))
    differs = first[:size] != second[:size]
    return int(differs.argmax()) if differs.any() else size


def collate(sequences: list[Sequence], layout: Layout) -> Pack:
    """In a tree, each sequence reuses its common prefix with the one before; so sort them first."""
    if layout is Layout.TREE:
        input_ids, tree, paths = _grow_tree([needed_ids(sequence) for sequence in sequences])
        is_token = np.ones_like(input_ids, bool)
    else:
        lengths = np.array([len(sequence.input_ids) for sequence in sequences])
        is_token, tree = np.arange(lengths.max()) < lengths[:, None], None
        input_ids = np.zeros(is_token.shape, np.int64)
        input_ids[is_token] = np.concatenate([sequence.input_ids for sequence in sequences])
        paths = list(np.arange(input_ids.size).reshape(input_ids.shape))

    places = [label_places(sequence) for sequence in sequences]
    label_at = np.concatenate([path[at] for path, at in zip(paths, places, strict=True)])
    targets = np.concatenate([sequence.labels[at + 1] for sequence, at in zip(sequences, places, strict=True)])
    distinct, counts = np.unique(label_at << 32 | targets, return_counts=True)
    return Pack(input_ids, is_token, tree, distinct >> 32, distinct & 0xFFFFFFFF, counts.astype(np.float32))


def _grow_tree(rows: list[Ids]) -> tuple[Indices, Tree, list[Indices]]:
    """Also returns, for each row, where its tokens lie in the pack."""
    capacity = sum(map(len, rows))
    input_ids, positions, seen_until = (np.empty(capacity, np.int64) for _ in range(3))
    paths: list[Indices] = []
    size, previous, path = 0, rows[0][:0], np.empty(0, np.int64)
    for row in rows:
        shared = common_length(previous, row)
        start, size = size, size + len(row) - shared
        input_ids[start:size], positions[start:size] = row[shared:], np.arange(shared, len(row))
        previous, path = row, np.concatenate([path[:shared], np.arange(start, size)])
        seen_until[path] = size
        paths.append(path)
    return input_ids[None, :size], Tree(positions[:size], seen_until[:size]), paths


def weightless_pack(like: Sequence, layout: Layout) -> Pack:
    """Work for a rank that has none, so that it joins in every collective."""
    ids = like.input_ids[:2]
    pack = collate([Sequence(ids, ids)], layout)
    pack.weights[:] = 0
    return pack
