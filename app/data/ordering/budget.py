"""Batches that hold at most so many tokens, and are as many in every pass."""

import functools

import numpy as np

from zerotune.data.ordering.shuffling import Indices, permutation, scramble, seed_from, shuffled


class TokenBatches:
    """The pattern of lengths in each batch is fixed. Each pass deals out anew the examples of one length.

    `sides` is [sides, examples]: the lengths of what is padded apart, such as source and target.
    """

    def __init__(self, sides: Indices, budget: int, is_padded: bool, seed: int | None) -> None:
        self.sides, self.seed = sides, seed
        if seed is None:
            self.pattern = np.arange(sides.shape[1])
        elif is_padded:  # The second length runs up and down in turn, so that neighbours are always alike.
            ranks = np.unique(sides[0], return_inverse=True)[1]
            self.pattern = np.lexsort((np.where(ranks % 2, -sides[-1], sides[-1]), sides[0]))
        else:
            self.pattern = permutation(sides.shape[1], seed)
        self.bounds = _bounds(sides[:, self.pattern], budget, is_padded)
        self._order = functools.lru_cache(maxsize=1)(self._deal)

    def __len__(self) -> int:
        return len(self.bounds) - 1

    def batch(self, pass_number: int, place: int) -> Indices:
        if self.seed is not None:
            place = int(shuffled(np.array([place]), len(self), seed_from(self.seed, "batches", pass_number))[0])
        return self._order(pass_number)[self.bounds[place] : self.bounds[place + 1]]

    def _deal(self, pass_number: int) -> Indices:
        if self.seed is None:
            return self.pattern
        chance = scramble(np.arange(len(self.pattern)), seed_from(self.seed, "examples", pass_number))
        order = np.empty_like(self.pattern)
        order[np.lexsort(self.sides[:, self.pattern])] = np.lexsort((chance, *self.sides))
        return order


def _bounds(sides: Indices, budget: int, is_padded: bool) -> list[int]:
    """An example that is over the budget by itself is a batch of its own."""
    lengths, bounds = sides.sum(axis=0), [0]
    ends = np.cumsum(lengths)
    while (start := bounds[-1]) < len(lengths):
        end = int(np.searchsorted(ends, int(ends[start] - lengths[start]) + min(budget, int(ends[-1])), side="right"))
        if is_padded:
            widths = np.maximum.accumulate(sides[:, start:end], axis=1).sum(axis=0)
            end = start + int((widths * np.arange(1, len(widths) + 1) <= budget).sum())
        bounds.append(max(end, start + 1))
    return bounds
