"""Keys and values as a person reads them."""

import functools
import json
import math
from typing import Any

from zerotune.errors import UserError

FLAGS = dict.fromkeys(("true", "1", "1.0", "yes", "on", "good"), True)
FLAGS |= dict.fromkeys(("false", "0", "0.0", "no", "off", "bad"), False)


@functools.lru_cache(1024)
def normal(key: str) -> str:
    return key.strip().strip("\"'").lower()


def by_normal_key(record: dict[str, Any]) -> dict[str, Any]:
    cells = {normal(key): value for key, value in record.items()}
    if len(cells) < len(record):
        raise UserError(f"two of the keys {', '.join(record)} differ only in case or spaces. Keep one.")
    return cells


def is_empty(value: Any) -> bool:
    return value is None or value in ("", [], {}) or (isinstance(value, float) and math.isnan(value))


def or_ignore(key: str) -> str:
    """The end of a message that refuses a column."""
    return f"or leave it out with --ignore_columns {key}."


def text_of(value: Any, key: str) -> str | None:
    if isinstance(value, str):
        try:
            value.encode()
        except UnicodeEncodeError as error:
            half = value[error.start]
            raise UserError(f"{key!r} holds half of a character ({half!a}). Mend or remove it.") from None
        return str(value)
    if isinstance(value, list | dict | bytes):
        raise UserError(f"{key!r} holds a list, an object or bytes. Write it as text.")
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return None
    return json.dumps(value) if isinstance(value, bool) else str(value)


def lines_of(value: Any, key: str) -> str | None:
    """Like `text_of`, but a list of texts is joined."""
    if isinstance(value, list):
        return "\n".join(text_of(entry, key) or "" for entry in value)
    return text_of(value, key)


def flag_of(value: Any) -> bool | None:
    """None for a value that is neither a yes nor a no."""
    return FLAGS.get(str(value).strip().lower()) if isinstance(value, str | int | float) else None
