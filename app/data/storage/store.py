"""The token store: one file of arrays, a JSON summary, the summary's length, and a checksum of all that."""

import hashlib
import json
import os
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from xxhash import xxh3_128

from zerotune.data.dataset import FACTS, PromptDataset, Tally
from zerotune.data.examples import Example, Sequence
from zerotune.data.storage.blocks import Block

# Part of every cache key. Raise it when the file's layout changes, or the tokens that a row becomes.
STORE_FORMAT = 3
ARRAYS = {
    "tokens": "<i4",
    "sequence_starts": "<i8",
    "example_starts": "<i8",
    "facts": FACTS,
    "row_keys": "<u8",
    "seen_ids": "<i8",
}
LENGTH_BYTES, CHECKSUM_BYTES = 8, 16
LEAST_MAPPED_BYTES = 1 << 20  # A mapping keeps its file open, and a mix may have thousands of small sources.
READ_BYTES = 1 << 20


def write_store(file: BinaryIO, blocks: Iterable[Block], tally: Tally) -> None:
    """Counts the blocks' rows into `tally`."""
    checksum = xxh3_128()

    def write(content: Any) -> None:
        file.write(content)
        checksum.update(content)

    digest, seen_ids = hashlib.sha256(), np.empty(0, np.int64)
    lengths, counts, facts = [np.zeros(1, np.int64)], [np.zeros(1, np.int64)], [np.empty(0, FACTS)]
    row_keys = [np.empty(0, "<u8")]
    for block in blocks:
        write(block.tokens.data)
        digest.update(block.tokens.data)
        lengths.append(block.sequence_lengths)
        counts.append(block.sequence_counts)
        facts.append(block.facts)
        row_keys.append(block.row_keys)
        seen_ids = np.union1d(seen_ids, block.seen_ids)
        tally.add(block.tally)
    ends = [file.tell()]
    starts = [np.cumsum(np.concatenate(sizes), dtype="<i8") for sizes in (lengths, counts)]
    for array in (*starts, np.concatenate(facts), np.concatenate(row_keys), seen_ids.astype("<i8")):
        write(array.data)
        ends.append(file.tell())
    for array in starts:
        digest.update(array.data)
    summary = {"format": STORE_FORMAT, "ends": ends, "tally": asdict(tally), "fingerprint": digest.hexdigest()}
    text = json.dumps(summary).encode()
    write(text + len(text).to_bytes(LENGTH_BYTES, "little"))
    file.write(checksum.digest())


def _checked_content(path: Path) -> Any:
    with path.open("rb") as file:
        size, checksum = os.fstat(file.fileno()).st_size - CHECKSUM_BYTES, xxh3_128()
        for start in range(0, size, READ_BYTES):  # Read, not mapped: a failing disk then raises an error, not a signal.
            checksum.update(file.read(min(READ_BYTES, size - start)))
        if file.read() != checksum.digest():
            raise ValueError(f"{path} is not a whole token store")
        file.seek(0)
        if size < LEAST_MAPPED_BYTES:
            return np.frombuffer(file.read(size), np.uint8)
        return np.asarray(np.memmap(file, mode="r", shape=size))


class StoredDataset(PromptDataset):
    def __init__(self, path: Path, name: str, title: str) -> None:
        """Raises OSError or ValueError unless the file is a whole store."""
        content = _checked_content(path)
        start = len(content) - LENGTH_BYTES - int.from_bytes(content[-LENGTH_BYTES:].tobytes(), "little")
        summary = json.loads(content[start:-LENGTH_BYTES].tobytes())
        bounds = zip([0, *summary["ends"]], summary["ends"], ARRAYS.values(), strict=False)
        arrays = [content[begin:end].view(dtype) for begin, end, dtype in bounds]
        tokens, self._sequence_starts, self._example_starts, self.facts, self.row_keys, self.seen_ids = arrays
        self._tokens = tokens.reshape(-1, 2)
        self.name, self.fingerprint = name, summary["fingerprint"]
        self.tally = Tally(**summary["tally"] | {"title": title})

    def __getitem__(self, index: int) -> Example:
        index = range(len(self))[index]
        starts = self._sequence_starts[self._example_starts[index] : self._example_starts[index + 1] + 1]
        return [Sequence(*self._tokens[start:end].T.copy()) for start, end in zip(starts, starts[1:], strict=False)]
