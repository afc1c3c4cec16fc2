"""Conversations in the forms that people keep them in, brought into the one that chat templates take."""

from collections.abc import Collection, Iterator
from typing import Any

from zerotune.data.reading.cells import by_normal_key, flag_of, is_empty, normal, or_ignore, text_of
from zerotune.data.reading.columns import MESSAGE_KEYS, MESSAGE_REFUSALS, PARTS, PLAIN_ROLES, ROLES, ROUND_KEYS
from zerotune.data.reading.json_text import as_json, with_numbers
from zerotune.data.reading.tools import drop_foreign_arguments, link_results_to_calls, read_calls, read_tools
from zerotune.data.rows import Conversation, Message, message
from zerotune.errors import UserError, suggestion

MAX_MESSAGES = 2000
USUAL_KEYS = {("role", "content"), ("from", "value")}

Entry = dict[str, tuple[str, Any]]  # A message as typed: for each meaning, its key and value.


def read_conversation(
    entries: Any,
    key: str,
    system: str | None = None,
    tools: Any = None,
    ignored: Collection[str] = (),
    unused: set[str] | None = None,
) -> Conversation:
    """`system` is for a conversation that opens without a system turn. Keys that mean nothing are added to `unused`."""
    if not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
        raise UserError(
            f"{key!r} must be a list of messages, each with role and content (or from and value). "
            "A list of texts can be joined with --prompt_format or --answer_format."
        )
    if len(entries) > MAX_MESSAGES:
        raise UserError(f"{key!r} has {len(entries):,} messages, and the limit is {MAX_MESSAGES:,}. Split it.")
    listed = read_tools(tools)
    if messages := _plain_messages(entries):
        learnt = [turn["role"] == "assistant" for turn in messages]
    else:
        messages, learnt = _any_messages(_by_meaning(entries, ignored, set() if unused is None else unused), listed)
    added = [message("system", system)] if system and not (messages and messages[0]["role"] == "system") else []
    # A greeting that opens the conversation answers nothing.
    answers = [place + len(added) for place in range(1, len(messages)) if learnt[place]]
    return Conversation(added + messages, answers, listed or None)


def _plain_messages(entries: list[dict[str, Any]]) -> list[Message]:
    """The quick way, for the usual conversation whose messages have only a role and a text. Else nothing."""
    messages = []
    for entry in entries:
        if tuple(entry) not in USUAL_KEYS:
            return []
        role, content = entry.values()
        if not (isinstance(content, str) and isinstance(role, str) and role in PLAIN_ROLES):
            return []
        messages.append({"role": PLAIN_ROLES[role], "content": text_of(content, "content")})
    return messages


def _any_messages(entries: Iterator[Entry], tools: list[dict[str, Any]]) -> tuple[list[Message], list[bool]]:
    """The messages, and whether each is learnt. Tools that they list are added to `tools`."""
    messages: list[Message] = []
    learnt: list[bool] = []
    for entry in entries:
        found = _message(entry)
        is_learnt = _is_learnt(entry, found)
        if "tools" in entry:
            tools += [tool for tool in read_tools(entry["tools"][1]) if tool not in tools]
        if "tool_calls" in found and messages and messages[-1]["role"] == "assistant":
            if is_learnt != learnt[-1] and (messages[-1]["content"] or "tool_calls" in messages[-1]):
                raise UserError("a tool call and the message before it are one turn. Give both the same loss flag.")
            messages[-1], learnt[-1] = _joined(messages[-1], found), is_learnt
        else:
            messages.append(found)
            learnt.append(is_learnt)
    link_results_to_calls(messages)
    drop_foreign_arguments(messages, tools)
    return messages, learnt


def is_message(value: Any) -> bool:
    return isinstance(value, dict) and any(MESSAGE_KEYS.get(key) == "role" for key in value)


def _by_meaning(entries: list[dict[str, Any]], ignored: Collection[str], unused: set[str]) -> Iterator[Entry]:
    for typed in entries:
        if (keys := tuple(typed)) in USUAL_KEYS and typed[keys[0]] is not None:
            yield {"role": (keys[0], typed[keys[0]]), "content": (keys[1], typed[keys[1]])}
        else:
            for values in _messages_in(by_normal_key(typed)):
                yield _entry(values, ignored, unused)


def _messages_in(values: dict[str, Any]) -> list[dict[str, Any]]:
    """A round's other keys, such as a loss flag, are those of its last message."""
    speakers = {key: ROUND_KEYS[key] for key in values if key in ROUND_KEYS and values[key] is not None}
    if is_message(values) or not speakers:
        return [values]
    roles = ("system", "user", "assistant")
    messages = [message(role, values[key]) for role in roles for key in speakers if speakers[key] == role]
    others = {key: value for key, value in values.items() if key not in ROUND_KEYS}
    return [*messages[:-1], others | messages[-1]]


def _entry(values: dict[str, Any], ignored: Collection[str], unused: set[str]) -> Entry:
    entry: Entry = {}
    for key in filter(values.__contains__, MESSAGE_KEYS):
        meaning = MESSAGE_KEYS[key]
        is_wanted = values[key] is not None and (key not in ignored or meaning in ("role", "content"))
        if is_wanted and (meaning not in entry or is_empty(entry[meaning][1])):
            entry[meaning] = (key, values[key])
    others = [key for key, value in values.items() if key not in MESSAGE_KEYS and value is not None]
    has_content = any(MESSAGE_KEYS.get(key) in ("content", "calls") for key in values)
    if "role" not in entry or (others and not has_content):
        raise UserError(f"a message has the keys {', '.join(values)}. It needs role and content, or from and value.")
    for meaning, (key, value) in entry.items():
        if meaning in MESSAGE_REFUSALS and not is_empty(value):
            raise UserError(f"a message's key {key!r} {MESSAGE_REFUSALS[meaning]}, {or_ignore(key)}")
    unused.update(f"{key} (in messages)" for key in (*others, *filter(values.__contains__, ignored)))
    return entry


def _message(entry: Entry) -> Message:
    speaker, content = entry["role"][1], entry.get("content", ("", None))[1]
    if (role := ROLES.get(normal(str(speaker)))) is None:
        hint = suggestion(str(speaker), ROLES) or " Use system, user, assistant or tool."
        raise UserError(f"a message has the unknown role {speaker!r}.{hint}")
    if role == "call":
        found = message("assistant", "") | {"tool_calls": read_calls(content, speaker)}
    elif isinstance(content, list) and all(_is_part(part) for part in content):
        found = _from_parts(role, content)
    elif not isinstance(content, list | dict):
        found = message(role, text_of(content, "content") or "")
    elif role == "tool":
        found = message(role, as_json(with_numbers(content)))
    else:
        raise UserError("a message's content is neither text nor a list of text parts. Only text is trained on.")
    if len(entry) == 2 and "content" in entry:
        return found
    if calls := entry.get("calls", ("", None))[1]:
        found["tool_calls"] = read_calls(calls, "tool_calls")
    for meaning, name in (("name", "name"), ("call id", "tool_call_id"), ("reasoning", "reasoning_content")):
        if meaning in entry and entry[meaning][1]:
            found[name] = text_of(entry[meaning][1], entry[meaning][0])
    return found


def _is_part(part: Any) -> bool:
    if not isinstance(part, dict) or any(MESSAGE_KEYS.get(key) == "media" and part[key] for key in part):
        return False
    return str(part.get("type") or "text") in PARTS and _text_in(part) is not None


def _text_in(part: dict[str, Any]) -> Any:
    return next((part[key] for key in ("text", "value", "thinking") if part.get(key) is not None), None)


def _from_parts(role: str, parts: list[dict[str, Any]]) -> Message:
    found = message(role, "")
    for part in parts:
        if any(MESSAGE_KEYS.get(key) == "is learnt" and flag_of(value) is False for key, value in part.items()):
            raise UserError(f"a flag in a message's content {MESSAGE_REFUSALS['partial mask']}.")
        meaning = PARTS[part.get("type") or "text"]
        if meaning == "calls":
            found["tool_calls"] = found.get("tool_calls", []) + read_calls(_text_in(part), "tool_call")
        elif text := text_of(_text_in(part), "text"):
            key = "content" if meaning == "content" else "reasoning_content"
            found[key] = found.get(key, "") + text
    return found


def _is_learnt(entry: Entry, found: Message) -> bool:
    has_answer = "tool_calls" in found or entry.get("content", ("", None))[1] is not None
    for meaning in ("is learnt", "is masked"):
        if meaning not in entry or is_empty(entry[meaning][1]):
            continue
        key, value = entry[meaning]
        if (flag := flag_of(value)) is None:
            raise UserError(
                f"a message's {key!r} is {str(value)[:40]!r}, and a turn is learnt fully or not at all. "
                f"Make it 1 or 0, {or_ignore(key)}"
            )
        if flag == (meaning == "is masked"):
            return False
        if found["role"] != "assistant" and meaning == "is learnt" and key != "weight":  # A weight of 1 is the default.
            raise UserError(
                f"{key!r} asks to learn a {found['role']} message, and only the assistant's are learnt. "
                f"Make it 0 there, {or_ignore(key)}"
            )
    return has_answer and found["role"] == "assistant"


def _joined(first: Message, second: Message) -> Message:
    """Some formats give each call a message of its own. As turns, they would teach the model to stop between them."""
    joined = first | second | {"tool_calls": first.get("tool_calls", []) + second["tool_calls"]}
    for key in first.keys() & second.keys() & {"content", "reasoning_content"}:
        joined[key] = "\n".join(filter(None, [first[key], second[key]]))
    return joined


def plain_text(found: Message) -> str:
    """The content, and each tool call as a line of JSON."""
    if "tool_calls" not in found:
        return found["content"]
    return "\n".join(filter(None, [found["content"], *(as_json(call["function"]) for call in found["tool_calls"])]))
