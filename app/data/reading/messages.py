"""Conversations in OpenAI's and ShareGPT's form, brought into the one that chat templates take."""

import json
from typing import Any

from zerotune.data.reading.cells import by_normal_key, normal, text_of
from zerotune.data.reading.json_text import structure, with_numbers
from zerotune.data.rows import Conversation, Message, message
from zerotune.errors import UserError, suggestion

MAX_MESSAGES = 2000
ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot"), "assistant"),
    **dict.fromkeys(("function_call", "tool_call"), "call"),
    **dict.fromkeys(("tool", "observation", "function", "tool_response", "ipython"), "tool"),
}
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")


def read_conversation(entries: Any, key: str, system: str | None = None, tools: Any = None) -> Conversation:
    """`system` is for a conversation that opens without a system turn."""
    if not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
        raise UserError(f"{key!r} must be a list of messages, each with role and content (or from and value).")
    if len(entries) > MAX_MESSAGES:
        raise UserError(f"{key!r} has {len(entries):,} messages, and the limit is {MAX_MESSAGES:,}. Split it.")
    turns = [by_normal_key(entry) for entry in entries]
    messages = [_message(turn) for turn in turns]
    _link_results_to_calls(messages)
    added = [message("system", system)] if system and not (messages and messages[0]["role"] == "system") else []
    answers = [  # A greeting that opens the conversation answers nothing.
        place
        for place, (turn, found) in enumerate(zip(turns, messages, strict=True), len(added))
        if found["role"] == "assistant" and place > len(added) and _is_learnt(turn, found)
    ]
    return Conversation(added + messages, answers, _tools(tools))


def _is_learnt(turn: dict[str, Any], found: Message) -> bool:
    has_answer = "tool_calls" in found or any(turn.get(key) is not None for key in ("content", "value"))
    return has_answer and turn.get("weight") not in (0, "0.0")


def _message(turn: dict[str, Any]) -> Message:
    speaker = turn.get("role") or turn.get("from")
    if not isinstance(speaker, str) or not turn.keys() & {"content", "value", "tool_calls", "function_call"}:
        raise UserError(f"a message has the keys {', '.join(turn)}. It needs role and content, or from and value.")
    if (role := ROLES.get(normal(speaker))) is None:
        hint = suggestion(speaker, ROLES) or " Use system, user, assistant or tool."
        raise UserError(f"a message has the unknown role {speaker!r}.{hint}")
    content = turn.get("value") if turn.get("content") is None else turn["content"]
    if role == "call":
        return message("assistant", "") | {"tool_calls": _calls(content, speaker)}
    found = message(role, _content(content, role))
    if calls := turn.get("tool_calls") or turn.get("function_call"):
        found["tool_calls"] = _calls(calls, "tool_calls")
    for key in ("name", "tool_call_id", *REASONING_KEYS):
        if turn.get(key):
            found["reasoning_content" if key in REASONING_KEYS else key] = text_of(turn[key], key)
    return found


def _content(content: Any, role: str) -> str:
    if isinstance(content, list) and all(isinstance(part, dict) and "text" in part for part in content):
        if all(part.get("type", "text").endswith("text") for part in content):
            return "".join(text_of(part["text"], "text") or "" for part in content)
    elif not isinstance(content, list | dict):
        return text_of(content, "content") or ""
    if role == "tool":
        return as_json(with_numbers(content))
    raise UserError("a message's content is neither text nor a list of text parts. Only text is trained on.")


def _objects(value: Any, key: str) -> list[tuple[dict[str, Any], dict[str, Any]]]:
    """Each tool or call in `value`, with its function: bare, or wrapped as OpenAI does."""
    value = with_numbers(structure(value, key)) or []
    text_of(as_json(value), key)
    found = []
    for entry in value if isinstance(value, list) else [value]:
        entry = with_numbers(structure(entry, key))
        function = (entry.get("function") or entry) if isinstance(entry, dict) else None
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise UserError(f"each entry of {key!r} must be an object with the function's name. Mend it.")
        found.append((entry, function))
    return found


def _calls(value: Any, key: str) -> list[dict[str, Any]]:
    calls = []
    for entry, function in _objects(value, key):
        arguments = with_numbers(structure(function.get("arguments", function.get("parameters")), "arguments")) or {}
        if not isinstance(arguments, dict):
            raise UserError(f"the arguments of {function['name']!r} must be an object. Name each of them.")
        call = {"name": function["name"], "arguments": arguments}
        calls.append({"id": entry.get("id"), "type": "function", "function": call})
    if not calls:
        raise UserError(f"{key!r} holds no call. Add one, or remove the message.")
    return calls


def _tools(value: Any) -> list[dict[str, Any]] | None:
    if not value:
        return None
    found = _objects(value, "tools")
    return [{"type": "function", "function": tool} if entry is tool else entry for entry, tool in found] or None


def _link_results_to_calls(messages: list[Message]) -> None:
    """Some templates need the ids and names that ShareGPT leaves out. Mistral's wants nine characters."""
    count, unanswered = 0, iter(())
    for found in messages:
        if calls := found.get("tool_calls"):
            for count, call in enumerate(calls, count + 1):  # noqa: B020
                call["id"] = call["id"] or f"call{count:05}"
            unanswered = iter(calls)
        elif found["role"] == "tool" and "tool_call_id" not in found and (call := next(unanswered, None)):
            found["tool_call_id"] = call["id"]
            found.setdefault("name", call["function"]["name"])


def as_json(value: Any, indent: int | None = None) -> str:
    return json.dumps(value, ensure_ascii=False, indent=indent)


def plain_text(found: Message) -> str:
    """The content, and each tool call as a line of JSON."""
    if "tool_calls" not in found:
        return found["content"]
    return "\n".join(filter(None, [found["content"], *(as_json(call["function"]) for call in found["tool_calls"])]))
