"""Records to rows: finds the prompt and the answer, or the tokens, whatever the columns are called."""

import difflib
import json
from dataclasses import dataclass
from typing import Any

from zerotune.config.data_options import DataOptions
from zerotune.errors import UserError, suggestion

UNLABELLED = -100
PAIRS = (
    ("instruction", "output"),
    ("prompt", "completion"),
    ("prompt", "response"),
    ("question", "answer"),
    ("content", "summary"),
)
OPTIONAL_KEYS = ("input", "system", "history")
TOKEN_KEYS = ("input_ids", "labels", "attention_mask")


@dataclass(frozen=True)
class PromptRow:
    prompt: str
    answer: str | None
    input: str = ""
    system: str | None = None
    history: tuple[tuple[str, str], ...] = ()


@dataclass(frozen=True)
class TokenRow:
    input_ids: list[int]
    labels: list[int]


Row = PromptRow | TokenRow


class RowReader:
    """Raises errors without a place; the caller knows it."""

    def __init__(self, options: DataOptions) -> None:
        self.system_prompt = options.system_prompt
        prompt_key, answer_key = _normal(options.prompt_key or ""), _normal(options.answer_key or "")
        self.pairs = list(dict.fromkeys((prompt_key or prompt, answer_key or answer) for prompt, answer in PAIRS))
        self.named_keys = {prompt_key, answer_key} - {""}
        self.unused_keys: set[str] = set()

    def __call__(self, record: Any) -> Row:
        if not isinstance(record, dict):
            raise UserError(f"a row must be a JSON object, not {json.dumps(record)[:40]}. Remove it.")
        cells = {_normal(key): value for key, value in record.items()}
        if len(cells) < len(record):
            raise UserError(f"two of the columns {', '.join(record)} differ only in case or spaces. Keep one.")
        if all(value in (None, "") for value in cells.values()):
            return PromptRow("", None)
        if "input_ids" in cells and not self.named_keys:
            self._note_unused(cells, TOKEN_KEYS)
            return _token_row(cells)

        present = [pair for pair in self.pairs if set(pair) <= cells.keys()]
        if not present:
            raise UserError(self._explain_unknown(cells))
        # A table that joins several sources has every pair of columns, and nulls in all but one.
        prompt_key, answer_key = next((pair for pair in present if cells[pair[1]] is not None), present[0])
        self._note_unused(cells, (prompt_key, answer_key, *OPTIONAL_KEYS))
        prompt, answer = _text(cells[prompt_key], prompt_key), _text(cells[answer_key], answer_key)
        extras = {key: cells.get(key) for key in OPTIONAL_KEYS if key not in (prompt_key, answer_key)}
        return PromptRow(
            prompt or "",
            answer,
            _text(extras.get("input"), "input") or "",
            _text(extras.get("system"), "system") or self.system_prompt,
            _history(extras.get("history")),
        )

    def _note_unused(self, cells: dict[str, Any], used: tuple[str, ...]) -> None:
        for key in cells.keys() - used - self.unused_keys:
            meant = difflib.get_close_matches(key, set(used) - cells.keys(), n=1, cutoff=0.8)
            if meant:
                raise UserError(f"unknown column {key!r}. Did you mean {meant[0]!r}? Rename or remove it.")
            self.unused_keys.add(key)

    def _explain_unknown(self, cells: dict[str, Any]) -> str:
        columns = ", ".join(list(cells)[:12])
        for key in sorted(self.named_keys - cells.keys()):
            return f"there is no column {key!r}, only {columns}.{suggestion(key, cells)}"
        known = ", ".join(f"{prompt}/{answer}" for prompt, answer in self.pairs)
        return (
            f"no prompt and answer among the columns {columns}. "
            f"Use {known} or input_ids, or name yours with --prompt_key and --answer_key."
        )


def _normal(key: str) -> str:
    return key.strip().lower()


def _text(value: Any, key: str) -> str | None:
    if isinstance(value, list | dict):
        raise UserError(f"{key!r} holds a list or an object. Write it as text.")
    if not isinstance(value, str):
        return None if value is None else json.dumps(value)
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise UserError(f"{key!r} holds half of a character ({value[error.start]!a}). Mend or remove it.") from None
    return value


def _history(rounds: Any) -> tuple[tuple[str, str], ...]:
    rounds = rounds or []
    if not isinstance(rounds, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in rounds):
        raise UserError("'history' must be a list of [prompt, answer] pairs.")
    return tuple((_text(prompt, "history") or "", _text(answer, "history") or "") for prompt, answer in rounds)


def _token_row(cells: dict[str, Any]) -> TokenRow:
    columns = {key: cells[key] for key in TOKEN_KEYS if cells.get(key) is not None or key == "input_ids"}
    for key, column in columns.items():
        if not isinstance(column, list) or not set(map(type, column)) <= {int}:
            raise UserError(f"{key!r} must be a list of whole numbers.")
        if len(column) != len(columns["input_ids"]):
            raise UserError(f"{key!r} has {len(column)} entries and 'input_ids' {len(cells['input_ids'])}. Align them.")
    ids, labels = columns["input_ids"], columns.get("labels", columns["input_ids"])
    if not all(columns.get("attention_mask", ())):  # Someone has padded the row.
        kept = [index for index, is_token in enumerate(columns["attention_mask"]) if is_token]
        ids, labels = [ids[index] for index in kept], [labels[index] for index in kept]
    return TokenRow(ids, labels)
