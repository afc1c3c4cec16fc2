"""Plain forms of what a mode has no place for, so that nothing in a conversation is lost."""

from zerotune.data.reading.messages import as_json, plain_text
from zerotune.data.rows import Conversation, Message, message

TOOLS_HEADING = "You can call these tools. To call one, answer with JSON that holds its name and arguments."


def with_system_text(conversation: Conversation, text: str, default: str = "") -> Conversation:
    """Appends `text` to the system turn, or to `default` in a new one. The text replaces the tools."""
    messages, answers, _ = conversation
    if messages[0]["role"] == "system":
        return Conversation([message("system", messages[0]["content"] + text), *messages[1:]], answers)
    return Conversation([message("system", (default + text).lstrip()), *messages], [place + 1 for place in answers])


def tools_as_text(conversation: Conversation) -> Conversation:
    if not conversation.tools:
        return conversation
    lines = [TOOLS_HEADING, *(as_json(tool["function"]) for tool in conversation.tools)]
    return with_system_text(conversation, "\n\n" + "\n".join(lines))


def calls_as_text(conversation: Conversation) -> Conversation:
    messages = [message(m["role"], plain_text(m)) if "tool_calls" in m else m for m in conversation.messages]
    return conversation._replace(messages=messages)


def results_from_user(conversation: Conversation) -> Conversation:
    """Results that follow each other become one message, since many templates insist that roles alternate."""
    messages, places, follows_result = list[Message](), {}, False
    for place, turn in enumerate(conversation.messages):
        is_result = turn["role"] == "tool"
        if follows_result and turn["role"] in ("tool", "user"):
            messages[-1] = message("user", f"{messages[-1]['content']}\n{turn['content']}")
        else:
            places[place] = len(messages)
            messages.append(message("user", turn["content"]) if is_result else turn)
        follows_result = is_result
    return Conversation(messages, [places[place] for place in conversation.answers], conversation.tools)


def system_from_user(conversation: Conversation) -> Conversation:
    (first, *rest), answers, tools = conversation
    if first["role"] != "system":
        return conversation
    if rest[0]["role"] != "user":
        return Conversation([message("user", first["content"]), *rest], answers, tools)
    joined = message("user", f"{first['content']}\n{rest[0]['content']}")
    return Conversation([joined, *rest[1:]], [place - 1 for place in answers], tools)


def exchanges(conversation: Conversation) -> list[tuple[str, str, bool]]:
    """For modes without roles: each answer, the text since the one before, and whether it is learnt."""
    messages, answers, _ = calls_as_text(tools_as_text(conversation))
    found, asked, learnt = [], list[str](), set(answers)
    for place, turn in enumerate(messages):
        if turn["role"] == "assistant":
            found.append(("\n".join(asked), turn["content"], place in learnt))
            asked = []
        else:
            asked.append(turn["content"])
    return found
