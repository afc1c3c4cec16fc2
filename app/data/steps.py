"""Which examples make a step: a pure function of the number of examples, the seed and the step."""

import functools
import hashlib
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


def seed_from(*parts: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()) >> 1


@functools.lru_cache(maxsize=2)
def permutation(size: int, seed: int) -> NDArray[np.int64]:
    # NumPy promises a stable stream for its bit generators, but not for `Generator.permutation`.
    return np.argsort(np.random.PCG64(seed).random_raw(size), kind="stable")


@dataclass(frozen=True)
class Steps:
    examples: int
    batch_size: int
    per_epoch: int
    seed: int
    shuffle: bool
    split: str = "train"

    def epoch(self, step: int) -> int:
        """Steps and epochs count from 1."""
        return (step - 1) // self.per_epoch + 1

    def indices(self, step: int) -> NDArray[np.int64]:
        start = (step - 1) % self.per_epoch * self.batch_size
        places = np.arange(start, min(start + self.batch_size, self.examples))
        if not self.shuffle:
            return places
        return permutation(self.examples, seed_from(self.seed, self.split, self.epoch(step)))[places]
