"""What all readers share: a record is a row as the user typed it, with its place."""

import bz2
import gzip
import io
import lzma
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from zerotune.errors import UserError

MAX_ROW_CHARACTERS = 10_000_000
MAX_NESTING = 64
BOM = "\ufeff"


class Place(NamedTuple):
    path: Path
    line: int
    unit: str = "line"

    def __str__(self) -> str:
        return f"{self.path}, {self.unit} {self.line}"


Record = tuple[Place, Any]


def too_long(place: Place) -> UserError:
    return UserError(f"{place}: the row is longer than the limit of {MAX_ROW_CHARACTERS:,} characters. Split it.")


def characters_in(value: Any) -> int:
    """About the length of a record as compact JSON."""
    if isinstance(value, str | bytes):
        return len(value)
    if isinstance(value, list) and value and isinstance(value[0], int):
        return 2 * len(value)
    if isinstance(value, dict | list | tuple):
        return 2 + sum(map(characters_in, value.values() if isinstance(value, dict) else value))
    return 1


@contextmanager
def located(place: Place) -> Iterator[None]:
    """For code that finds fault with a row and does not know where it is."""
    try:
        yield
    except UserError as error:
        raise UserError(f"{place}: {error}") from None


@contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, EOFError) as error:
        cause = getattr(error, "strerror", None) or error
        raise UserError(f"Cannot read {path}: {cause}. Check the path, and that the file is whole.") from None


def _open_zstd(path: Path) -> Any:
    import pyarrow  # type: ignore[import-untyped]

    return pyarrow.CompressedInputStream(path.open("rb"), "zstd")


UNPACKERS: dict[str, Callable[[Path], Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open, ".zst": _open_zstd}


@contextmanager
def open_text(path: Path, encoding: str, newline: str | None = None) -> Iterator[TextIO]:
    opener = UNPACKERS.get(path.suffix.lower(), lambda plain: plain.open("rb"))
    try:
        with reading(path), io.TextIOWrapper(opener(path), encoding, newline=newline) as file:
            yield file
    except UnicodeError as error:
        raise UserError(
            f"{path} is not {encoding} text{_near(error)}. Save it as UTF-8, "
            "or name the encoding of all files with --encoding, such as cp1252, gbk or utf-16."
        ) from None
    except (zlib.error, lzma.LZMAError):
        raise UserError(f"{path} is a damaged {path.suffix} file. Copy it again.") from None


def _near(error: UnicodeError) -> str:
    if not isinstance(error, UnicodeDecodeError):
        return ""
    return f" (at the bytes {error.object[max(0, error.start - 20) : error.end + 10]!r})"


def numbered_lines(file: TextIO, path: Path) -> Iterator[tuple[Place, str]]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_CHARACTERS + 1), ""), 1):
        place = Place(path, number)
        if len(line) > MAX_ROW_CHARACTERS:
            raise too_long(place)
        yield place, line.removeprefix(BOM) if number == 1 else line
