"""CSV and TSV, whose cells stay text."""

import csv
import itertools
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TextIO

from zerotune.data.reading.records import MAX_ROW_CHARACTERS, Place, Record, numbered_lines, too_long
from zerotune.errors import UserError

SEPARATORS = ",\t;|"
LINES_ABOVE_HEADER = 20
MOST_TOP_CHARACTERS = 1 << 20
LONGEST_HEADER = 100_000
QUOTED = re.compile(r'"[^"]*(?:"|$)')

# How many of these names are known columns; 0 unless they make a row shape.
HeaderStrength = Callable[[list[str]], int]


def delimited_records(file: TextIO, path: Path, usual_separator: str, strength: HeaderStrength) -> Iterator[Record]:
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    lines = (line for _, line in numbered_lines(file, path))
    top = _top(lines)
    skipped, separator = _find_header(top, usual_separator, strength)
    # If a space follows every separator, in the header too, then it is not part of the values.
    sample = QUOTED.sub("_", "".join(top[skipped:]))
    is_spaced = 0 < sample.count(separator) == sample.count(f"{separator} ") and separator in top[skipped]
    place = Place(path, skipped + 1)
    row_lines: list[str] = []

    def watched_lines() -> Iterator[str]:
        size = 0
        for line in itertools.chain(top[skipped:], lines):
            size = size + len(line) if row_lines else len(line)
            if size > MAX_ROW_CHARACTERS:
                raise too_long(place)
            row_lines.append(line)
            yield line

    rows = csv.reader(watched_lines(), delimiter=separator, strict=True, skipinitialspace=is_spaced)
    header: list[str] = []
    try:
        for cells in rows:
            is_filled = any(map(str.strip, cells))
            if is_filled and not header:
                header = _checked_header(cells, place)
            elif len(row_lines) > 1 and _are_rows(row_lines, separator, len(header)):
                raise UserError(
                    f"{place}: a quote opens a cell that runs over {len(row_lines)} lines, each of which looks like a "
                    "row. If they are rows, put that cell in quotes and double the one inside it. "
                    "If they are one cell, save the file as JSON Lines."
                )
            elif is_filled and cells != header:  # Joined files repeat their header.
                yield place, _by_column(cells, header, place)
            place = Place(path, skipped + rows.line_num + 1)
            row_lines.clear()
    except csv.Error as error:
        raise UserError(
            f"{place}: a quote is out of place ({error}). Put the whole cell in quotes, and double those inside it."
        ) from None


def header_separator(line: str, strength: HeaderStrength) -> str | None:
    """For a file whose name does not say that it is a table. A sentence may well hold one known word."""
    for separator in SEPARATORS:
        names = _cells(line, separator)
        is_tabbed = separator == "\t" and len(names) > 1 and all(name.strip().isidentifier() for name in names)
        if strength(names) >= (1 if is_tabbed else 2):
            return separator
    return None


def _top(lines: Iterator[str]) -> list[str]:
    top: list[str] = []
    for line in lines:
        top.append(line)
        if len(top) > LINES_ABOVE_HEADER or sum(map(len, top)) > MOST_TOP_CHARACTERS:
            break
    return top


def _cells(line: str, separator: str) -> list[str]:
    return next(csv.reader([line[:LONGEST_HEADER]], delimiter=separator), [])


def _find_header(lines: list[str], usual_separator: str, strength: HeaderStrength) -> tuple[int, str]:
    """The first line that names the columns of a known row shape, and the separator under which it does."""
    for (number, line), separator in itertools.product(enumerate(lines), usual_separator + SEPARATORS):
        known = strength(cells := _cells(line, separator))
        above = _cells(lines[number - 1], separator) if number else []
        # A title is narrower than its table. Under a line as wide, one known word is just a value.
        is_in_table = 1 < len(cells) == len(above) and sum(bool(cell.strip()) for cell in above) > 1
        if known > 1 or (known and not is_in_table):
            return number, separator
    first = next(filter(str.strip, lines), "")
    return 0, max(usual_separator + SEPARATORS, key=first.count)  # Reading a row then says which columns are missing.


def _are_rows(lines: list[str], separator: str, width: int) -> bool:
    """Whether a stray quote has joined these lines. Prose has commas too, but with a space after them."""
    if width < 2 or not all(line.count(separator) == width - 1 and line.partition(separator)[0] for line in lines):
        return False
    if lines[0].count('"') > 1:  # Whoever wrote this knows how to quote.
        return False
    return separator == "\t" or (len(lines) > 2 and not any(f"{separator} " in line for line in lines))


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
