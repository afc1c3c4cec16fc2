"""What is odd about a row that is kept all the same. The summary counts each kind."""

import re
from typing import Any

from zerotune.data.rows import Conversation, Message, Preference, Row, Text

ODDITIES = {
    "empty_answers": "with an empty answer",
    "empty_prompts": "with an empty prompt",
    "special_names": "with a special token's name in the text",
}


def special_names_in(tokenizer: Any | None) -> re.Pattern[str] | None:
    added = tokenizer.added_tokens_decoder.values() if tokenizer else ()
    names = [re.escape(token.content) for token in added if token.special and token.content.strip()]
    return re.compile("|".join(names)) if names else None


def oddities_of(row: Row | None, special_names: re.Pattern[str] | None) -> list[str]:
    messages: list[Message] = []
    answers: list[Message] = []
    if isinstance(row, Preference):
        messages, answers = [*row.prompt.messages, row.chosen, row.rejected], [row.chosen, row.rejected]
    elif isinstance(row, Conversation):
        messages, answers = row.messages, [row.messages[place] for place in row.answers]
    texts = [row.text] if isinstance(row, Text) else [turn["content"] for turn in messages]
    found = []
    if any(not answer["content"].strip() and "tool_calls" not in answer for answer in answers):
        found.append("empty_answers")
    if any(turn["role"] == "user" and not turn["content"].strip() for turn in messages):
        found.append("empty_prompts")
    if special_names and any(map(special_names.search, texts)):
        found.append("special_names")
    return found
