"""Seeded orders in integer arithmetic of our own, so that they are the same under any NumPy."""

import hashlib
import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

Indices = NDArray[np.int64]

ROUNDS = 8
SMALLEST_SIDE = 4  # Narrower halves would not reach every order evenly.


def seed_from(*parts: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()) >> 1


def scramble(values: NDArray[Any], seed: Any) -> NDArray[np.uint64]:
    """A random-looking number for each value: SplitMix64's finaliser. `seed` is one number, or one per value."""
    mixed = values.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15) + np.asarray(seed, np.uint64)
    mixed = (mixed ^ mixed >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    mixed = (mixed ^ mixed >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return mixed ^ mixed >> np.uint64(31)


def shuffled(places: Indices, size: int, seed: Any) -> Indices:
    """What stands at `places` in a shuffle of range(size), without making the rest of it.

    A Feistel network permutes a square that holds the range; a value that lands outside goes through again.
    """
    side = np.uint64(max(math.isqrt(size - 1) + 1, SMALLEST_SIDE))
    values, seeds = places.astype(np.uint64), np.broadcast_to(np.asarray(seed, np.uint64), places.shape)
    outside = np.arange(len(values))
    while len(outside):
        (left, right), keys = np.divmod(values[outside], side), seeds[outside]
        for number in range(ROUNDS):
            left, right = right, (left + scramble(right + np.uint64(number) * side, keys) % side) % side
        values[outside] = left * side + right
        outside = outside[values[outside] >= size]
    return values.astype(np.int64)


def permutation(size: int, seed: int) -> Indices:
    return np.argsort(scramble(np.arange(size), seed), kind="stable")


def shuffled_by_shard(places: Indices, shard_sizes: Indices, window: int, seed: int) -> Indices:
    """Like `shuffled`, but reads stay near each other: shards in a random order, shuffled only within windows."""
    if window > 1:
        total, (numbers, places) = int(shard_sizes.sum()), np.divmod(places, window)
        for is_chosen, size in ((numbers < total // window, window), (numbers == total // window, total % window)):
            if is_chosen.any():
                places[is_chosen] = shuffled(places[is_chosen], size, scramble(numbers[is_chosen], seed))
        places += numbers * window
    order = permutation(len(shard_sizes), seed_from(seed, "shards"))
    ends = np.cumsum(shard_sizes[order])
    turns = np.searchsorted(ends, places, side="right")
    return np.cumsum(shard_sizes)[order[turns]] - (ends[turns] - places)
