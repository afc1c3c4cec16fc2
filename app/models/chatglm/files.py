"""Optional files of a checkpoint, in a folder or on the hub."""

import json
from pathlib import Path
from typing import Any

from transformers.utils import cached_file

from zerotune.errors import UserError


def read_file(source: str | Path, name: str) -> bytes | None:
    """A file's content, or None if the checkpoint has no such file."""
    if not source or Path(source).is_file():
        return None
    # Offline, a file that is absent from the hub cannot be told from one that was never downloaded.
    path = cached_file(
        str(source), name, _raise_exceptions_for_missing_entries=False, _raise_exceptions_for_connection_errors=False
    )
    return Path(path).read_bytes() if path else None


def read_json(source: str | Path, name: str) -> dict[str, Any]:
    """A JSON file's settings; none if the checkpoint has no such file."""
    try:
        return json.loads(read_file(source, name) or b"{}")
    except ValueError as error:
        raise UserError(f"{source}: {name} is not valid JSON ({error}). Download it again.") from error
