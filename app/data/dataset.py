"""The prompt dataset: one source's examples, and what is known about them without reading them."""

import functools
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from zerotune.data.examples import Example
from zerotune.data.oddities import ODDITIES

# A row of this table describes an example. Its prompt is what stands before its first label.
FACTS = np.dtype([("length", "<i4"), ("longest", "<i4"), ("labels", "<i4"), ("prompt", "<i4"), ("prompt_key", "<u8")])
MOST_UNUSED_COLUMNS = 40
DROPS = {"skipped": "as too long", "unlabelled": "without labels", "unclean": "by --clean", "bad": "as marked bad"}


def has_prompt(facts: NDArray[Any]) -> NDArray[np.bool_]:
    """A leading special token alone is none."""
    return facts["prompt"] > 1


@dataclass
class Tally:
    """What became of one source's rows."""

    title: str
    rows: int = 0
    kept: int = 0
    cut: int = 0
    skipped: int = 0
    unlabelled: int = 0
    unclean: int = 0
    bad: int = 0
    empty_answers: int = 0
    empty_prompts: int = 0
    special_names: int = 0
    examples: int = 0  # A long text makes several.
    unused_columns: list[str] = field(default_factory=list)
    # These depend on more than the rows, so the cache does not keep them.
    held_out: int = 0
    also_trained: int = 0
    notes: list[str] = field(default_factory=list)

    def add(self, other: "Tally") -> None:
        for count in ("rows", "kept", "cut", "examples", *DROPS, *ODDITIES):
            setattr(self, count, getattr(self, count) + getattr(other, count))
        self.unused_columns = sorted({*self.unused_columns, *other.unused_columns})[:MOST_UNUSED_COLUMNS]

    def __str__(self) -> str:
        parts = [f"{self.title}: {self.rows:,} rows", f"{self.kept:,} kept", f"{self.cut:,} of them cut"]
        parts += [f"{getattr(self, count):,} {what}" for count, what in ODDITIES.items() if getattr(self, count)]
        parts += [f"{getattr(self, count):,} dropped {why}" for count, why in DROPS.items() if getattr(self, count)]
        if self.examples != self.kept:
            parts.append(f"split into {self.examples:,} examples")
        if self.held_out:
            parts.append(f"{self.held_out:,} held out")
        if self.also_trained:
            parts.append(f"{self.also_trained:,} whose prompt or text is also trained on")
        unused = [f"columns not used: {', '.join(self.unused_columns)}"] if self.unused_columns else []
        return "; ".join([", ".join(parts), *unused, *self.notes])


class PromptDataset(ABC):
    name: str
    tally: Tally
    facts: NDArray[Any]  # FACTS
    row_keys: NDArray[np.uint64]  # Equal for rows with the same prompt or, without one, the same text.
    seen_ids: NDArray[np.int64]
    fingerprint: str  # of the tokens and labels alone
    shard_sizes: NDArray[np.int64] | None = None

    def __len__(self) -> int:
        return len(self.facts)

    @abstractmethod
    def __getitem__(self, index: int) -> Example: ...

    @property
    def lengths(self) -> NDArray[np.int64]:
        """Tokens per example."""
        return self.facts["length"].astype(np.int64)

    @functools.cached_property
    def longest(self) -> int:
        """The longest sequence."""
        return int(self.facts["longest"].max())

    @functools.cached_property
    def label_count(self) -> int:
        return int(self.facts["labels"].sum(dtype=np.int64))

    @property
    def repeated_prompt_tokens(self) -> int:
        """The tokens in prompts that an earlier example has too."""
        _, firsts = np.unique(self.facts["prompt_key"], return_index=True)
        return int(self.facts["prompt"].sum(dtype=np.int64) - self.facts["prompt"][firsts].sum(dtype=np.int64))
