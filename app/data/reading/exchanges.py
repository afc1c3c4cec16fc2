"""Builds a conversation from the columns that hold its parts: messages, or a prompt and an answer."""

import re
import string
from typing import Any

from zerotune.config.data_options import DataOptions
from zerotune.data.reading.cells import flag_of, lines_of, or_ignore, text_of
from zerotune.data.reading.formats import as_text
from zerotune.data.reading.json_text import structure, with_numbers
from zerotune.data.reading.meanings import Cells, Meanings
from zerotune.data.reading.messages import is_message, read_conversation
from zerotune.data.rows import Conversation, Message, Text, message
from zerotune.errors import UserError

# A shorter context may occur in a prompt by chance.
SHORTEST_QUOTE = 40
SETTINGS = ("system", "tools", "template variables")


class ExchangeReader:
    def __init__(self, options: DataOptions, meanings: Meanings, needs_answers: bool) -> None:
        self.options, self.meanings, self.needs_answers = options, meanings, needs_answers
        self.is_answer_named = bool(options.answer_key or options.answer_format)

    def messages(self, entries: Any, key: str, cells: Cells) -> Conversation:
        """With the row's system prompt, tools and template variables."""
        ignored, unused = self.meanings.ignored, self.meanings.unused
        if cells.keys.keys().isdisjoint(SETTINGS):  # as in most rows
            return read_conversation(entries, key, self.options.system_prompt, None, ignored, unused)
        name, system = cells.take("system")
        system, tools = text_of(system, name) or self.options.system_prompt, cells.take("tools")[1]
        found = read_conversation(entries, key, system, tools, ignored, unused)
        name, variables = cells.take("template variables")
        if not (variables := structure(variables, name)):
            return found
        if not isinstance(variables, dict):
            raise UserError(f'{name!r} must be an object, such as {{"enable_thinking": false}}.')
        return found._replace(variables=with_numbers(variables))

    def conversation(self, cells: Cells) -> Conversation | Text:
        key, value = cells.take("conversation")
        entries = structure(value, key) or []
        found = self.messages(entries, key, cells)
        last_role = found.messages[-1]["role"] if entries else None
        is_lone_answer = last_role == "assistant" and entries == found.messages[-1:] and not cells.filled("system")
        if is_lone_answer and entries[0].keys() == {"role", "content"} and entries[0]["content"] and self.needs_answers:
            return Text(entries[0]["content"])  # ms-swift's form of plain text
        add_context(found, cells, to_first_turn=True)
        if self.is_answer_named and last_role == "assistant":
            found, last_role = without_last_answer(found), "user"
        if last_role in ("user", "tool") and cells.filled("answer"):
            whole = self._answered(found, cells)
            found = whole._replace(answers=found.answers + whole.answers)
        _add_reasoning(found, cells)
        return found

    def pair(self, cells: Cells) -> Conversation:
        """Answers in `history` are learnt too; those in a prompt that is a list of messages are not."""
        has_history = "history" in cells.untaken
        prompt = self.question(cells)
        whole = self._answered(prompt, cells)
        if whole.answers and has_history:
            whole = whole._replace(answers=prompt.answers + whole.answers)
        _add_reasoning(whole, cells)
        return whole

    def question(self, cells: Cells) -> Conversation:
        parts = cells.take_all("prompt") or cells.take_all("input")
        if not parts and not self.needs_answers:
            parts = cells.take_all("text")
        if not parts and any(_are_messages(cells.values[key]) for key in cells.filled("context")):
            parts = cells.take_all("context")
        if lists := [(key, value) for key, value in parts if isinstance(value, list)]:
            found = self.messages(lists[0][1], lists[0][0], cells)
            self.meanings.unused.update(key for key, _ in parts if key != lists[0][0])
        else:
            texts = _distinct_prompts({key: text_of(value, key) or "" for key, value in parts})
            if "input" in cells.untaken:
                texts.append(text_of(cells.take("input")[1], "input") or "")
            question = ("\n" if self.options.mode == "chat" else "").join(filter(None, texts))
            found = self.messages(_history(cells.take("history")[1]), "history", cells)
            found.messages.append(message("user", question + _choices(question, cells)))
        add_context(found, cells, to_first_turn=False)
        return found

    def _answered(self, prompt: Conversation, cells: Cells) -> Conversation:
        """Only what the answer's column adds to `prompt` is learnt."""
        has_answer = "answer" in cells.untaken or "summary" not in cells.keys
        key, value = cells.take("answer" if has_answer else "summary")
        if key == "answers":  # SQuAD's form, in which any of them is right
            value = value.get("text") if isinstance(value, dict) else value
            value = next(iter(value), None) if isinstance(value, list) else value
        if is_message(value):
            value = [value]
        if not isinstance(value, list):
            answer = text_of(value, key)
            return prompt._replace(answers=[]) if answer is None else prompt.with_answer(message("assistant", answer))
        if len(value) > 1:
            own, asked = without_system(self.messages(value, key, cells).messages), without_system(prompt.messages)
            if own[: len(asked)] == asked:  # It holds the whole conversation.
                value = value[len(value) - len(own) + len(asked) :]
        whole = self.messages(prompt.messages + value, key, cells)
        return whole._replace(answers=[place for place in whole.answers if place >= len(prompt.messages)])


def without_system(messages: list[Message]) -> list[Message]:
    return [turn for turn in messages if turn["role"] != "system"]


def without_last_answer(conversation: Conversation) -> Conversation:
    last = len(conversation.messages) - 1
    if last < 0 or conversation.messages[last]["role"] != "assistant":
        return conversation
    answers = [place for place in conversation.answers if place != last]
    return conversation._replace(messages=conversation.messages[:last], answers=answers)


def add_context(prompt: Conversation, cells: Cells, to_first_turn: bool) -> None:
    """It opens a user's turn, so that rows about one document share a prefix."""
    if "context" not in cells.untaken or not (asked := [turn for turn in prompt.messages if turn["role"] == "user"]):
        return
    given = [turn["content"].strip() for turn in prompt.messages if turn["role"] != "assistant"]
    contexts = []
    for key, value in cells.take_all("context"):
        text = "\n\n".join(_document(entry, key) for entry in (value if isinstance(value, list) else [value]))
        quote = text.strip()
        if not (quote in given or (len(quote) >= SHORTEST_QUOTE and any(quote in turn for turn in given))):
            contexts.append(text)
    turn = asked[0 if to_first_turn else -1]
    turn["content"] = "\n\n".join(filter(None, [*contexts, turn["content"]]))


def _document(entry: Any, key: str) -> str:
    if isinstance(entry, dict) and "text" in entry:
        entry = [part for part in (entry.get("title"), entry["text"]) if part]
    return as_text(entry, key) or ""


def _are_messages(value: Any) -> bool:
    return isinstance(value, list) and all(map(is_message, value))


def _distinct_prompts(texts: dict[str, str]) -> list[str]:
    """One column often holds another in a finished form. An instruction may stand before a question."""
    if len(texts) < 2:
        return list(texts.values())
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
    if "choices" not in cells.untaken:
        return ""
    key, value = cells.take("choices")
    choices = [text_of(choice, key) or "" for choice in value] if isinstance(value, list) else []
    answer = "".join(str(cells.values[name]) for name in cells.filled("answer")[:1])
    may_be_index = answer in map(str, range(len(choices) + 1))  # Counted from 0, or from 1?
    if not 0 < len(choices) <= len(string.ascii_uppercase) or may_be_index:
        raise UserError(
            f"the column {key!r} is not a list of choices with a letter or one of them as the answer. "
            f"Build the prompt with --prompt_format, {or_ignore(key)}"
        )
    if question.count("\n") >= len(choices) and all(choice in question for choice in choices):
        return ""
    lettered = list(zip(string.ascii_uppercase, choices, strict=False))
    if all(re.match(rf"\(?{letter}[.):]", choice) for letter, choice in lettered):
        return "".join(f"\n{choice}" for choice in choices)
    return "".join(f"\n{letter}. {choice}" for letter, choice in lettered)


def _add_reasoning(row: Conversation, cells: Cells) -> None:
    """It belongs to the last answer, unless that holds it already."""
    if "reasoning" not in cells.untaken:
        return
    key, value = cells.take("reasoning")
    if flag_of(value) is not None:
        raise UserError(f"the column {key!r} is a switch, not the text of a reasoning. Rename it, {or_ignore(key)}")
    text = lines_of(value, key) or ""
    if row.answers and text.strip() not in (answer := row.messages[row.answers[-1]])["content"]:
        answer.setdefault("reasoning_content", text)


def _history(value: Any) -> list[Message]:
    rounds = structure(value, "history") or []
    if isinstance(rounds, list) and all(isinstance(entry, dict) for entry in rounds):
        return rounds
    if not isinstance(rounds, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in rounds):
        raise UserError("'history' must be a list of [prompt, answer] pairs, or of messages.")
    pairs = (zip(("user", "assistant"), pair, strict=True) for pair in rounds)
    return [message(role, text) for pair in pairs for role, text in pair]
