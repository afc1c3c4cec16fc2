"""The collator: sequences to the arrays of one forward pass."""

from dataclasses import dataclass
from enum import Enum
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from zerotune.data.examples import Ids, Sequence
from zerotune.data.rows import UNLABELLED

Indices = NDArray[np.int64]


class Layout(Enum):
    TREE = "padding-free packs with shared prefixes"
    PADDED = "rows padded on the right"
    SINGLE = "one row at a time"


class Unit(NamedTuple):
    """Sequences that stay together in one pack, and numbers that their objective needs."""

    sequences: list[Sequence]
    source: int = 0
    facts: tuple[float, ...] = ()


@dataclass(frozen=True)
class Reading:
    """How a model reads a row. The tokens of a row's open part all see each other; the rest see only back."""

    ahead: int = 1  # A token predicts the label this far ahead. At 0 the whole row is open.
    open_until: int | None = None  # the token before which a row is open

    def label_places(self, sequence: Sequence) -> Indices:
        """The places of the tokens that predict a label."""
        return (sequence.labels[self.ahead :] != UNLABELLED).nonzero()[0]

    def open_length(self, ids: Ids) -> int:
        if self.open_until is None:
            return 0 if self.ahead else len(ids)
        return int(np.append(ids == self.open_until, True).argmax())

    def needed_ids(self, sequence: Sequence, places: Indices) -> Ids:
        """The tokens that some label depends on."""
        ids = sequence.input_ids
        return ids[: max(places[-1] + 1, self.open_length(ids))] if len(places) else ids

    def shared_length(self, first: Ids, second: Ids) -> int:
        """How many leading tokens are computed alike in both. An open part is shared whole or not at all."""
        size = min(len(first), len(second))
        differs = first[:size] != second[:size]
        at = int(differs.argmax()) if size else 0
        common = at if size and differs[at] else size
        return common if common > self.open_length(second) else 0


@dataclass(frozen=True)
class Tree:
    """A pack's tokens in depth-first order. Token j is visible to token i if seen_from[j] <= i < seen_until[j]."""

    positions: Indices
    seen_from: Indices
    seen_until: Indices

    def under(self, length: int) -> "Tree":
        """This tree below a trunk of further tokens, which all its rows begin with."""
        trunk, size = np.arange(length), len(self.positions) + length
        return Tree(
            np.concatenate([trunk, self.positions + length]),
            np.concatenate([trunk, self.seen_from + length]),
            np.concatenate([np.full(length, size), self.seen_until + length]),
        )


@dataclass(frozen=True)
class Pack:
    """The token at flat index `label_at[i]` should predict `targets[i]`, `counts[i]` times."""

    inputs: dict[str, NDArray[Any]]  # the model's arguments, each [rows, tokens]
    tree: Tree | None
    label_at: Indices
    targets: Indices
    counts: NDArray[np.float32]
    # For each label of each sequence: its place in the three arrays above, and its sequence.
    label_of: Indices
    sequence_of: Indices
    starts: Indices  # the flat index of each sequence's first token
    units: list[Unit]
    weight: int = 1  # A rank without work runs a pack of weight 0, so that it joins in every collective.

    @property
    def computed_tokens(self) -> int:
        return self.weight * sum(self.inputs[name].size for name in self.inputs if name.endswith("input_ids"))


def collate(units: list[Unit], layout: Layout, reading: Reading) -> Pack:
    """In a tree, each sequence reuses its common prefix with the one before; so sort them first."""
    sequences = [sequence for unit in units for sequence in unit.sequences]
    places = [reading.label_places(sequence) for sequence in sequences]
    if layout is Layout.TREE:
        input_ids, tree, paths = _grow_tree(list(map(reading.needed_ids, sequences, places)), reading)
        inputs = {
            "input_ids": input_ids,
            "attention_mask": np.ones_like(input_ids),
            "position_ids": tree.positions[None],
        }
    else:
        (input_ids, is_token), tree = padded([sequence.input_ids for sequence in sequences]), None
        inputs = {"input_ids": input_ids, "attention_mask": is_token}
        paths = list(np.arange(input_ids.size).reshape(input_ids.shape))

    label_at = np.concatenate([path[at] for path, at in zip(paths, places, strict=True)])
    targets = np.concatenate([row.labels[at + reading.ahead] for row, at in zip(sequences, places, strict=True)])
    distinct, label_of, counts = np.unique(label_at << 32 | targets, return_inverse=True, return_counts=True)
    sequence_of = np.repeat(np.arange(len(sequences)), list(map(len, places)))
    starts = np.array([path[0] for path in paths])
    label_at, target_ids = np.divmod(distinct, 1 << 32)
    return Pack(inputs, tree, label_at, target_ids, counts.astype(np.float32), label_of, sequence_of, starts, units)


def padded(rows: list[Ids], filler: int = 0) -> tuple[Indices, Indices]:
    """The rows as a matrix, and its attention mask."""
    lengths = np.array(list(map(len, rows)))
    is_token = np.arange(lengths.max()) < lengths[:, None]
    matrix = np.full(is_token.shape, filler, np.int64)
    matrix[is_token] = np.concatenate(rows)
    return matrix, is_token.astype(np.int64)


def _grow_tree(rows: list[Ids], reading: Reading) -> tuple[Indices, Tree, list[Indices]]:
    """Also returns, for each row, where its tokens lie in the pack."""
    capacity = sum(map(len, rows))
    input_ids, positions, seen_from, seen_until = (np.arange(capacity) for _ in range(4))
    paths: list[Indices] = []
    size, previous, path = 0, rows[0][:0], np.empty(0, np.int64)
    for row in rows:
        shared = reading.shared_length(previous, row)
        start, size = size, size + len(row) - shared
        input_ids[start:size], positions[start:size] = row[shared:], np.arange(shared, len(row))
        previous, path = row, np.concatenate([path[:shared], np.arange(start, size)])
        seen_from[path[: reading.open_length(row)]] = path[0]
        seen_until[path] = size
        paths.append(path)
    return input_ids[None, :size], Tree(positions[:size], seen_from[:size], seen_until[:size]), paths
