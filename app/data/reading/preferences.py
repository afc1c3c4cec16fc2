"""Rows with a better and a worse answer to one prompt."""

import os
from typing import Any

from zerotune.data.reading.cells import text_of
from zerotune.data.reading.exchanges import ExchangeReader, add_context, without_last_answer, without_system
from zerotune.data.reading.json_text import structure
from zerotune.data.reading.meanings import Cells
from zerotune.data.rows import Conversation, Message, Preference, Row, message
from zerotune.errors import UserError


def read_preference(cells: Cells, reader: ExchangeReader) -> Row:
    sides = [cells.take("chosen"), cells.take("rejected")]
    if "chosen" not in cells.keys and reader.needs_answers:
        return _against_own_answer(*sides[1], cells, reader)
    if any(value in (None, []) for _, value in sides):
        prompt = _prompt_beside(cells, reader)
        return Conversation([], []) if reader.needs_answers or prompt is None else prompt
    (before, chosen), (other, rejected) = (_candidate(key, value, cells, reader) for key, value in sides)
    if before != other:
        raise UserError("'chosen' and 'rejected' differ before their last message. Give both the same prompt.")
    if any(turn["role"] == "user" for turn in before.messages):  # Both hold the whole conversation.
        add_context(before, cells, to_first_turn=True)
        if any(isinstance(cells.values[key], list) for key in cells.filled("prompt")):
            before = _with_system_of(reader.question(cells), before, reader.options.system_prompt)
        return Preference(before, chosen, rejected)
    if without_system(before.messages):
        raise UserError("'chosen' and 'rejected' hold several answers. Move all but the last into the prompt.")
    if prompt := _prompt_beside(cells, reader):
        return Preference(_with_system_of(before, prompt, reader.options.system_prompt), chosen, rejected)
    shared = os.path.commonprefix([chosen["content"], rejected["content"]]).rpartition(" ")[0]
    if not shared or reader.options.mode != "raw":
        raise UserError(
            "the preference row has no prompt. Add a prompt or conversations column, or name yours with "
            "--prompt_key; or, if both texts begin with it, use --mode raw."
        )
    answers = (message("assistant", answer["content"][len(shared) :]) for answer in (chosen, rejected))
    return Preference(before._replace(messages=[*before.messages, message("user", shared)]), *answers)


def _against_own_answer(key: str, value: Any, cells: Cells, reader: ExchangeReader) -> Row:
    """ms-swift's form: an ordinary row, and a worse answer beside it."""
    own = reader.conversation(cells) if cells.filled("conversation") else reader.pair(cells)
    if not (isinstance(own, Conversation) and len(own.messages) - 1 in own.answers):
        return Conversation([], [])
    if value is None:
        return own
    prompt, (before, rejected) = without_last_answer(own), _candidate(key, value, cells, reader)
    if without_system(before.messages) not in ([], without_system(prompt.messages)):
        raise UserError(f"{key!r} differs before its last message. Give both answers the same prompt.")
    return Preference(prompt, own.messages[-1], rejected)


def _prompt_beside(cells: Cells, reader: ExchangeReader) -> Conversation | None:
    """A conversation has the earlier turns, which a prompt beside it may lack. It may end in one of the answers."""
    if cells.filled("conversation"):
        key, entries = cells.take("conversation")
        prompt = without_last_answer(reader.messages(structure(entries, key) or [], key, cells))
        add_context(prompt, cells, to_first_turn=True)
        return prompt if prompt.messages else None
    return None if cells.untaken.isdisjoint({"prompt", "input", "context"}) else reader.question(cells)


def _with_system_of(other: Conversation, prompt: Conversation, default: str | None) -> Conversation:
    """A system turn that only `other` has stands before the prompt too, and beats --system_prompt."""
    usual = message("system", default or "")
    missing = [turn for turn in other.messages if turn["role"] == "system" and turn not in (usual, *prompt.messages)]
    if not missing:
        return prompt
    return prompt._replace(messages=missing + [turn for turn in prompt.messages if turn != usual], answers=[])


def _candidate(key: str, value: Any, cells: Cells, reader: ExchangeReader) -> tuple[Conversation, Message]:
    """Whatever stands before the answer in `value`, and that answer."""
    if not isinstance(value, list | dict):
        value = message("assistant", text_of(value, key) or "")
    found = reader.messages(value if isinstance(value, list) else [value], key, cells)
    if not found.messages or found.messages[-1]["role"] != "assistant":
        raise UserError(f"{key!r} must end in the assistant's answer.")
    return found._replace(messages=found.messages[:-1], answers=[]), found.messages[-1]
