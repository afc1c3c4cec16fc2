"""Records to rows: finds a record's shape, whatever its columns are called."""

import difflib
import os
from collections.abc import Collection
from typing import Any

from zerotune.config.data_options import DataOptions
from zerotune.data.reading.cells import by_normal_key, is_empty, normal, text_of
from zerotune.data.reading.files import Pair
from zerotune.data.reading.json_text import structure
from zerotune.data.reading.messages import read_conversation
from zerotune.data.rows import UNLABELLED, Conversation, Message, Preference, Row, Text, Tokens, message
from zerotune.errors import UserError, suggestion

PAIRS = (
    ("instruction", "output"),
    ("prompt", "completion"),
    ("prompt", "response"),
    ("question", "answer"),
    ("content", "summary"),
)
CONVERSATION_KEYS = ("messages", "conversations")
PREFERENCE_KEYS = ("chosen", "rejected")
PROMPT_EXTRAS = ("input", "system", "history", "tools")
TOKEN_KEYS = ("input_ids", "labels", "attention_mask")

Cells = dict[str, Any]
Shape = tuple[str, ...]  # The columns that a row must have.


class RowReader:
    """Raises errors without a place; the caller knows it. `options` are settled, but perhaps for the objective."""

    def __init__(self, options: DataOptions, needs_answers: bool = True) -> None:
        self.options, self.unused_keys = options, set[str]()
        prompt, answer, text = (normal(key or "") for key in (options.prompt_key, options.answer_key, options.text_key))
        self.named_keys = {prompt, answer, text} - {""}
        self.text_shape: Shape = (text or "text",)
        self.pairs = list(dict.fromkeys((prompt or usual[0], answer or usual[1]) for usual in PAIRS))
        self.prompt_keys = list(dict.fromkeys(pair[0] for pair in self.pairs))
        conversations = [(key,) for key in CONVERSATION_KEYS]
        if text:
            self.shapes: list[Shape] = [self.text_shape]
        elif prompt or answer:
            self.shapes = [*self.pairs] if answer else [(prompt, *PREFERENCE_KEYS), *self.pairs]
        else:
            self.shapes = [("input_ids",), PREFERENCE_KEYS, *conversations, *self.pairs, self.text_shape]
        if options.objective == "masked":
            self.shapes.sort(key=lambda shape: shape != self.text_shape)
        if not needs_answers:  # Text is then a prompt too.
            prompts = [(key,) for key in (*self.prompt_keys, *["text"] * (not self.named_keys))]
            self.shapes = [shape for shape in self.shapes if shape != self.text_shape] + prompts
            self.text_shape = ()

    def is_header(self, names: list[str]) -> bool:
        return bool(self._shapes_in(set(map(normal, names))))

    def __call__(self, record: Any) -> Row | None:
        """None stands for a record with nothing in it."""
        if isinstance(record, Pair):
            prompt = self._asking(f"{record.tag} {record.source}" if record.tag else record.source, {})
            return prompt.with_answer(message("assistant", record.target)) if record.source or record.target else None
        if record is not None and not isinstance(record, dict):
            raise UserError(f"a row must be a JSON object, not {str(record)[:40]!r}. Remove it.")
        cells = by_normal_key(record or {})
        if all(map(is_empty, cells.values())):
            return None
        if not (shapes := self._shapes_in(cells.keys())):
            raise UserError(self._explain_unknown(cells))
        # A table that joins several sources has the columns of all, and fills those of one.
        shape = next((shape for shape in shapes if not is_empty(cells[shape[-1]])), shapes[0])
        if shape == ("input_ids",):
            self._note_unused(cells, TOKEN_KEYS)
            return _tokens(cells, is_aligned=self.options.objective != "seq2seq")
        if shape == self.text_shape:
            self._note_unused(cells, shape)
            return Text(text) if (text := text_of(cells[shape[0]], shape[0])) else None
        if shape[-2:] == PREFERENCE_KEYS:
            return self._preference(cells)
        self._note_unused(cells, (*shape, *PROMPT_EXTRAS))
        prompt = self._prompt(cells, shape)
        if len(shape) == 1:
            return prompt
        if isinstance(cells[shape[1]], list) and isinstance(cells[shape[0]], list):
            whole = self._conversation(cells[shape[0]] + cells[shape[1]], shape[1], cells)
            return whole._replace(answers=[place for place in whole.answers if place >= len(prompt.messages)])
        answer = text_of(cells[shape[1]], shape[1])
        return prompt._replace(answers=[]) if answer is None else self._answered(prompt, answer, cells, shape[0])

    def _shapes_in(self, keys: Collection[str]) -> list[Shape]:
        return [shape for shape in self.shapes if shape[0] in keys and all(key in keys for key in shape)]

    def _answered(self, prompt: Conversation, answer: str, cells: Cells, key: str) -> Conversation:
        """Answers in `history` are learnt too; those in a prompt that is a list of messages are not."""
        whole = prompt.with_answer(message("assistant", answer))
        return whole if isinstance(cells[key], list) else whole._replace(answers=prompt.answers + whole.answers)

    def _system(self, cells: Cells) -> str | None:
        return text_of(cells.get("system"), "system") or self.options.system_prompt

    def _conversation(self, entries: Any, key: str, cells: Cells) -> Conversation:
        return read_conversation(entries, key, self._system(cells), cells.get("tools"))

    def _prompt(self, cells: Cells, shape: Shape) -> Conversation:
        key = shape[0]
        if key in CONVERSATION_KEYS or isinstance(cells[key], list):
            return self._conversation(structure(cells[key], key) or [], key, cells)
        extras = {name: cells[name] for name in PROMPT_EXTRAS if name in cells and name not in shape}
        parts = (text_of(cells[key], key), text_of(extras.get("input"), "input"))
        return self._asking(("\n" if self.options.mode == "chat" else "").join(filter(None, parts)), extras)

    def _asking(self, question: str, extras: Cells) -> Conversation:
        earlier = self._conversation(_history(extras.get("history")), "history", extras)
        earlier.messages.append(message("user", question))
        return earlier

    def _preference(self, cells: Cells) -> Row:
        key = next((key for key in (*self.prompt_keys, *CONVERSATION_KEYS) if not is_empty(cells.get(key))), None)
        self._note_unused(cells, (key or "prompt", *PREFERENCE_KEYS, *PROMPT_EXTRAS))
        if any(cells[name] in (None, []) for name in PREFERENCE_KEYS):
            return Conversation([], [])
        (before, chosen), (other, rejected) = (self._candidate(cells, name) for name in PREFERENCE_KEYS)
        if before != other:
            raise UserError("'chosen' and 'rejected' differ before their last message. Give both the same prompt.")
        if any(turn["role"] == "user" for turn in before.messages):  # Both hold the whole conversation.
            return Preference(before, chosen, rejected)
        if any(turn["role"] != "system" for turn in before.messages):
            raise UserError("'chosen' and 'rejected' hold several answers. Move all but the last into the prompt.")
        if key:
            return Preference(self._prompt(cells, (key,)), chosen, rejected)
        shared = os.path.commonprefix([chosen["content"], rejected["content"]]).rpartition(" ")[0]
        if not shared or self.options.mode != "raw":
            raise UserError(
                "the preference row has no prompt. Add a prompt or conversations column; "
                "or, if both texts begin with it, use --mode raw."
            )
        answers = (message("assistant", answer["content"][len(shared) :]) for answer in (chosen, rejected))
        return Preference(self._asking(shared, cells), *answers)

    def _candidate(self, cells: Cells, key: str) -> tuple[Conversation, Message]:
        """The answer in `key`, and whatever stands before it there."""
        value = cells[key]
        if not isinstance(value, list | dict):
            value = message("assistant", text_of(value, key) or "")
        messages, _, tools = self._conversation(value if isinstance(value, list) else [value], key, cells)
        if messages[-1]["role"] != "assistant":
            raise UserError(f"{key!r} must end in the assistant's answer, not in a {messages[-1]['role']} message.")
        return Conversation(messages[:-1], [], tools), messages[-1]

    def _note_unused(self, cells: Cells, used: Shape) -> None:
        for key in cells.keys() - used - self.unused_keys:
            if meant := difflib.get_close_matches(key, set(used) - cells.keys(), n=1, cutoff=0.8):
                raise UserError(f"unknown column {key!r}. Did you mean {meant[0]!r}? Rename or remove it.")
            self.unused_keys.add(key)

    def _explain_unknown(self, cells: Cells) -> str:
        columns = ", ".join(key[:40] for key in list(cells)[:12])
        for key in sorted(self.named_keys - cells.keys()):
            return f"there is no column {key!r}, only {columns}.{suggestion(key, cells)}"
        known = ", ".join("/".join(shape) for shape in self.shapes)
        return (
            f"no known row shape has the columns {columns}. "
            f"Use {known}, or name yours with --prompt_key and --answer_key, or with --text_key."
        )


def _history(value: Any) -> list[Message]:
    rounds = structure(value, "history") or []
    if isinstance(rounds, list) and all(isinstance(entry, dict) for entry in rounds):
        return rounds
    if not isinstance(rounds, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in rounds):
        raise UserError("'history' must be a list of [prompt, answer] pairs, or of messages.")
    pairs = (zip(("user", "assistant"), pair, strict=True) for pair in rounds)
    return [message(role, text) for pair in pairs for role, text in pair]


def _tokens(cells: Cells, is_aligned: bool) -> Tokens:
    """Labels that are not aligned are a decoder's target."""
    columns = {key: structure(cells[key], key) for key in TOKEN_KEYS if not is_empty(cells.get(key))}
    ids = columns.get("input_ids", [])
    for key, column in columns.items():
        if not isinstance(column, list) or not set(map(type, column)) <= {int}:
            raise UserError(f"{key!r} must be a list of whole numbers.")
        if len(column) != len(ids) and (is_aligned or key != "labels"):
            raise UserError(f"{key!r} has {len(column)} entries and 'input_ids' {len(ids)}. Align them.")
    labels = columns.get("labels", ids if is_aligned else [])
    if not all(mask := columns.get("attention_mask", ())):  # Someone has padded the row.
        kept = [index for index, is_token in enumerate(mask) if is_token]
        ids, labels = [ids[index] for index in kept], [labels[index] for index in kept] if is_aligned else labels
    return Tokens(ids, labels if is_aligned else [label for label in labels if label != UNLABELLED])
