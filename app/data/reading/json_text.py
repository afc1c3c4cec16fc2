"""JSON and JSON Lines, a row at a time, so that memory does not grow with the file."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from zerotune.data.reading.records import MAX_NESTING, MAX_ROW_CHARACTERS, Place, Record, too_long
from zerotune.errors import UserError

BETWEEN_ROWS = re.compile(r"[\s\ufeff,]*")
# A list that opens so is one conversation, not a list of rows.
MESSAGE_LIST = re.compile(r'\[\s{0,40}\{\s{0,40}"(role|from)": ?"(system|user|human)"')
PEEK = 128  # characters, enough for that
READ_AHEAD = 1 << 20


class TypedNumber(str):
    """A fraction as the text it was typed as: the answer 1.50 is not 1.5."""


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members = dict(pairs)
    if len(members) < len(pairs):
        keys = sorted(key for key, _ in pairs)
        repeated = next(key for key, following in zip(keys, keys[1:], strict=False) if key == following)
        raise UserError(f"the key {repeated!r} occurs twice. Keep one.")
    return members


DECODER = json.JSONDecoder(
    parse_float=TypedNumber, parse_constant=lambda name: None, strict=False, object_pairs_hook=_without_repeats
)


def decode(text: str, start: int = 0) -> tuple[Any, int]:
    """The value at `start`, and where it ends."""
    try:
        value, end = DECODER.raw_decode(text, start)
        if text.count("[", start, end) + text.count("{", start, end) <= MAX_NESTING or _is_shallow(value):
            return value, end
    except RecursionError:
        pass
    except json.JSONDecodeError:
        raise
    except ValueError:
        raise UserError("a number has thousands of digits. Put it in quotes.") from None
    raise UserError(f"the row is nested deeper than the limit of {MAX_NESTING} levels. Flatten it.")


def _is_shallow(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_NESTING):
        members = (outer.values() if isinstance(outer, dict) else outer for outer in level)
        level = [inner for group in members for inner in group if isinstance(inner, dict | list)]
    return not level


def structure(value: Any, key: str) -> Any:
    """A list or an object, which tables and some JSON files hold as JSON text."""
    if not isinstance(value, str):
        return value
    if not (text := value.strip()):
        return None
    try:
        found, end = decode(text)
        if end == len(text):
            return found
    except json.JSONDecodeError:
        pass
    raise UserError(f"{key!r} must be a list or an object, or JSON text of one, not {text[:40]!r}. Mend it.")


def with_numbers(value: Any) -> Any:
    """`value` for a template that writes it as JSON again."""
    if isinstance(value, dict):
        return {key: with_numbers(member) for key, member in value.items()}
    if isinstance(value, list):
        return [with_numbers(member) for member in value]
    if isinstance(value, TypedNumber):
        return float(value)
    return value if value is None or isinstance(value, int | float) else str(value)


def as_json(value: Any, indent: int | None = None) -> str:
    return json.dumps(value, ensure_ascii=False, indent=indent)


def as_typed(value: Any) -> str:
    """`value` as JSON again, with its numbers as they were typed."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{as_typed(str(key))}: {as_typed(member)}" for key, member in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(as_typed, value)) + "]"
    return str(value) if isinstance(value, TypedNumber) else json.dumps(value, ensure_ascii=False, default=str)


def json_records(file: TextIO, path: Path) -> Iterator[Record]:
    """The rows follow each other, or stand in arrays."""
    text, at, line, in_array, has_more = "", 0, 1, False, True
    while True:
        start = BETWEEN_ROWS.match(text, at).end()  # type: ignore[union-attr]
        line, at = line + text.count("\n", at, start), start
        place = Place(path, line)
        if has_more and len(text) - at < PEEK:
            more = file.read(READ_AHEAD)
            text, at, has_more = text[at:] + more, 0, bool(more)
            continue
        is_conversation = text.startswith("[", at) and MESSAGE_LIST.match(text, at)
        if text.startswith("]" if in_array else "[", at) and not is_conversation:
            in_array, at = not in_array, at + 1
            continue
        try:
            record, end = decode(text, at)
        except UserError as error:
            raise UserError(f"{place}: {error}") from None
        except json.JSONDecodeError as error:
            if has_more and len(text) - at <= MAX_ROW_CHARACTERS:  # The row may go on in what is not read yet.
                more = file.read(max(READ_AHEAD, len(text) - at))
                text, at, has_more = text[at:] + more, 0, bool(more)
                continue
            if at == len(text) and not in_array:
                return
            is_unfinished = error.msg.startswith("Unterminated") or error.pos - at > MAX_ROW_CHARACTERS - 16
            raise too_long(place) if has_more and is_unfinished else _not_json(place, error, at) from None
        if end - at > MAX_ROW_CHARACTERS:
            raise too_long(place)
        yield place, {"messages": record} if is_conversation else record
        line, at = line + text.count("\n", at, end), end


def _not_json(place: Place, error: json.JSONDecodeError, start: int) -> UserError:
    if error.pos >= len(error.doc.rstrip()):
        return UserError(f"{place}: not valid JSON, since the file ends too early. Mend or remove the row.")
    line = place.line + error.doc.count("\n", start, error.pos)
    found = error.doc[error.pos : error.pos + 30].partition("\n")[0]
    return UserError(
        f"{place}: the row that starts here is not valid JSON ({error.msg.removesuffix(' at')} at {found!r}"
        f"{f' in line {line}' * (line > place.line)}). Mend or remove it."
    )
