"""Files to records, by the format that a file's name gives."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from zerotune.data.reading.columnar import columnar_records
from zerotune.data.reading.delimited import HeaderStrength, delimited_records, header_separator
from zerotune.data.reading.json_text import json_records
from zerotune.data.reading.records import UNPACKERS, Place, Record, numbered_lines, open_text
from zerotune.errors import UserError

TEXT_FORMATS = {".json": "json", ".jsonl": "json", ".ndjson": "json", ".csv": "csv", ".tsv": "tsv", ".txt": "text"}
FORMATS = (
    TEXT_FORMATS
    | {ending + packed: name for ending, name in TEXT_FORMATS.items() for packed in UNPACKERS}
    | dict.fromkeys((".parquet", ".arrow", ".feather"), "columnar")
)


class Pair(NamedTuple):
    """The record of parallel text."""

    source: str
    target: str
    tag: str


def ending(path: Path) -> str | None:
    return next((known for known in FORMATS if path.name.lower().endswith(known)), None)


def format_of(path: Path) -> str:
    if known := ending(path):
        return FORMATS[known]
    raise UserError(
        f"The name of {path} does not tell its format. End it in {', '.join(TEXT_FORMATS)} (each also with "
        f"{', '.join(UNPACKERS)}), .parquet or .arrow. Save a workbook as CSV. "
        "Parallel text goes in --src_file_name and --tgt_file_name."
    )


def file_records(path: Path, encoding: str, strength: HeaderStrength) -> Iterator[Record]:
    kind = format_of(path)
    if kind == "columnar":
        yield from columnar_records(path)
        return
    separator = {"csv": ",", "tsv": "\t"}.get(kind)
    if kind == "text":  # Spreadsheets save tables as .txt too.
        with open_text(path, encoding) as file:
            first = next((line for _, line in numbered_lines(file, path) if line.strip()), "")
        separator = header_separator(first, strength)
    with open_text(path, encoding) as file:
        if kind == "json":
            yield from json_records(file, path)
        elif separator:
            yield from delimited_records(file, path, separator, strength)
        else:
            yield from (
                (place, {"text": line.rstrip("\n")}) for place, line in numbered_lines(file, path) if line.strip()
            )


def parallel_records(source: Path, target: Path, tag: str, encoding: str) -> Iterator[Record]:
    sources, targets = (sum(1 for _ in _aligned_lines(path, encoding)) for path in (source, target))
    if sources != targets:
        raise UserError(
            f"{source} has {sources} lines and {target} has {targets}. Parallel text needs the same number in both."
        )
    for (place, left), (_, right) in zip(*(_aligned_lines(path, encoding) for path in (source, target)), strict=True):
        yield place, Pair(left, right, tag)


def _aligned_lines(path: Path, encoding: str) -> Iterator[tuple[Place, str]]:
    with open_text(path, encoding, newline="\n") as file:  # Any other break inside a line would shift all that follow.
        for place, line in numbered_lines(file, path):
            yield place, line.removesuffix("\n").removesuffix("\r")
