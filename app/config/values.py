"""Option values: checked against their declarations, layered by source, and built into sections."""

import math
import operator
import types
import typing
from collections.abc import Iterable, Sequence
from dataclasses import Field, dataclass, fields, is_dataclass
from pathlib import Path
from typing import Any, Literal, TypeVar

from zerotune.config.declaration import Duration
from zerotune.config.durations import seconds_in
from zerotune.config.options import ALTERNATIVES
from zerotune.errors import UserError, suggestion

T = TypeVar("T")
Values = dict[str, Any]

BOOLEANS = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}
LIMITS = {"at_least": operator.ge, "above": operator.gt, "at_most": operator.le, "below": operator.lt}


@dataclass(frozen=True)
class Option:
    declaration: Field[Any]
    kind: Any
    is_list: bool

    @classmethod
    def of(cls, declaration: Field[Any]) -> "Option":
        kind: Any = declaration.type
        is_list = typing.get_origin(kind) is tuple
        if is_list or typing.get_origin(kind) in (types.UnionType, typing.Union):
            kind = typing.get_args(kind)[0]
        return cls(declaration, kind, is_list)

    @property
    def takes_several(self) -> bool:
        return self.is_list or "commas" in self.declaration.metadata

    @property
    def choices(self) -> tuple[str, ...]:
        return typing.get_args(self.kind) if typing.get_origin(self.kind) is Literal else ()

    def read(self, words: Sequence[str], place: str) -> Any:
        """The value of what the user typed at `place`."""
        if len(words) != 1 and not self.takes_several:
            raise UserError(f"{place} takes one value, not a list.")
        if self.is_list and "commas" in self.declaration.metadata:
            words = comma_list(",".join(words))
        try:
            values = tuple(self._read_word(word) for word in words)
        except ValueError as expectation:
            raise UserError(f"{place} {expectation}") from None
        if self.is_list:
            return values
        return ",".join(values) if self.takes_several else values[0]

    def _read_word(self, word: str) -> Any:
        if self.kind is str:
            return word
        if self.kind is Path:
            if not word:
                raise ValueError("is empty. Give a path.")
            return Path(word).expanduser().resolve()
        if self.kind is Duration:
            if not (seconds := seconds_in(word)):
                raise ValueError(f"must be a length of time such as 600, 90m, 4h or 12:00:00, not {word!r}.")
            return seconds
        if self.kind in (int, float):
            return self._read_number(word)
        known = BOOLEANS if self.kind is bool else {choice: choice for choice in self.choices}
        if word.strip().lower() not in known:
            expected = "true or false" if self.kind is bool else "one of " + ", ".join(known)
            raise ValueError(f"must be {expected}, not {word!r}.{suggestion(word, known)}")
        return known[word.strip().lower()]

    def _read_number(self, word: str) -> float:
        try:
            number = int(word) if word.isdecimal() else float(word)
        except ValueError:
            number = math.nan
        if not math.isfinite(number) or self.kind(number) != number:
            raise ValueError(f"must be a {'whole ' if self.kind is int else ''}number, not {word!r}.")
        limits = {name: limit for name, limit in self.declaration.metadata.items() if name in LIMITS}
        if not all(LIMITS[name](number, limit) for name, limit in limits.items()):
            expected = " and ".join(f"{name.replace('_', ' ')} {limit}" for name, limit in limits.items())
            raise ValueError(f"must be {expected}, not {word}.")
        return self.kind(number)


def sections_of(*holders: type) -> list[Any]:
    """The option sections in `holders`, each of which is a section or a dataclass of sections."""
    found = []
    for holder in holders:
        found += [member.type for member in fields(holder) if is_dataclass(member.type)] or [holder]
    return found


def options_of(*holders: type) -> dict[str, Option]:
    return {member.name: Option.of(member) for section in sections_of(*holders) for member in fields(section)}


def layer(lower: Values, upper: Values) -> Values:
    """`upper` on top of `lower`."""
    silenced: set[str] = set()
    for ways in ALTERNATIVES:
        if any(way & upper.keys() for way in ways):
            silenced.update(*(way for way in ways if not way & upper.keys()))
    return {name: value for name, value in lower.items() if name not in silenced} | upper


def build(holder: type[T], values: Values) -> T:
    arguments = {}
    for member in fields(holder):  # type: ignore[arg-type]
        if isinstance(member.type, type) and is_dataclass(member.type):
            arguments[member.name] = build(member.type, values)
        elif member.metadata.get("required") and not values.get(member.name):
            raise UserError(f"--{member.name} is required. {member.metadata['help']}")
        elif member.name in values:
            arguments[member.name] = values[member.name]
    return holder(**arguments)


def flatten(holder: Any) -> Values:
    """The options in `holder` by name, as plain YAML or JSON values."""
    values: Values = {}
    for member in fields(holder):
        value = getattr(holder, member.name)
        values |= flatten(value) if is_dataclass(value) else {member.name: _plain(value)}
    return values


def _plain(value: Any) -> Any:
    if isinstance(value, tuple):
        return [_plain(item) for item in value]
    return str(value) if isinstance(value, Path) else value


def comma_list(text: str | None) -> list[str]:
    parts: Iterable[str] = (part.strip() for part in (text or "").split(","))
    return [part for part in parts if part]
