"""The prompt dataset: every example of a split, in flat arrays."""

import hashlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from zerotune.config.data_options import DataOptions
from zerotune.data.examples import Encoder, Example, Sequence
from zerotune.data.files import Place, read_records
from zerotune.data.rows import UNLABELLED, RowReader
from zerotune.errors import UserError


@dataclass
class Tally:
    """What became of one file's rows."""

    path: Path
    rows: int = 0
    kept: int = 0
    cut: int = 0
    skipped: int = 0
    unlabelled: int = 0
    unused_columns: set[str] = field(default_factory=set)

    def __str__(self) -> str:
        text = f"{self.path.name}: {self.rows:,} rows, {self.kept:,} kept, {self.cut:,} of them cut"
        if self.skipped:
            text += f", {self.skipped:,} dropped as too long"
        if self.unlabelled:
            text += f", {self.unlabelled:,} dropped without labels"
        return text + (f"; columns not used: {', '.join(sorted(self.unused_columns))}" if self.unused_columns else "")


def read_examples(tallies: list[Tally], options: DataOptions, encoder: Encoder) -> Iterator[tuple[Place, Example]]:
    """The examples in the tallies' files, in order. Counts into the tallies as it goes."""
    for tally in tallies:
        reader = RowReader(options)
        tally.unused_columns = reader.unused_keys
        for place, record in read_records(tally.path, options.encoding):
            try:
                example, was_cut = encoder(reader(record))
            except UserError as error:
                raise UserError(f"{place}: {error}") from None
            tally.rows += 1
            if was_cut and options.is_skip:
                tally.skipped += 1
            elif not example:
                tally.unlabelled += 1
            else:
                tally.kept += 1
                tally.cut += was_cut
                yield place, example
        if not tally.rows:
            raise UserError(f"{tally.path} holds no rows. Check the path.")
    if not any(tally.kept for tally in tallies):
        raise UserError(
            f"No row is left to train on ({'; '.join(map(str, tallies))}). Check that rows have answers, "
            f"raise --max_len (now {encoder.max_len}), or cut long prompts with --max_src_len and without --is_skip."
        )


class PromptDataset:
    def __init__(self, name: str, tally: Tally, examples: Iterable[Example]) -> None:
        self.name, self.tally = name, tally
        sequences: list[Sequence] = []
        ends = [0]
        for example in examples:
            sequences += example
            ends.append(len(sequences))
        self.example_starts = np.array(ends)
        self.sequence_starts = np.cumsum([0, *(len(sequence.input_ids) for sequence in sequences)])
        self.input_ids = np.concatenate([sequence.input_ids for sequence in sequences])
        self.labels = np.concatenate([sequence.labels for sequence in sequences])

    def __len__(self) -> int:
        return len(self.example_starts) - 1

    def __getitem__(self, index: int) -> Example:
        starts = self.sequence_starts[self.example_starts[index] : self.example_starts[index + 1] + 1]
        return [Sequence(self.input_ids[a:b], self.labels[a:b]) for a, b in zip(starts, starts[1:], strict=False)]

    @property
    def fingerprint(self) -> str:
        parts = (self.example_starts, self.sequence_starts, self.input_ids, self.labels)
        return hashlib.sha256(b"".join(part.tobytes() for part in parts)).hexdigest()

    @property
    def lengths(self) -> NDArray[np.int64]:
        """Tokens per example."""
        return np.diff(self.sequence_starts[self.example_starts])

    @property
    def label_count(self) -> int:
        return int((self.labels != UNLABELLED).sum())

    @property
    def seen_ids(self) -> NDArray[np.int64]:
        return np.flatnonzero(np.bincount(self.input_ids))

    @property
    def longest(self) -> int:
        return int(np.diff(self.sequence_starts).max())
