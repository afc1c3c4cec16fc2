"""Whether a rendering holds all that a message says. A template may lay it out anew, but must not leave a part out."""

import json
import re
from collections.abc import Iterator
from typing import Any

from zerotune.data.rows import Message

WORD = re.compile(r"\w+")


def missing_part(text: str, turn: Message) -> str | None:
    if not holds(text, turn["content"]):
        return "text"
    if "reasoning_content" in turn and not holds(text, turn["reasoning_content"]):
        return "reasoning"
    if "tool_calls" not in turn:
        return None
    calls = [call["function"] for call in turn["tool_calls"]]
    names = [call["name"] for call in calls]
    if any(text.count(name) < names.count(name) for name in names):
        return "tool calls"
    return None if all(holds(text, leaf) for call in calls for leaf in _leaves(call["arguments"])) else "tool calls"


def holds(text: str, part: str) -> bool:
    if (part := part.strip()) in text:
        return True
    escaped = (json.dumps(part, ensure_ascii=False), json.dumps(part), repr(part))
    if any(form[1:-1] in text for form in escaped):
        return True
    words = set(WORD.findall(text.replace("\\n", " ")))
    return bool(own := WORD.findall(part.replace("\\n", " "))) and words.issuperset(own)


def _leaves(value: Any) -> Iterator[str]:
    """Booleans and nulls have too many spellings to look for."""
    if isinstance(value, dict):
        yield from value
    if isinstance(value, dict | list):
        for member in value.values() if isinstance(value, dict) else value:
            yield from _leaves(member)
    elif value is not None and not isinstance(value, bool):
        yield str(value)
