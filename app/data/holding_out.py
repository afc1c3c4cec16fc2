"""--val_size: a part of each training source becomes an evaluation set."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from zerotune.data.dataset import PromptDataset, Tally
from zerotune.data.examples import Example
from zerotune.data.ordering.shuffling import permutation, seed_from
from zerotune.data.storage.fingerprints import digest_of
from zerotune.errors import UserError


class Subset(PromptDataset):
    """Some of a source's examples, in their order."""

    def __init__(self, whole: PromptDataset, is_chosen: NDArray[np.bool_], tally: Tally) -> None:
        self.whole, self.indices, self.name, self.tally = whole, np.flatnonzero(is_chosen), whole.name, tally
        self.facts, self.row_keys, self.seen_ids = whole.facts[is_chosen], whole.row_keys[is_chosen], whole.seen_ids
        self.fingerprint = digest_of([whole.fingerprint, np.packbits(is_chosen).tobytes().hex()])
        if whole.shard_sizes is not None:
            sizes = np.diff(np.searchsorted(self.indices, np.cumsum([0, *whole.shard_sizes])))
            self.shard_sizes = sizes[sizes > 0]

    def __getitem__(self, index: int) -> Example:
        return self.whole[int(self.indices[index])]


def first_examples(source: PromptDataset, count: int | None) -> PromptDataset:
    if count is None or count >= len(source):
        return source
    return Subset(source, np.arange(len(source)) < count, _tally_of(source.tally.title, count))


def hold_out(sources: list[PromptDataset], size: float, seed: int) -> tuple[list[PromptDataset], list[PromptDataset]]:
    """What is left of each source, and what is held out. Examples with the same row key stay on one side."""
    trained, held = list[PromptDataset](), list[PromptDataset]()
    trained_keys = held_keys = np.empty(0, np.uint64)
    for source in sources:
        wanted = int(size) if size >= 1 else max(1, round(size * len(source)))
        is_held = np.isin(source.row_keys, held_keys)
        is_open = ~is_held & ~np.isin(source.row_keys, trained_keys)
        is_held |= np.isin(source.row_keys, _draw(source.row_keys[is_open], wanted - int(is_held.sum()), seed))
        if is_held.all():
            raise UserError(
                f"--val_size {size:g} leaves nothing of {source.tally.title} to train on. It has {len(source):,} "
                f"examples, with {len(np.unique(source.row_keys)):,} different prompts. Lower it, or give --eval_path."
            )
        count = int(is_held.sum())
        trained.append(Subset(source, ~is_held, replace(source.tally, held_out=count)))
        if count:
            held.append(Subset(source, is_held, _tally_of(f"held out of {source.tally.title}", count)))
        trained_keys = np.union1d(trained_keys, source.row_keys[~is_held])
        held_keys = np.union1d(held_keys, source.row_keys[is_held])
    return trained, held


def _draw(keys: NDArray[np.uint64], wanted: int, seed: int) -> NDArray[np.uint64]:
    """Keys that cover `wanted` examples, or as near as whole groups come.

    They are drawn by their first place in the file, so that another tokenizer holds the same rows out.
    """
    distinct, firsts, sizes = np.unique(keys, return_index=True, return_counts=True)
    order = np.argsort(firsts)[permutation(len(distinct), seed_from(seed, "val_size"))]
    chosen = []
    for group in order:
        if wanted <= 0:
            break
        if sizes[group] <= wanted:
            chosen.append(group)
            wanted -= sizes[group]
    if not chosen and wanted > 0 and len(order):
        chosen.append(order[sizes[order].argmin()])
    return distinct[chosen]


def count_also_trained(held_out: PromptDataset, sources: list[PromptDataset]) -> int:
    is_trained = np.zeros(len(held_out), bool)
    for source in sources:
        is_trained |= np.isin(held_out.row_keys, source.row_keys)
    return int(is_trained.sum())


def _tally_of(title: str, count: int) -> Tally:
    return Tally(title, rows=count, kept=count, examples=count)
