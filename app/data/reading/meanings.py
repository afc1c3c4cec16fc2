"""A record's cells by their meaning, under the options that name, build and ignore columns."""

import difflib
from typing import Any

from zerotune.config.data_options import DataOptions
from zerotune.data.reading.cells import by_normal_key, is_empty, normal, or_ignore
from zerotune.data.reading.columns import COLUMNS, MISFIT, OF_ANSWERS, REFUSALS
from zerotune.data.reading.formats import Format
from zerotune.errors import UserError, suggestion

# Once the user has said where a part is, the columns with these meanings are no longer looked at.
OTHER_SHAPES = {"text", "segments", "token ids", "tree"}
SETTLED_BY_KEY = {
    "prompt": OTHER_SHAPES | {"prompt", "conversation"},
    "answer": OTHER_SHAPES | {"answer", "summary", "critique", "steps", "token labels", "chosen", "rejected"},
    "text": set(COLUMNS.values()) - {"media"},
}
ALSO_SETTLED_BY_FORMAT = {"prompt": {"input", "context", "choices", "choice columns"}, "answer": {"reasoning"}}
# A slip in the name of a required column is found anyway.
OPTIONAL_COLUMNS = ("input", "system", "history", "tools", "labels", "attention_mask")


class Cells:
    """One record's. What its shape does not take is passed over or refused."""

    def __init__(self, values: dict[str, Any], keys: dict[str, list[str]]) -> None:
        self.values, self.keys = values, keys
        self.untaken = {meaning for meaning in keys if self.filled(meaning)}

    def filled(self, meaning: str) -> list[str]:
        return [key for key in self.keys.get(meaning, ()) if not is_empty(self.values[key])]

    def take_all(self, meaning: str) -> list[tuple[str, Any]]:
        self.untaken.discard(meaning)
        return [(key, self.values[key]) for key in self.filled(meaning)]

    def take(self, meaning: str) -> tuple[str, Any]:
        """The key and value of the first column that is filled, or else of the first that is not null."""
        if meaning not in self.keys:
            return meaning, None
        found = self.take_all(meaning) or [(key, self.values[key]) for key in self.keys[meaning]]
        return next((pair for pair in found if pair[1] is not None), found[0])


class Meanings:
    def __init__(self, options: DataOptions, needs_answers: bool) -> None:
        self.ignored = set(map(normal, options.ignore_columns))
        self.unused: set[str] = set()
        keys = {"prompt": options.prompt_key, "answer": options.answer_key, "text": options.text_key}
        formats = {"prompt": options.prompt_format, "answer": options.answer_format}
        self.keys = {meaning: normal(key) for meaning, key in keys.items() if key}
        self.formats = {meaning: Format(f"--{meaning}_format", text) for meaning, text in formats.items() if text}
        self.named = {*self.keys.values(), *(name for found in self.formats.values() for name in found.columns)}
        settled = set() if needs_answers else set(OF_ANSWERS)
        for meaning in (*self.keys, *self.formats):
            settled |= SETTLED_BY_KEY[meaning]
        for meaning in self.formats:
            settled |= ALSO_SETTLED_BY_FORMAT[meaning]
        self.table = {
            name: meaning
            for name, meaning in COLUMNS.items()
            if meaning not in settled and name not in self.named | self.ignored
        }
        self._layouts: dict[tuple[str, ...], dict[str, list[str]]] = {}

    def keys_by_meaning(self, names: tuple[str, ...]) -> dict[str, list[str]]:
        """`names` are in their normal form. A format's text goes by its flag."""
        keys = {meaning: [key] for meaning, key in self.keys.items() if key in names}
        keys |= {meaning: [f"--{meaning}_format"] for meaning in self.formats if self.named <= set(names)}
        for name in filter(names.__contains__, self.table):
            keys.setdefault(self.table[name], []).append(name)
        return keys

    def cells(self, record: dict[str, Any]) -> Cells | None:
        """None for a record with nothing in it."""
        values = by_normal_key(record)
        if all(map(is_empty, values.values())):
            return None
        if isinstance(values.get("input"), dict) and "messages" in values["input"] and "input" in self.table:
            values = by_normal_key(values.pop("input")) | values  # OpenAI's preference rows
        if (names := tuple(values)) not in self._layouts:
            self._check(names)
            self._layouts = {names: self.keys_by_meaning(names)} | dict(list(self._layouts.items())[:63])
        for meaning, found in self.formats.items():
            values[f"--{meaning}_format"] = found.filled(values)
        return Cells(values, self._layouts[names])

    def _check(self, names: tuple[str, ...]) -> None:
        for key in sorted(self.named - set(names)):
            raise UserError(f"there is no column {key!r}, only {listed(names)}.{suggestion(key, names)}")
        for name in set(names) - self.table.keys() - self.named:
            self.unused.add(name)
            missing = [known for known in OPTIONAL_COLUMNS if known not in names and known[0] == name[:1]]
            is_known = name in COLUMNS or name in self.ignored
            if not is_known and (meant := difflib.get_close_matches(name, missing, n=1, cutoff=0.8)):
                raise UserError(f"unknown column {name!r}. Did you mean {meant[0]!r}? Rename it, {or_ignore(name)}")

    def finish(self, cells: Cells, repeated: set[str]) -> None:
        """`repeated` are the meanings that only say again what the row's shape has taken."""
        for meaning in sorted(cells.untaken, key=lambda meaning: (meaning not in REFUSALS, meaning)):
            keys = cells.filled(meaning)
            if meaning not in repeated:
                raise UserError(f"the column {keys[0]!r} {REFUSALS.get(meaning, MISFIT)}, {or_ignore(keys[0])}")
            self.unused.update(keys)


def listed(names: Any) -> str:
    return ", ".join(name[:40] for name in list(names)[:12])
