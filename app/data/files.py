"""Files to records: each one a dict as the user typed it, with its place."""

import itertools
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from zerotune.errors import UserError

BETWEEN_RECORDS = re.compile(r"[\s\ufeff]*,?\s*")


class Place(NamedTuple):
    path: Path
    line: int

    def __str__(self) -> str:
        return f"{self.path}, line {self.line}"


Record = tuple[Place, Any]

# A fraction stays the text it was typed as: 1.50 is not 1.5.
DECODER = json.JSONDecoder(parse_float=str, parse_constant=lambda name: None, strict=False)


def read_records(path: Path, encoding: str) -> Iterator[Record]:
    try:
        with path.open(encoding=encoding) as file:
            lines = ((number, line.lstrip("\ufeff")) for number, line in enumerate(file, 1))
            filled = ((number, line) for number, line in lines if line.strip())
            number, first = next(filled, (0, ""))
            if first.lstrip().startswith("{") and first.rstrip().endswith("}"):
                for start, line in itertools.chain([(number, first)], filled):
                    yield from _records_in(line.rstrip(), Place(path, start))
            else:
                yield from _records_in(first + file.read(), Place(path, number))
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    except UnicodeError:
        raise UserError(
            f"{path} is not {encoding} text. Name its encoding with --encoding, or save it as UTF-8."
        ) from None
    except LookupError:
        raise UserError(f"--encoding {encoding} is not an encoding that Python knows.") from None


def _records_in(text: str, start: Place) -> Iterator[Record]:
    """The objects in `text`, which follow each other or stand in one array."""
    text = text.strip()
    is_array = text.startswith("[")
    at, line, counted = int(is_array), start.line, 0
    while True:
        at = BETWEEN_RECORDS.match(text, at).end()  # type: ignore[union-attr]
        line, counted = line + text.count("\n", counted, at), at
        if text[at : at + 2] == ("]" if is_array else ""):
            return
        try:
            record, at = DECODER.raw_decode(text, at)
        except json.JSONDecodeError as error:
            cause = "the text ends too early" if error.pos >= len(text) else f"{error.msg} at column {error.colno}"
            place = Place(start.path, start.line + error.lineno - 1)
            raise UserError(f"{place}: not valid JSON ({cause}). Mend or remove it.") from None
        except (RecursionError, ValueError):
            raise UserError(f"{Place(start.path, line)}: too deeply nested, or a huge number. Remove it.") from None
        yield Place(start.path, line), record
