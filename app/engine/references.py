"""The reference of preference tuning: each pair's margin under the model as the run began, measured once."""

import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError
from safetensors.numpy import load_file, save
from xxhash import xxh3_128

from zerotune import ranks
from zerotune.data.packs import Unit
from zerotune.data.steps import Step
from zerotune.engine.evaluation import evaluating
from zerotune.engine.feed import Feed
from zerotune.engine.output_dir import write_bytes
from zerotune.objectives.preference import pair_key

REFERENCE_FILE = "reference.safetensors"
WRITE_EVERY = 300  # seconds


def measure_margins(feed: Feed, steps: Iterable[Step], margins: dict[int, float], between: Callable[[], None]) -> None:
    """Adds the pairs that `margins` lacks. All ranks call this, before the weights have changed."""
    for step in steps:
        units = [Unit(pair) for pair in step.examples if pair_key(pair) not in margins]
        if not units:
            continue
        own: dict[int, float] = {}
        with evaluating(feed.objective):
            for pack, scores in feed.scored(*feed.for_scoring().packs(units)):
                chosen, rejected = scores[:, 0].view(-1, 2).T
                if pack.weight:
                    own |= zip(
                        (pair_key(unit.sequences) for unit in pack.units), (rejected - chosen).tolist(), strict=True
                    )
        for share in ranks.gather(own):
            margins |= share
        between()


class MarginFile:
    """Keeps the margins for later jobs of the run, also when this one ends before all are measured."""

    def __init__(self, folder: Path, stamp: str, margins: dict[int, float]) -> None:
        self.path, self.stamp, self.margins = folder / REFERENCE_FILE, stamp, margins
        margins |= ranks.first(self._read() if ranks.rank() == 0 else None) or {}
        self.written, self.written_at = len(margins), time.monotonic()

    def _read(self) -> dict[int, float]:
        try:
            stored = load_file(self.path)
            keys, margins = stored[f"{self.stamp}/keys"], stored[f"{self.stamp}/margins"]
            is_whole = np.array_equal(stored[f"{self.stamp}/checksum"], _checksum(keys, margins))
        except (OSError, SafetensorError, KeyError, TypeError):  # absent, damaged, or of another model
            return {}
        return dict(zip(keys.tolist(), margins.tolist(), strict=True)) if is_whole else {}

    def write(self, at_once: bool) -> None:
        is_due = at_once or time.monotonic() - self.written_at > WRITE_EVERY
        if ranks.rank() == 0 and is_due and len(self.margins) > self.written:
            arrays = {"keys": np.array(list(self.margins), np.int64), "margins": np.array(list(self.margins.values()))}
            arrays["checksum"] = _checksum(arrays["keys"], arrays["margins"])
            write_bytes(self.path, save({f"{self.stamp}/{name}": array for name, array in arrays.items()}))
            self.written, self.written_at = len(self.margins), time.monotonic()


def _checksum(*arrays: NDArray[Any]) -> NDArray[np.uint8]:
    content = b"".join(array.dtype.str.encode() + array.tobytes() for array in arrays)
    return np.frombuffer(xxh3_128(content).digest(), np.uint8)
