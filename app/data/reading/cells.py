"""Keys and values as a person reads them."""

import json
import math
from typing import Any

from zerotune.errors import UserError


def normal(key: str) -> str:
    return key.strip().strip("\"'").lower()


def by_normal_key(record: dict[str, Any]) -> dict[str, Any]:
    cells = {normal(key): value for key, value in record.items()}
    if len(cells) < len(record):
        raise UserError(f"two of the keys {', '.join(record)} differ only in case or spaces. Keep one.")
    return cells


def is_empty(value: Any) -> bool:
    return value is None or value in ("", [])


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
