"""Records to rows: finds a record's shape, whatever its columns are called."""

import os
import string
from collections.abc import Callable
from typing import Any, NamedTuple

from zerotune.config.data_options import DataOptions
from zerotune.data.reading.cells import flag_of, lines_of, normal, or_ignore, text_of
from zerotune.data.reading.columns import COLUMNS, REFUSALS
from zerotune.data.reading.files import Pair
from zerotune.data.reading.json_text import structure, with_numbers
from zerotune.data.reading.meanings import Cells, Meanings, listed
from zerotune.data.reading.messages import read_conversation
from zerotune.data.reading.token_rows import read_segments, read_tokens
from zerotune.data.rows import BadAnswer, Conversation, Message, Preference, Row, Text, message
from zerotune.errors import UserError

PROMPTS = {"prompt", "input", "context"}
ANSWERS = {"answer", "summary"}
TEXTS = {"conversation", "prompt", "input", "text", *ANSWERS}


class Shape(NamedTuple):
    needs: list[set[str]]  # A row must have a column for one of the meanings in each set.
    signs: set[str]  # A table that joins several sources has the columns of all. Those of the row's shape are filled.
    repeated: set[str]  # Columns that often stand beside the shape's own, and say the same in another form.
    read: Callable[[Cells], Row | None]

    def fits(self, keys: dict[str, list[str]]) -> bool:
        return not any(meanings.isdisjoint(keys) for meanings in self.needs)


class RowReader:
    """Raises errors without a place; the caller knows it. `options` are settled, but perhaps for the objective."""

    def __init__(self, options: DataOptions, needs_answers: bool = True) -> None:
        self.options, self.needs_answers, self.meanings = options, needs_answers, Meanings(options, needs_answers)
        anything = set(COLUMNS.values()) - REFUSALS.keys()
        sides = {"chosen", "rejected"}
        tokens = Shape([{"token ids"}], {"token ids"}, anything, self._tokens)
        segments = Shape([{"segments"}], {"segments"}, TEXTS, read_segments)
        preference = Shape([{"rejected"}, {"chosen", "conversation", *ANSWERS}], sides, TEXTS, self._preference)
        conversation = Shape([{"conversation"}], {"conversation"}, TEXTS, self._conversation)
        pair = Shape([PROMPTS, ANSWERS], {"prompt", "input", "answer", "summary"}, TEXTS, self._pair)
        text = Shape([{"text"}], {"text"}, {"system", "tools"}, _text)
        if not needs_answers:
            prompt = Shape([{"text", *PROMPTS}], set(), TEXTS | sides, self._question)
            self.shapes = [tokens, preference, conversation, prompt]
        elif options.objective == "masked":
            self.shapes = [text._replace(repeated=anything), tokens, preference, conversation, pair]
        elif options.answer_key or options.answer_format:
            self.shapes = [pair, conversation]
        else:
            self.shapes = [tokens, segments, preference, conversation, pair, text]

    @property
    def unused_keys(self) -> set[str]:
        return self.meanings.unused

    def header_strength(self, names: list[str]) -> int:
        """How many of the names are known columns, if these make a row shape."""
        keys = self.meanings.keys_by_meaning(normals := tuple(map(normal, names)))
        if not any(shape.fits(keys) for shape in self.shapes):
            return 0
        return len(set(normals) & {*COLUMNS, *self.meanings.named})

    def __call__(self, record: Any) -> Row | None:
        """None stands for a record with nothing in it."""
        if isinstance(record, Pair):
            question = message("user", f"{record.tag} {record.source}" if record.tag else record.source)
            prompt = read_conversation([question], "source", self.options.system_prompt)
            return prompt.with_answer(message("assistant", record.target)) if record.source or record.target else None
        if record is not None and not isinstance(record, dict):
            raise UserError(f"a row must be a JSON object, not {str(record)[:40]!r}. Remove it.")
        if (cells := self.meanings.cells(record or {})) is None:
            return None
        if not (shapes := [shape for shape in self.shapes if shape.fits(cells.keys)]):
            cells.untaken &= REFUSALS.keys()
            self.meanings.finish(cells, set())
            raise UserError(
                f"no known row shape has the columns {listed(cells.values)}. Call them prompt and response, messages, "
                "or text. Or name yours with --prompt_key and --answer_key, with --prompt_format and --answer_format, "
                "or with --text_key."
            )
        shape = next((shape for shape in shapes if not shape.signs.isdisjoint(cells.untaken)), shapes[0])
        if not cells.untaken.isdisjoint(REFUSALS):  # Before a lesser complaint about such a row.
            self.meanings.finish(cells, cells.untaken - REFUSALS.keys())
        row = shape.read(cells)
        is_bad = self.needs_answers and _is_marked_bad(cells, has_verdict=shape.read not in (_text, self._preference))
        self.meanings.finish(cells, shape.repeated)
        return BadAnswer() if is_bad else row

    def _tokens(self, cells: Cells) -> Row:
        return read_tokens(cells, is_aligned=self.options.objective != "seq2seq")

    def _messages(self, entries: Any, key: str, cells: Cells) -> Conversation:
        """With the row's system prompt, tools and template variables."""
        name, system = cells.take("system")
        system = text_of(system, name) or self.options.system_prompt
        found = read_conversation(entries, key, system, cells.take("tools")[1], self.meanings.ignored, self.unused_keys)
        name, variables = cells.take("template variables")
        if not (variables := structure(variables, name)):
            return found
        if not isinstance(variables, dict):
            raise UserError(f'{name!r} must be an object, such as {{"enable_thinking": false}}.')
        return found._replace(variables=with_numbers(variables))

    def _conversation(self, cells: Cells) -> Row:
        key, entries = cells.take("conversation")
        found = self._messages(entries := structure(entries, key) or [], key, cells)
        last = found.messages[-1] if entries else {"role": None}
        is_lone_answer = len(entries) == 1 and last["role"] == "assistant" and not _opens_with_user(found)
        if is_lone_answer and self.needs_answers:  # ms-swift's form of plain text
            return Text(last["content"]) if last["content"] else Conversation([], [])
        found = _with_context(found, cells, first=True)
        if last["role"] in ("user", "tool") and cells.filled("answer"):
            whole = self._answered(found, cells)
            found = whole._replace(answers=found.answers + whole.answers)
        return _with_reasoning(found, cells)

    def _pair(self, cells: Cells) -> Conversation:
        """Answers in `history` are learnt too; those in a prompt that is a list of messages are not."""
        prompt = self._question(cells)
        whole = self._answered(prompt, cells)
        if whole.answers and cells.filled("history"):
            whole = whole._replace(answers=prompt.answers + whole.answers)
        return _with_reasoning(whole, cells)

    def _question(self, cells: Cells) -> Conversation:
        parts = cells.take_all("prompt") or cells.take_all("input")
        if not parts and not self.needs_answers:
            parts = cells.take_all("text")
        for key, value in parts:
            if isinstance(value, list):
                return _with_context(self._messages(value, key, cells), cells, first=False)
        texts = _distinct_prompts({key: text_of(value, key) or "" for key, value in parts})
        if "input" in cells.untaken:
            texts.append(text_of(cells.take("input")[1], "input") or "")
        question = ("\n" if self.options.mode == "chat" else "").join(filter(None, texts))
        asked = [*_history(cells.take("history")[1]), message("user", question + _choices(question, cells))]
        return _with_context(self._messages(asked, "history", cells), cells, first=False)

    def _answered(self, prompt: Conversation, cells: Cells) -> Conversation:
        """Only what the answer's column adds to `prompt` is learnt."""
        meaning = "answer" if cells.filled("answer") or "summary" not in cells.keys else "summary"
        key, value = cells.take(meaning)
        for other in cells.filled(meaning)[1:]:
            if cells.values[other] != value:
                raise UserError(
                    f"both {key!r} and {other!r} hold an answer. Name the one to learn with --answer_key, "
                    "or join them with --answer_format."
                )
        if key == "answers":  # SQuAD's form, in which any of them is right
            value = value.get("text") if isinstance(value, dict) else value
            value = next(iter(value), None) if isinstance(value, list) else value
        if isinstance(value, dict) and not value.keys().isdisjoint(("role", "from")):
            value = [value]
        if not isinstance(value, list):
            answer = text_of(value, key)
            return prompt._replace(answers=[]) if answer is None else prompt.with_answer(message("assistant", answer))
        own = self._messages(value, key, cells)
        if _opens_with_user(own) and any(turn in own.messages for turn in prompt.messages if turn["role"] == "user"):
            return own  # It repeats the prompt.
        whole = self._messages(prompt.messages + value, key, cells)
        return whole._replace(answers=[place for place in whole.answers if place >= len(prompt.messages)])

    def _preference(self, cells: Cells) -> Row:
        sides = [cells.take("chosen"), cells.take("rejected")]
        if "chosen" not in cells.keys:  # The row's own answer is the better one.
            own = self._conversation(cells) if cells.filled("conversation") else self._pair(cells)
            if not (isinstance(own, Conversation) and len(own.messages) - 1 in own.answers):
                return Conversation([], [])
            prompt, chosen = own._replace(messages=own.messages[:-1], answers=[]), own.messages[-1]
            if sides[1][1] is None:
                return own
            before, rejected = self._candidate(*sides[1], cells)
            if _opens_with_user(before) and before.messages != prompt.messages:
                raise UserError(f"{sides[1][0]!r} differs before its last message. Give both the same prompt.")
            return Preference(prompt, chosen, rejected)
        if any(value in (None, []) for _, value in sides):
            cells.untaken.clear()
            return Conversation([], [])
        (before, chosen), (other, rejected) = (self._candidate(key, value, cells) for key, value in sides)
        if before != other:
            raise UserError("'chosen' and 'rejected' differ before their last message. Give both the same prompt.")
        if any(turn["role"] == "user" for turn in before.messages):  # Both hold the whole conversation.
            return Preference(_with_context(before, cells, first=True), chosen, rejected)
        if any(turn["role"] != "system" for turn in before.messages):
            raise UserError("'chosen' and 'rejected' hold several answers. Move all but the last into the prompt.")
        if not cells.untaken.isdisjoint({"conversation", *PROMPTS}):
            return Preference(self._with_system(self._prompt_beside(cells), before), chosen, rejected)
        shared = os.path.commonprefix([chosen["content"], rejected["content"]]).rpartition(" ")[0]
        if not shared or self.options.mode != "raw":
            raise UserError(
                "the preference row has no prompt. Add a prompt or conversations column, or name yours with "
                "--prompt_key; or, if both texts begin with it, use --mode raw."
            )
        answers = (message("assistant", answer["content"][len(shared) :]) for answer in (chosen, rejected))
        return Preference(before._replace(messages=[*before.messages, message("user", shared)]), *answers)

    def _prompt_beside(self, cells: Cells) -> Conversation:
        """A conversation may end in one of the two answers."""
        if cells.filled("prompt") or not cells.filled("conversation"):
            return self._question(cells)
        key, entries = cells.take("conversation")
        prompt = _with_context(self._messages(structure(entries, key), key, cells), cells, first=True)
        is_answered = prompt.messages[-1]["role"] == "assistant"
        return prompt._replace(messages=prompt.messages[:-1], answers=[]) if is_answered else prompt

    def _with_system(self, prompt: Conversation, before_answer: Conversation) -> Conversation:
        """A system turn that stands before the answers belongs before the prompt, and beats --system_prompt."""
        own = [turn for turn in before_answer.messages if turn["content"] != self.options.system_prompt]
        if not own or own == prompt.messages[: len(own)]:
            return prompt
        rest = [turn for turn in prompt.messages if turn != message("system", self.options.system_prompt or "")]
        return prompt._replace(messages=own + rest, answers=[])

    def _candidate(self, key: str, value: Any, cells: Cells) -> tuple[Conversation, Message]:
        """The answer in `value`, and whatever stands before it there."""
        if not isinstance(value, list | dict):
            value = message("assistant", text_of(value, key) or "")
        found = self._messages(value if isinstance(value, list) else [value], key, cells)
        if not found.messages or found.messages[-1]["role"] != "assistant":
            raise UserError(f"{key!r} must end in the assistant's answer.")
        return found._replace(messages=found.messages[:-1], answers=[]), found.messages[-1]


def _text(cells: Cells) -> Text | None:
    key, value = cells.take("text")
    return Text(text) if (text := text_of(value, key)) else None


def _is_marked_bad(cells: Cells, has_verdict: bool) -> bool:
    """Beside plain text or a preference, a `label` is no verdict on an answer."""
    for key, value in cells.take_all("weight") + (cells.take_all("verdict") if has_verdict else []):
        if (flag := flag_of(value)) is None:
            raise UserError(
                f"the column {key!r} is {str(value)[:40]!r}, and is read as whether to learn the row: true or false, "
                f"1 or 0. If it is the answer, name it with --answer_key, {or_ignore(key)}"
            )
        if not flag:
            return True
    return False


def _opens_with_user(conversation: Conversation) -> bool:
    return next((turn["role"] for turn in conversation.messages if turn["role"] != "system"), None) == "user"


def _distinct_prompts(texts: dict[str, str]) -> list[str]:
    """One column often holds another in a finished form. An instruction may stand before a question."""
    for key in reversed(list(texts)):
        if any(texts[key].strip() in text for other, text in texts.items() if other != key):
            del texts[key]
    if len(keys := [key for key in texts if key != "instruction"]) > 1:
        raise UserError(
            f"both {keys[0]!r} and {keys[1]!r} hold a prompt. Name one with --prompt_key, "
            "or join them with --prompt_format."
        )
    return list(texts.values())


def _choices(question: str, cells: Cells) -> str:
    """A lettered line for each, unless the question lists them already."""
    key, value = cells.take("choices")
    if not value:
        return ""
    choices = [str(choice) for choice in value] if isinstance(value, list) else []
    answer = str(cells.values[cells.filled("answer")[0]]) if cells.filled("answer") else ""
    if not 0 < len(choices) <= len(string.ascii_uppercase) or (answer.isdigit() and answer not in choices):
        raise UserError(
            f"the column {key!r} is not a list of choices with a letter or one of them as the answer. "
            f"Build the prompt with --prompt_format, {or_ignore(key)}"
        )
    text_of(lines_of(value, key), key)
    if all(choice in question for choice in choices):
        return ""
    return "".join(f"\n{letter}. {choice}" for letter, choice in zip(string.ascii_uppercase, choices, strict=False))


def _with_context(prompt: Conversation, cells: Cells, first: bool) -> Conversation:
    """It opens the first or last user's turn, so that rows about one document share a prefix."""
    if "context" not in cells.untaken or not (asked := [turn for turn in prompt.messages if turn["role"] == "user"]):
        return prompt
    contexts = []
    for key, value in cells.take_all("context"):
        if isinstance(value, dict) or (isinstance(value, list) and not all(isinstance(part, str) for part in value)):
            raise UserError(
                f"the column {key!r} holds objects, not text. Put it into the prompt with --prompt_format, or name it "
                f"with --prompt_key if it is a list of messages, {or_ignore(key)}"
            )
        text = lines_of(value, key, "\n\n") or ""
        if not any(text.strip() in turn["content"] for turn in prompt.messages if turn["role"] != "assistant"):
            contexts.append(text)
    turn = asked[0 if first else -1]
    turn["content"] = "\n\n".join(filter(None, [*contexts, turn["content"]]))
    return prompt


def _with_reasoning(row: Conversation, cells: Cells) -> Conversation:
    """It belongs to the last answer, unless that holds it already."""
    if "reasoning" not in cells.untaken:
        return row
    key, value = cells.take("reasoning")
    if flag_of(value) is not None:
        raise UserError(f"the column {key!r} is a switch, not the text of a reasoning. Rename it, {or_ignore(key)}")
    text = lines_of(value, key) or ""
    if row.answers and text.strip() not in (answer := row.messages[row.answers[-1]])["content"]:
        answer.setdefault("reasoning_content", text)
    return row


def _history(value: Any) -> list[Message]:
    rounds = structure(value, "history") or []
    if isinstance(rounds, list) and all(isinstance(entry, dict) for entry in rounds):
        return rounds
    if not isinstance(rounds, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in rounds):
        raise UserError("'history' must be a list of [prompt, answer] pairs, or of messages.")
    pairs = (zip(("user", "assistant"), pair, strict=True) for pair in rounds)
    return [message(role, text) for pair in pairs for role, text in pair]
