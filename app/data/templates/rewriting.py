"""Plain forms of what a mode has no place for, so that nothing in a conversation is lost."""

from zerotune.data.reading.json_text import as_json
from zerotune.data.reading.messages import plain_text
from zerotune.data.reading.tools import call_id
from zerotune.data.rows import Conversation, Message, message

THINK_OPENING, THINK_CLOSING = "<think>\n", "\n</think>\n\n"
TOOLS_HEADING = "You can call these tools. To call one, answer with JSON that holds its name and arguments."


def with_system_text(conversation: Conversation, text: str, default: str = "") -> Conversation:
    """Appends `text` to the system turn, or to `default` in a new one. The text replaces the tools."""
    messages, answers = conversation.messages, conversation.answers
    if messages[0]["role"] == "system":
        return Conversation([message("system", messages[0]["content"] + text), *messages[1:]], answers)
    return Conversation([message("system", (default + text).lstrip()), *messages], [place + 1 for place in answers])


def tools_as_text(conversation: Conversation) -> Conversation:
    if not conversation.tools:
        return conversation
    lines = [TOOLS_HEADING, *(as_json(tool["function"]) for tool in conversation.tools)]
    return with_system_text(conversation, "\n\n" + "\n".join(lines))


def calls_as_text(conversation: Conversation) -> Conversation:
    if not any("tool_calls" in turn for turn in conversation.messages):
        return conversation
    messages = [
        without(turn, "tool_calls") | {"content": plain_text(turn)} if "tool_calls" in turn else turn
        for turn in conversation.messages
    ]
    return conversation._replace(messages=messages)


def reasoning_as_text(conversation: Conversation) -> Conversation:
    messages = [
        turn | {"content": THINK_OPENING + turn["reasoning_content"] + THINK_CLOSING + turn["content"]}
        if "reasoning_content" in turn
        else turn
        for turn in conversation.messages
    ]
    return conversation._replace(messages=messages)


def without(turn: Message, *keys: str) -> Message:
    return {key: value for key, value in turn.items() if key not in keys}


def with_plain_ids(conversation: Conversation) -> Conversation:
    """An id only links a result to its call, so any other does as well."""
    ids: dict[str, str] = {}

    def plain(typed: object) -> str:
        fresh = call_id(len(ids) + 1)
        is_plain = isinstance(typed, str) and typed.isalnum() and len(typed) == len(fresh)
        return ids.setdefault(str(typed), str(typed) if is_plain else fresh)

    messages = []
    for turn in conversation.messages:
        if "tool_calls" in turn:
            turn = turn | {"tool_calls": [call | {"id": plain(call["id"])} for call in turn["tool_calls"]]}
        messages.append(turn | {"tool_call_id": plain(turn["tool_call_id"])} if "tool_call_id" in turn else turn)
    return conversation._replace(messages=messages)


def one_call_a_turn(conversation: Conversation) -> Conversation:
    """Calls made at once become turns of their own, each followed by its result. Without results, they stay."""
    typed, messages, answers, place = conversation.messages, list[Message](), [], 0
    while place < len(typed):
        turn, is_learnt = typed[place], place in conversation.answers
        calls = turn.get("tool_calls", [])
        results = {result.get("tool_call_id"): result for result in typed[place + 1 : place + 1 + len(calls)]}
        if len(calls) > 1 and len(results) == len(calls) and all(call["id"] in results for call in calls):
            for call in calls:
                answers += [len(messages)] if is_learnt else []
                messages += [turn | {"tool_calls": [call]}, results[call["id"]]]
                turn = message("assistant", "") | {"is_further_call": True}
            place += len(calls)
        else:
            answers += [len(messages)] if is_learnt else []
            messages.append(turn)
        place += 1
    return conversation._replace(messages=messages, answers=answers)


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
    (first, *rest), answers, tools, _ = conversation
    if first["role"] != "system":
        return conversation
    if not rest or rest[0]["role"] != "user":
        return Conversation([message("user", first["content"]), *rest], answers, tools)
    joined = message("user", f"{first['content']}\n{rest[0]['content']}")
    return Conversation([joined, *rest[1:]], [place - 1 for place in answers], tools)


def exchanges(conversation: Conversation) -> list[tuple[str, str, bool]]:
    """For modes without roles: each answer, the text since the one before, and whether it is learnt."""
    messages, answers, *_ = reasoning_as_text(calls_as_text(tools_as_text(conversation)))
    found, asked, learnt = [], list[str](), set(answers)
    for place, turn in enumerate(messages):
        if turn["role"] == "assistant":
            found.append(("\n".join(asked), turn["content"], place in learnt))
            asked = []
        else:
            asked.append(turn["content"])
    return found
