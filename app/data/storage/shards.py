"""Tar shards in the WebDataset convention: a JSON member per example, after an index that readers of it skip."""

import hashlib
import io
import json
import tarfile
import zlib
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from zerotune.data.dataset import FACTS, PromptDataset
from zerotune.data.examples import Example, Sequence
from zerotune.data.reading.records import reading
from zerotune.errors import UserError

SHARD_FORMAT = 2
INDEX_MEMBERS = ("__index__/facts.bin", "__index__/places.bin", "__index__/seen_ids.bin")
# Where an example's JSON lies, counted from the end of the index.
PLACES = np.dtype([("offset", "<i8"), ("size", "<u4"), ("crc32", "<u4")])


class Shard(NamedTuple):
    path: Path
    facts: NDArray[Any]
    places: NDArray[Any]
    seen_ids: NDArray[Any]
    index_end: int
    digest: str  # of the index, which holds a checksum of every example

    @classmethod
    def open(cls, path: Path) -> "Shard":
        damaged = UserError(f"{path} is not a whole shard from zerotune shard. Copy or write it again.")
        parts = []
        try:
            with reading(path), tarfile.open(path, "r:") as tar:
                for name in INDEX_MEMBERS:
                    member = tar.next()
                    if not (member and member.name == name and member.isfile() and (file := tar.extractfile(member))):
                        raise damaged
                    parts.append(file.read())
                    index_end = member.offset_data + _padded(member.size)
            facts, places, seen_ids = map(np.frombuffer, parts, (FACTS, PLACES, np.dtype("<i8")))
        except (tarfile.TarError, ValueError):
            raise damaged from None
        if not len(places) or path.stat().st_size < index_end + int(places[-1]["offset"]) + int(places[-1]["size"]):
            raise damaged
        return cls(path, facts, places, seen_ids, index_end, hashlib.sha256(b"".join(parts)).hexdigest())

    def example(self, index: int) -> Example:
        offset, size, checksum = self.places[index].tolist()
        with reading(self.path), self.path.open("rb", buffering=0) as file:
            file.seek(self.index_end + offset)
            content = file.read(size)
        if zlib.crc32(content) != checksum:
            raise UserError(f"{self.path}: example {index + 1} is damaged. Copy or write the shard again.")
        return [
            Sequence(*(np.array(part[name], np.int32) for name in Sequence._fields)) for part in json.loads(content)
        ]


def write_shard(path: Path, dataset: PromptDataset, indices: range) -> None:
    contents, seen = [], set[int]()
    for index in indices:
        parts = [{name: ids.tolist() for name, ids in sequence._asdict().items()} for sequence in dataset[index]]
        seen.update(*(part["input_ids"] for part in parts))
        contents.append(json.dumps(parts, separators=(",", ":")).encode())
    places, offset = np.empty(len(contents), PLACES), 0
    for number, content in enumerate(contents):
        places[number] = (offset + tarfile.BLOCKSIZE, len(content), zlib.crc32(content))
        offset += tarfile.BLOCKSIZE + _padded(len(content))
    index_parts = (dataset.facts[indices.start : indices.stop], places, np.array(sorted(seen), "<i8"))
    names = [*INDEX_MEMBERS, *(f"{index:012}.json" for index in indices)]
    with tarfile.open(path, "x", format=tarfile.USTAR_FORMAT) as tar:  # Its headers are always one block.
        for name, content in zip(names, [*(part.tobytes() for part in index_parts), *contents], strict=True):
            member = tarfile.TarInfo(name)
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content))


def _padded(size: int) -> int:
    return -(-size // tarfile.BLOCKSIZE) * tarfile.BLOCKSIZE
