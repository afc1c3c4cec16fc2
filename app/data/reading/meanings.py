"""A record's cells by their meaning, under the options that name, build and ignore columns."""

import difflib
import functools
from collections.abc import Iterable
from typing import Any

from zerotune.config.data_options import DataOptions
from zerotune.data.reading.cells import by_normal_key, is_empty, normal, or_ignore
from zerotune.data.reading.columns import COLUMNS, MESSAGE_KEYS, OF_ANSWERS
from zerotune.data.reading.formats import Format
from zerotune.errors import UserError, suggestion

# Once the user has said where a part is, the columns with these meanings are no longer looked at.
OTHER_SHAPES = {"text", "segments", "token ids", "tree"}
SETTLED_BY_KEY = {
    "prompt": OTHER_SHAPES | {"prompt", "conversation"},
    "answer": OTHER_SHAPES | {"answer", "summary", "critique", "steps", "token labels", "chosen", "rejected"},
    "text": set(COLUMNS.values()),
}
ALSO_SETTLED_BY_FORMAT = {"prompt": {"input", "context", "choices", "choice columns"}, "answer": {"reasoning"}}
# A slip in the name of a required column is found anyway.
OPTIONAL_COLUMNS = ("input", "system", "history", "tools", "labels", "attention_mask")
# Datasets keep these in two forms side by side, which need not look alike.
KEPT_TWICE = {"conversation", "chosen", "rejected"}


class Cells:
    """One record's. `untaken` are the meanings of the filled columns that have not been used yet."""

    def __init__(self, values: dict[str, Any], keys: dict[str, list[str]], unused: set[str]) -> None:
        self.values, self.keys, self.unused = values, keys, unused
        self._filled = {
            meaning: filled
            for meaning in keys
            if (filled := [key for key in keys[meaning] if not is_empty(values[key])])
        }
        self.untaken = set(self._filled)

    def filled(self, meaning: str) -> list[str]:
        return self._filled.get(meaning, [])

    def take_all(self, meaning: str) -> list[tuple[str, Any]]:
        self.untaken.discard(meaning)
        return [(key, self.values[key]) for key in self.filled(meaning)]

    def take(self, meaning: str) -> tuple[str, Any]:
        """The key and value of the column that is filled, or else of the first that is not null."""
        if meaning not in self._filled:
            typed = [key for key in self.keys.get(meaning, ()) if self.values[key] is not None]
            return (typed[0], self.values[typed[0]]) if typed else (meaning, None)
        (key, value), *others = self.take_all(meaning)
        for other, other_value in others:
            if other_value != value and meaning not in KEPT_TWICE:
                remedy = "Name the one to learn with --answer_key" if meaning == "answer" else "Keep one"
                raise UserError(f"{key!r} and {other!r} mean the same, and differ. {remedy}, {or_ignore(other)}")
            self.unused.add(other)
        return key, value


class Meanings:
    def __init__(self, options: DataOptions, needs_answers: bool) -> None:
        self.ignored = set(map(normal, options.ignore_columns))
        self.unused: set[str] = set()
        keys = {"prompt": options.prompt_key, "answer": options.answer_key, "text": options.text_key}
        formats = {"prompt": options.prompt_format, "answer": options.answer_format}
        self.keys = {meaning: normal(key) for meaning, key in keys.items() if key}
        self.formats = {meaning: Format(f"--{meaning}_format", text) for meaning, text in formats.items() if text}
        self.named = {*self.keys.values(), *(name for found in self.formats.values() for name in found.columns)}
        settled = set[str]()
        if not needs_answers:
            settled |= OF_ANSWERS
            self.ignored |= {key for key, meaning in MESSAGE_KEYS.items() if meaning in OF_ANSWERS}
        for meaning in (*self.keys, *self.formats):
            settled |= SETTLED_BY_KEY[meaning]
        for meaning in self.formats:
            settled |= ALSO_SETTLED_BY_FORMAT[meaning]
        self.table = {
            name: meaning
            for name, meaning in COLUMNS.items()
            if meaning not in settled and name not in self.named | self.ignored
        }
        self._checked_keys = functools.lru_cache(self._check)  # Most rows of a file have the same columns.

    def keys_by_meaning(self, names: tuple[str, ...]) -> dict[str, list[str]]:
        """`names` are in their normal form. A format's text goes by its flag."""
        keys = {meaning: [key] for meaning, key in self.keys.items() if key in names}
        keys |= {meaning: [f"--{meaning}_format"] for meaning in self.formats if self.named <= set(names)}
        for name in filter(set(names).__contains__, self.table):
            keys.setdefault(self.table[name], []).append(name)
        return keys

    def cells(self, record: dict[str, Any]) -> Cells | None:
        """None for a record with nothing in it."""
        values = by_normal_key(record)
        if all(map(is_empty, values.values())):
            return None
        if isinstance(values.get("input"), dict) and "messages" in values["input"] and "input" in self.table:
            values = by_normal_key(values.pop("input")) | values  # OpenAI's preference rows
        keys = self._checked_keys(tuple(values))
        for meaning, found in self.formats.items():
            # An answer with a part missing is no answer.
            is_lacking = meaning == "answer" and any(values[name] is None for name in found.columns)
            values[f"--{meaning}_format"] = None if is_lacking else found.filled(values)
        return Cells(values, keys, self.unused)

    def _check(self, names: tuple[str, ...]) -> dict[str, list[str]]:
        for key in sorted(self.named - set(names)):
            raise UserError(f"there is no column {key!r}, only {listed(names)}.{suggestion(key, names)}")
        for name in set(names) - self.table.keys() - self.named:
            self.unused.add(name)
            missing = [known for known in OPTIONAL_COLUMNS if known not in names and known[0] == name[:1]]
            is_known = name in COLUMNS or name in self.ignored
            if not is_known and (meant := difflib.get_close_matches(name, missing, n=1, cutoff=0.8)):
                raise UserError(f"unknown column {name!r}. Did you mean {meant[0]!r}? Rename it, {or_ignore(name)}")
        return self.keys_by_meaning(names)


def listed(names: Iterable[str]) -> str:
    return ", ".join(name[:40] for name in list(names)[:12])
