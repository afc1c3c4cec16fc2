"""Which examples make a step: a pure function of the number of examples, the seed and the step."""

import functools
import hashlib
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from zerotune.config.data_options import BatchOptions
from zerotune.data.dataset import PromptDataset
from zerotune.data.examples import Example
from zerotune.errors import UserError


def seed_from(*parts: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()) >> 1


@functools.lru_cache(maxsize=2)
def permutation(size: int, seed: int) -> NDArray[np.int64]:
    # NumPy promises a stable stream for its bit generators, but not for `Generator.permutation`.
    return np.argsort(np.random.PCG64(seed).random_raw(size), kind="stable")


class Step(NamedTuple):
    examples: list[Example]
    sources: NDArray[np.int64]  # for each example, its place in `Steps.sources`


class Steps:
    """Steps and epochs count from 1."""

    def __init__(self, sources: list[PromptDataset], batch: BatchOptions) -> None:
        assert batch.global_batch_size
        self.sources, self.batch, self.batch_size = sources, batch, batch.global_batch_size
        self.starts = np.cumsum([0, *map(len, sources)])
        examples = int(self.starts[-1])
        self.probabilities = [len(source) / examples for source in sources]
        self.per_epoch = examples // self.batch_size if batch.drop_last else -(-examples // self.batch_size)
        if self.per_epoch == 0:
            raise UserError(
                f"--drop_last leaves no step: {examples} rows do not fill a batch of {self.batch_size}. "
                "Lower the batch size, or leave out --drop_last."
            )

    @property
    def identity(self) -> dict[str, Any]:
        """All that decides the steps, as JSON values under names that a user knows."""
        settings = {name: getattr(self.batch, name) for name in ("global_batch_size", "drop_last", "shuffle", "seed")}
        return {"the training data": [source.fingerprint for source in self.sources]} | settings

    def epoch(self, step: int) -> int:
        return (step - 1) // self.per_epoch + 1

    def __getitem__(self, step: int) -> Step:
        start, examples = (step - 1) % self.per_epoch * self.batch_size, int(self.starts[-1])
        places = np.arange(start, min(start + self.batch_size, examples))
        if self.batch.shuffle:
            places = permutation(examples, seed_from(self.batch.seed, "train", self.epoch(step)))[places]
        sources = np.searchsorted(self.starts, places, side="right") - 1
        pairs = zip(sources, places - self.starts[sources], strict=True)
        return Step([self.sources[source][index] for source, index in pairs], sources)
