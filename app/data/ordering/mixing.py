"""Which source gives each draw, by exact quotas: shares hold over any stretch, not just on average."""

import numpy as np

from zerotune.config.data_options import BatchOptions
from zerotune.data.ordering.shuffling import Indices
from zerotune.errors import UserError

WEIGHT_UNITS = 1 << 30


def shares(sizes: list[int], batch: BatchOptions) -> list[float]:
    """Each source's share of the examples. `batch` is settled."""
    if batch.mix_temperature:
        weights = [(size / max(sizes)) ** (1 / batch.mix_temperature) for size in sizes]
    elif batch.mix == "concat":
        weights = list(map(float, sizes))
    else:
        weights = list(batch.mix_probabilities) or [1.0] * len(sizes)
    if len(weights) != len(sizes):
        raise UserError(f"--mix_probabilities gives {len(weights)} values for {len(sizes)} sources. Give one for each.")
    return [weight / sum(weights) for weight in weights]


def whole_weights(weights: list[float]) -> list[int]:
    return [round(weight / sum(weights) * WEIGHT_UNITS) for weight in weights]


def interleave(draws: Indices, weights: list[int]) -> tuple[Indices, Indices]:
    """For each draw, its source and how often that was drawn before.

    Of any sum(weights) draws in a row, a source gets exactly its weight. Two halves of the sources share the draws
    as evenly as whole numbers allow, and each half shares its own in the same way.
    """
    sources, counts = np.zeros_like(draws), draws.copy()
    if len(weights) == 1 or not len(draws):
        return sources, counts
    middle, total = len(weights) // 2, sum(weights)
    first = sum(weights[:middle])
    periods, rest = np.divmod(draws, total)
    before, after = ((taken * first + total // 2) // total for taken in (rest, rest + 1))
    is_first, before = after > before, before + periods * first
    sources[is_first], counts[is_first] = interleave(before[is_first], weights[:middle])
    sources[~is_first], counts[~is_first] = interleave((draws - before)[~is_first], weights[middle:])
    return sources + middle * ~is_first, counts


def in_sequence(draws: Indices, weights: list[int]) -> tuple[Indices, Indices]:
    """Like `interleave`, but each source gives all of its weight before the next begins."""
    sizes = np.array(weights)
    (periods, rest), ends = np.divmod(draws, sum(weights)), np.cumsum(sizes)
    sources = np.searchsorted(ends, rest, side="right")
    return sources, (periods + 1) * sizes[sources] + rest - ends[sources]


def draw(
    draws: Indices, sizes: list[int], weights: list[float], batch: BatchOptions
) -> tuple[Indices, Indices, Indices]:
    """For each draw: its source, the pass over that source, and the place in that pass."""
    if batch.mix == "round_robin":
        sources, counts = in_sequence(draws, [1] * len(sizes))
    elif batch.mix == "concat":
        sources, counts = (interleave if batch.shuffle else in_sequence)(draws, sizes)
    else:
        sources, counts = interleave(draws, whole_weights(weights))
    passes, places = np.divmod(counts, np.array(sizes)[sources])
    return sources, passes, places
