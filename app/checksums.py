"""Checks stored files by their content, with XXH3: it guards against accidents, and is faster than any disk."""

import hashlib
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from xxhash import xxh3_128

SEAL = "checksum"


def of_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxh3_128).hexdigest()


def of_files(folder: Path, paths: Iterable[Path]) -> dict[str, str]:
    return {path.relative_to(folder).as_posix(): of_file(path) for path in paths}


def of_json(content: dict[str, Any]) -> str:
    """Whatever its layout and the order of its keys."""
    return xxh3_128(json.dumps(content, sort_keys=True).encode()).hexdigest()


def sealed(content: dict[str, Any]) -> dict[str, Any]:
    return content | {SEAL: of_json(content)}


def unsealed(stored: dict[str, Any]) -> dict[str, Any]:
    """What was sealed, or nothing if it has changed since."""
    content = {key: value for key, value in stored.items() if key != SEAL}
    return content if stored.get(SEAL) == of_json(content) else {}
