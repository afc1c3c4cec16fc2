"""A corpus of tar shards, and the metadata file that describes it."""

import collections
import glob
import itertools
import json
import re
from collections.abc import Iterator
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Any

import numpy as np

from zerotune import checksums
from zerotune.data.dataset import PromptDataset, Tally, has_prompt
from zerotune.data.encoders import MASKED_SPECIAL_TOKENS, Encoder
from zerotune.data.examples import Example
from zerotune.data.reading.records import open_text
from zerotune.data.storage.fingerprints import digest_of, tokenizer_fingerprint
from zerotune.data.storage.shards import SHARD_FORMAT, Shard, write_shard
from zerotune.errors import UserError

METADATA_FILE = "metadata.json"
RECORDED_OPTIONS = ("objective", "mode", "system_prompt", "max_src_len", "max_tgt_len", "is_skip")
NUMBER_RANGE = re.compile(r"(?:\{|_OP_)(\d{1,18})\.\.(\d{1,18})(?:\}|_CL_)")


@dataclass(frozen=True)
class Metadata:
    format: int
    name: str
    tar_files: list  # relative to the metadata file
    index_digests: list
    num_examples: int
    num_tokens: int
    rows: dict
    tokenizer_fingerprint: str | None
    template_fingerprint: str | None
    objective: str
    mode: str
    system_prompt: str | None
    max_src_len: int | None
    max_tgt_len: int | None
    is_skip: bool

    @classmethod
    def read(cls, path: Path) -> "Metadata":
        try:
            with open_text(path, "utf-8-sig") as file:
                values = json.load(file)
            if values["format"] > SHARD_FORMAT:
                raise UserError(f"{path} was written by a newer zerotune. Upgrade to read it.")
            has_seal = values["format"] != 1 or checksums.SEAL in values
            if has_seal and not checksums.unsealed(_without_file_list(values)):
                raise UserError(f"{path} has changed since zerotune shard wrote it. Copy or write the shards again.")
            if all(isinstance(values[member.name], member.type) for member in fields(cls)):  # type: ignore[arg-type]
                Tally(**values["rows"])
                return cls(**{member.name: values[member.name] for member in fields(cls)})
        except (ValueError, KeyError, TypeError, RecursionError):
            pass
        raise UserError(
            f"--metadata_file {path} is not the {METADATA_FILE} that zerotune shard writes, or is damaged. "
            "Name that file, or copy it again."
        )


def _without_file_list(values: dict[str, Any]) -> dict[str, Any]:
    """What the checksum covers. People may edit the list; each shard is known by its digest."""
    return {name: value for name, value in values.items() if name != "tar_files"}


def write_corpus(folder: Path, dataset: PromptDataset, encoder: Encoder, shard_size: int) -> Metadata:
    folder.mkdir(parents=True, exist_ok=True)
    starts = range(0, len(dataset), shard_size)
    names = [f"shard-{number}.tar" for number in range(len(starts))]
    for name, start in zip(names, starts, strict=True):
        write_shard(folder / name, dataset, range(len(dataset))[start : start + shard_size])
    metadata = Metadata(
        SHARD_FORMAT,
        dataset.name,
        names,
        [Shard.open(folder / name).digest for name in names],
        len(dataset),
        int(dataset.lengths.sum()),
        asdict(dataset.tally),
        *_fingerprints(encoder),
        **{name: getattr(encoder.options, name) for name in RECORDED_OPTIONS},
    )
    stored = asdict(metadata) | checksums.sealed(_without_file_list(asdict(metadata)))
    (folder / METADATA_FILE).write_text(json.dumps(stored, indent=2) + "\n")
    return metadata


class ShardedDataset(PromptDataset):
    """Reads examples where they lie in the tar files."""

    def __init__(self, path: Path, pattern: str | None, encoder: Encoder) -> None:
        metadata = Metadata.read(path)
        _check_rendering(path, metadata, encoder)
        files = _expand(pattern) if pattern else (path.parent / str(name) for name in metadata.tar_files)
        self.shards = _open_shards(files, metadata, path)
        self.shard_sizes = np.array([len(shard.facts) for shard in self.shards])
        self._starts = np.cumsum([0, *self.shard_sizes])
        self.facts = np.concatenate([shard.facts for shard in self.shards])
        # A shard does not know which pieces make one text.
        contents = np.concatenate([shard.places["crc32"] for shard in self.shards])
        self.row_keys = np.where(has_prompt(self.facts), self.facts["prompt_key"], contents)
        self.seen_ids = np.flatnonzero(np.bincount(np.concatenate([shard.seen_ids for shard in self.shards])))
        self.name, self.fingerprint = metadata.name, digest_of([shard.digest for shard in self.shards])
        title, count = f"{metadata.name} ({len(self.shards):,} shards)", len(self)
        is_whole = count == metadata.num_examples
        whole = replace(Tally(**metadata.rows), title=title)
        self.tally = whole if is_whole else Tally(title, rows=count, kept=count, examples=count)
        self._check_limits(path, encoder)

    def __getitem__(self, index: int) -> Example:
        index = range(len(self))[index]
        shard = int(np.searchsorted(self._starts, index, side="right")) - 1
        return self.shards[shard].example(index - int(self._starts[shard]))

    def _check_limits(self, path: Path, encoder: Encoder) -> None:
        longest = self.longest + MASKED_SPECIAL_TOKENS * (encoder.options.objective == "masked")
        if encoder.options.objective == "seq2seq":
            longest = max(self.facts["prompt"].max(), self.facts["labels"].max())
        if longest > encoder.max_len:
            raise UserError(
                f"{path} has rows of {longest} tokens, and --max_len is {encoder.max_len}. "
                "Raise it, or write the shards again with this limit."
            )
        if self.seen_ids[-1] >= (size := max(encoder.vocabulary.size, encoder.vocabulary.target_size)):
            raise UserError(
                f"{path} has the token id {self.seen_ids[-1]}, outside the model's vocabulary of {size}. "
                "Write the shards again for this model."
            )


def _fingerprints(encoder: Encoder) -> tuple[str | None, str | None]:
    tokenizer = encoder.template and encoder.template.tokenizer
    template: Any = tokenizer and encoder.options.mode == "chat" and tokenizer.chat_template
    return tokenizer_fingerprint(tokenizer), digest_of(template) if template else None


def _check_rendering(path: Path, metadata: Metadata, encoder: Encoder) -> None:
    (tokenizer, template), options = _fingerprints(encoder), encoder.options
    comparisons = {
        "tokenizer": (metadata.tokenizer_fingerprint, tokenizer),
        **{
            f"--{name} ({getattr(metadata, name)})": (getattr(metadata, name), getattr(options, name))
            for name in RECORDED_OPTIONS
            if getattr(options, name)
        },
        "chat template": (metadata.template_fingerprint, template),
    }
    for what, (written, wanted) in comparisons.items():
        if written != wanted:
            raise UserError(f"The shards of {path} were written with another {what}. Write them again for this run.")


def _open_shards(files: Iterator[Path], metadata: Metadata, path: Path) -> list[Shard]:
    shards, unread = [], collections.Counter(map(str, metadata.index_digests))
    for shard in map(Shard.open, files):
        if not unread[shard.digest]:
            raise UserError(
                f"{shard.path} is damaged, is named twice, or is not one of the shards of {path}. "
                "Check the list, or copy the shard again."
            )
        unread[shard.digest] -= 1
        shards.append(shard)
    if not shards:
        raise UserError(f"No shard is found for {path}. Check --tar_files, or the list in that file.")
    return shards


def _expand(pattern: str) -> Iterator[Path]:
    """One at a time, so that a huge range ends at its first missing file."""
    if found := NUMBER_RANGE.search(pattern):
        width = len(found[1]) if found[1].startswith("0") else 0
        numbers = range(int(found[1]), int(found[2]) + 1)
        names = (f"{pattern[: found.start()]}{number:0{width}}{pattern[found.end() :]}" for number in numbers)
        return itertools.chain.from_iterable(map(_expand, names))
    matches = glob.glob(pattern) or [pattern]  # noqa: PTH207 - Path.glob takes no absolute pattern.
    return map(Path, sorted(matches, key=lambda name: (len(name), name)))
