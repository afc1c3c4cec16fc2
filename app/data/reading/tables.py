"""CSV and TSV, whose cells stay text, and Parquet and Arrow, whose cells have types already."""

import csv
import itertools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TextIO

from zerotune.data.reading.records import MAX_ROW_CHARACTERS, Place, Record, numbered_lines, reading, too_long
from zerotune.errors import UserError

SEPARATORS = ",\t;|"
LINES_ABOVE_HEADER = 20
ROWS_AT_ONCE = 256

IsHeader = Callable[[list[str]], bool]


def delimited_records(file: TextIO, path: Path, usual_separator: str, is_header: IsHeader) -> Iterator[Record]:
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    lines = (line for _, line in numbered_lines(file, path))
    top = list(itertools.islice(lines, LINES_ABOVE_HEADER + 1))
    skipped, separator = _find_header(top, usual_separator, is_header)
    rows = csv.reader(itertools.chain(top[skipped:], lines), delimiter=separator, strict=True)
    header: list[str] = []
    place = Place(path, skipped + 1)
    try:
        for cells in rows:
            is_filled = any(map(str.strip, cells))
            if is_filled and not header:
                header = _checked_header(cells, place)
            elif is_filled and cells != header:  # Joined files repeat their header.
                yield place, _by_column(cells, header, place)
            place = Place(path, skipped + rows.line_num + 1)
    except csv.Error as error:
        if "field limit" in str(error):
            raise too_long(place) from None
        raise UserError(
            f"{place}: a quote is out of place ({error}). Put the whole cell in quotes, and double those inside it."
        ) from None


def _find_header(lines: list[str], usual_separator: str, is_header: IsHeader) -> tuple[int, str]:
    """The first line that names the columns of a known row shape, and the separator under which it does."""
    for (number, line), separator in itertools.product(enumerate(lines), usual_separator + SEPARATORS):
        if is_header(next(csv.reader([line], delimiter=separator), [])):
            return number, separator
    first = next(filter(str.strip, lines), "")
    return 0, max(usual_separator + SEPARATORS, key=first.count)  # Reading a row then says which columns are missing.


def _checked_header(names: list[str], place: Place) -> list[str]:
    seen = set()
    for name in filter(str.strip, names):
        if name in seen:
            raise UserError(f"{place}: two columns are called {name!r}. Rename one.")
        seen.add(name)
    return names


def _by_column(cells: list[str], header: list[str], place: Place) -> dict[str, str]:
    if any(map(str.strip, cells[len(header) :])):
        raise UserError(
            f"{place}: {len(cells)} cells, but the header names {len(header)} columns. "
            "Put a cell that holds the separator in quotes."
        )
    return {name: cell for name, cell in zip(header, cells, strict=False) if name.strip()}


def columnar_records(path: Path) -> Iterator[Record]:
    import pyarrow  # type: ignore[import-untyped]

    with reading(path), path.open("rb") as file:
        try:
            rows = (row for batch in _batches(file) for row in batch.to_pylist())
            for number, row in enumerate(rows, 1):
                place = Place(path, number, "row")
                if any(isinstance(cell, str | list) and len(cell) > MAX_ROW_CHARACTERS for cell in row.values()):
                    raise too_long(place)
                yield place, row
        except (pyarrow.ArrowException, UnicodeError) as error:
            raise UserError(f"{path} is not a whole Parquet or Arrow file ({error}). Copy it again.") from None


def _batches(file: Any) -> Iterator[Any]:
    from pyarrow import ipc, parquet

    magic = file.read(6)
    file.seek(0)
    if magic.startswith(b"PAR1"):
        batches = parquet.ParquetFile(file).iter_batches(ROWS_AT_ONCE, use_threads=False)
    elif magic == b"ARROW1":
        table = ipc.open_file(file)
        batches = map(table.get_batch, range(table.num_record_batches))
    else:
        batches = ipc.open_stream(file)
    for batch in batches:
        yield from (batch.slice(start, ROWS_AT_ONCE) for start in range(0, len(batch), ROWS_AT_ONCE))
