"""Which examples make a step: a pure function of the data, the seed and the step's number."""

import functools
from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import numpy as np

from zerotune.config.data_options import BatchOptions
from zerotune.data.dataset import PromptDataset
from zerotune.data.encoders import MASKED_SPECIAL_TOKENS
from zerotune.data.examples import Example
from zerotune.data.ordering import mixing
from zerotune.data.ordering.budget import TokenBatches
from zerotune.data.ordering.grouping import grouped_order
from zerotune.data.ordering.shuffling import Indices, permutation, scramble, seed_from, shuffled, shuffled_by_shard
from zerotune.errors import UserError

__all__ = ["Step", "Steps", "permutation", "seed_from", "steps_over"]

ORDER_OPTIONS = (
    *("global_batch_size", "tokens_in_batch", "drop_last", "shuffle", "group_prompts", "seed"),
    *("mix", "mix_temperature", "shard_strategy", "tar_shuffle_n"),
)


class Step(NamedTuple):
    examples: list[Example]
    sources: Indices  # for each example, its place in `Steps.sources`


class Steps(ABC):
    """Steps and epochs count from 1. `batch` is settled. An epoch is `passes` times what the sources hold."""

    per_epoch: int

    def __init__(self, sources: list[PromptDataset], batch: BatchOptions, passes: int) -> None:
        self.sources, self.batch, self.passes = sources, batch, passes
        self.sizes = [len(source) for source in sources]
        self.starts = np.cumsum([0, *self.sizes])
        self.probabilities = mixing.shares(self.sizes, batch)

    @property
    def identity(self) -> dict[str, Any]:
        """All that decides the steps, as JSON values under names that a user knows."""
        return {
            "the training data": [source.fingerprint for source in self.sources],
            **{name: getattr(self.batch, name) for name in ORDER_OPTIONS},
            "mix_probabilities": list(self.batch.mix_probabilities),
            "the passes in an epoch": self.passes,
        }

    def epoch(self, step: int) -> int:
        return (step - 1) // self.per_epoch + 1

    def __getitem__(self, step: int) -> Step:
        numbers = self.numbers(step)
        sources = np.searchsorted(self.starts, numbers, side="right") - 1
        pairs = zip(sources.tolist(), (numbers - self.starts[sources]).tolist(), strict=True)
        return Step([self.sources[source][index] for source, index in pairs], sources)

    @abstractmethod
    def numbers(self, step: int) -> Indices:
        """The step's examples, numbered through all sources."""


class StepsOfExamples(Steps):
    def __init__(self, sources: list[PromptDataset], batch: BatchOptions, passes: int) -> None:
        super().__init__(sources, batch, passes)
        assert batch.global_batch_size
        self.size, self.epoch_size = batch.global_batch_size, sum(self.sizes) * passes
        self.per_epoch = self.epoch_size // self.size if batch.drop_last else -(-self.epoch_size // self.size)
        if self.per_epoch == 0:
            raise UserError(
                f"--drop_last leaves no step: {self.epoch_size} rows do not fill a batch of {self.size}. "
                "Lower the batch size, or leave out --drop_last."
            )
        self._grouped_epoch = functools.lru_cache(maxsize=1)(self._group)

    def numbers(self, step: int) -> Indices:
        epoch, place = divmod(step - 1, self.per_epoch)
        start, end = place * self.size, min((place + 1) * self.size, self.epoch_size)
        if self.batch.group_prompts:
            return self._grouped_epoch(epoch)[start:end]
        return self._draw(epoch * self.epoch_size + np.arange(start, end))[0]

    def _draw(self, draws: Indices) -> tuple[Indices, Indices]:
        """Each draw's example, and the pass over its source that it belongs to."""
        sources, passes, places = mixing.draw(draws, self.sizes, self.probabilities, self.batch)
        if self.batch.shuffle:
            for source in np.unique(sources).tolist():
                chosen = np.flatnonzero(sources == source)
                places[chosen] = self._shuffle(source, passes[chosen], places[chosen])
        return self.starts[sources] + places, passes

    def _shuffle(self, source: int, passes: Indices, places: Indices) -> Indices:
        seeds = scramble(passes, seed_from(self.batch.seed, "train", source))
        if (shard_sizes := self.sources[source].shard_sizes) is None or self.batch.tar_shuffle_n is None:
            return shuffled(places, self.sizes[source], seeds)
        for seed in np.unique(seeds):
            chosen = seeds == seed
            places[chosen] = shuffled_by_shard(places[chosen], shard_sizes, self.batch.tar_shuffle_n, int(seed))
        return places

    def _group(self, epoch: int) -> Indices:
        numbers, passes = self._draw(epoch * self.epoch_size + np.arange(self.epoch_size))
        facts = np.concatenate([source.facts for source in self.sources])[numbers]
        prompts = np.where(facts["prompt"] > 0, facts["prompt_key"], numbers.astype(np.uint64))
        keys = scramble(passes, prompts)  # A row that is drawn again does not join itself.
        seed = seed_from(self.batch.seed, "groups", epoch) if self.batch.shuffle else None
        return numbers[grouped_order(keys, self.size, seed)]


class StepsOfTokens(Steps):
    """Under `concat` all sources are batched together. Any other mix draws whole batches, each from one source."""

    def __init__(self, sources: list[PromptDataset], batch: BatchOptions, passes: int, objective: str) -> None:
        super().__init__(sources, batch, passes)
        assert batch.tokens_in_batch
        sides = [_sides(source, objective) for source in sources]
        is_padded, is_pooled = objective in ("seq2seq", "masked"), batch.mix == "concat"
        self.pools = [
            TokenBatches(
                lengths,
                batch.tokens_in_batch,
                is_padded,
                seed_from(batch.seed, "train", pool) if batch.shuffle else None,
            )
            for pool, lengths in enumerate([np.concatenate(sides, axis=1)] if is_pooled else sides)
        ]
        per_batch = [len(pool.pattern) / len(pool) for pool in self.pools]
        if batch.mix == "round_robin":
            self.probabilities = [examples / sum(per_batch) for examples in per_batch]
        # Batches per example drawn, so that it is the examples whose shares follow the mix.
        shares = [1.0] if is_pooled else self.probabilities
        self.weights = [share / examples for share, examples in zip(shares, per_batch, strict=True)]
        self.per_epoch = max(1, round(sum(self.sizes) * sum(self.weights))) * passes

    def numbers(self, step: int) -> Indices:
        drawn = mixing.draw(np.array([step - 1]), list(map(len, self.pools)), self.weights, self.batch)
        pool, pass_number, place = (int(values[0]) for values in drawn)
        return self.starts[pool] + self.pools[pool].batch(pass_number, place)


def _sides(source: PromptDataset, objective: str) -> Indices:
    if objective == "seq2seq":
        return np.stack([source.facts["prompt"], source.lengths - source.facts["prompt"]])
    return source.lengths[None] + MASKED_SPECIAL_TOKENS * (objective == "masked")


def steps_over(sources: list[PromptDataset], batch: BatchOptions, objective: str = "causal", passes: int = 1) -> Steps:
    if batch.tokens_in_batch:
        return StepsOfTokens(sources, batch, passes, objective)
    return StepsOfExamples(sources, batch, passes)
