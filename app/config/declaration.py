"""How an option is declared."""

from dataclasses import field
from typing import Any, NewType

Duration = NewType("Duration", float)  # seconds


def option(default: Any, help: str, **rules: Any) -> Any:
    """Rules are `required`, `commas` (a comma list) and the limits `at_least`, `above`, `at_most`, `below`."""
    return field(default=default, metadata={"help": help, **rules})
