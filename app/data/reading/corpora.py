"""The sources that the options name, split by split."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from zerotune.config.data_options import DataOptions
from zerotune.data.reading.delimited import HeaderStrength
from zerotune.data.reading.files import file_records, format_of, parallel_records
from zerotune.data.reading.locations import files_at, name_of
from zerotune.data.reading.records import Record
from zerotune.errors import UserError


@dataclass(frozen=True)
class Corpus:
    name: str
    title: str  # What messages call it.
    paths: tuple[Path, ...]  # For parallel text, the source and the target.
    is_parallel: bool = False
    tag: str = ""
    is_cleaned: bool = False
    notes: tuple[str, ...] = ()  # on the files that are not read

    @classmethod
    def at(cls, location: str, split: str) -> "Corpus":
        files, notes = files_at(location, split)
        return cls(name_of(location), Path(location).name, tuple(files), notes=tuple(notes))

    @property
    def settings(self) -> list[object]:
        """What decides the records, beside the files' content."""
        return [self.tag, self.is_cleaned] if self.is_parallel else [format_of(path) for path in self.paths]

    def records(self, encoding: str, strength: HeaderStrength) -> Iterator[Record]:
        if self.is_parallel:
            yield from parallel_records(self.paths[0], self.paths[1], self.tag, encoding)
        else:
            for path in self.paths:
                yield from file_records(path, encoding, strength)


def training_corpora(options: DataOptions) -> list[Corpus]:
    parallel = _parallel(options, options.src_file_name, options.tgt_file_name, options.src_tags, "")
    cleaned = [replace(corpus, is_cleaned=options.clean) for corpus in parallel]
    return [Corpus.at(location, "train") for location in options.train_path] + cleaned


def evaluation_corpora(options: DataOptions) -> list[Corpus]:
    sources, targets = options.eval_src_file_name, options.eval_tgt_file_name
    tags = options.eval_src_tags or options.src_tags * (len(sources) if len(options.src_tags) == 1 else bool(sources))
    corpora = [Corpus.at(location, "eval") for location in options.eval_path]
    corpora += _parallel(options, sources, targets, tags, "eval_")
    if not options.eval_names:
        return corpora
    if len(options.eval_names) != len(corpora) or len(set(options.eval_names)) != len(corpora):
        raise UserError(
            f"--eval_names gives {len(options.eval_names)} names for {len(corpora)} evaluation sets. "
            "Give each set one name of its own."
        )
    return [replace(corpus, name=name) for corpus, name in zip(corpora, options.eval_names, strict=True)]


def final_test_corpora(options: DataOptions) -> list[Corpus]:
    return [Corpus.at(location, "test") for location in options.test_path]


def distinct_names(names: list[str]) -> list[str]:
    taken: list[str] = []
    for name in names:
        numbered = (f"{name}-{number}" for number in range(2, len(names) + 2))
        taken.append(next(free for free in numbered if free not in names + taken) if name in taken else name)
    return taken


def _parallel(
    options: DataOptions, sources: tuple[Path, ...], targets: tuple[Path, ...], tags: tuple[str, ...], prefix: str
) -> list[Corpus]:
    for name, given in (("tgt_file_name", targets), ("src_tags", tags or sources)):
        if len(given) != len(sources):
            raise UserError(
                f"--{prefix}src_file_name lists {len(sources)} files, and --{prefix}{name} has {len(given)} entries. "
                "Give one for each file."
            )
    if options.reverse_lang_direction:
        sources, targets = targets, sources
    return [
        Corpus(f"{source.name}-{target.name}", f"{source.name} to {target.name}", (source, target), True, tag)
        for source, target, tag in zip(sources, targets, tags or [""] * len(sources), strict=True)
    ]
