"""A tokenizer's chat template, and what it can express. That is found by trying it on made-up messages."""

import datetime
import re
from collections.abc import Callable
from typing import Any

from zerotune.data.reading.messages import as_json, read_conversation
from zerotune.data.rows import Conversation, Message, message
from zerotune.data.templates import rewriting
from zerotune.errors import UserError

QUESTION, ANSWER = message("user", "QUESTION"), message("assistant", "ANSWER")
TOOL_USE = read_conversation(
    [
        QUESTION,
        {"role": "assistant", "tool_calls": [{"name": "FUNCTION", "arguments": {"KEY": "VALUE"}}]},
        message("tool", "RESULT"),
    ],
    "messages",
    tools=[
        {
            "name": "FUNCTION",
            "description": "PURPOSE",
            "parameters": {"type": "object", "properties": {"KEY": {"type": "string", "description": "A word."}}},
        }
    ],
)
# A template that tells today's date would make other tokens on the day a run resumes.
TODAY = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
FIXED_DATE = datetime.datetime(2024, 7, 26)


class Dialect:
    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        try:
            sources = [tokenizer.get_chat_template(tools=tools) for tools in (None, TOOL_USE.tools)]
        except ValueError:
            raise UserError("--mode chat needs a chat template, and this tokenizer has none. Use --mode raw.") from None
        self.sources = [TODAY.sub(lambda call: repr(FIXED_DATE.strftime(call[2])), source) for source in sources]
        self.special_tokens = dict(tokenizer.special_tokens_map)
        self.rewrites: list[Callable[[Conversation], Conversation]] = []
        self._find_rewrites()

    def render(self, messages: list[Message], tools: Any = None, generation: bool = False) -> str:
        from transformers.utils.chat_template_utils import render_jinja_template

        try:
            texts, _ = render_jinja_template(
                [messages],
                tools=tools,
                chat_template=self.sources[bool(tools)],
                add_generation_prompt=generation,
                **self.special_tokens,
            )
        except Exception as error:  # A template is a program, and can fail as any does.
            raise UserError(f"the model's chat template refuses these messages: {error}") from None
        return texts[0]

    def adapt(self, conversation: Conversation) -> Conversation:
        for rewrite in self.rewrites:
            conversation = rewrite(conversation)
        return conversation

    def trial(self, messages: list[Message], tools: Any = None) -> str:
        """The rendering, or nothing if the template refuses."""
        try:
            messages, _, tools = self.adapt(Conversation(messages, [], tools))
            return self.render(messages, tools)
        except UserError:
            return ""

    def _find_rewrites(self) -> None:
        if "ANSWER" not in self.render([QUESTION, ANSWER]):
            raise UserError("The model's chat template leaves out the assistant's text. Use --mode raw.")
        if "PURPOSE" not in self.trial([QUESTION], TOOL_USE.tools):
            self.rewrites.append(rewriting.tools_as_text)
        if "SYSTEM" not in self.trial([message("system", "SYSTEM"), QUESTION]):
            self.rewrites.append(rewriting.system_from_user)
        if "VALUE" not in self.trial(TOOL_USE.messages[:2], TOOL_USE.tools):
            self.rewrites.append(_arguments_as_json)
        if "VALUE" not in self.trial(TOOL_USE.messages[:2], TOOL_USE.tools):
            self.rewrites[-1] = rewriting.calls_as_text
        if "RESULT" not in self.trial(TOOL_USE.messages, TOOL_USE.tools):
            self.rewrites.append(rewriting.results_from_user)


def _arguments_as_json(conversation: Conversation) -> Conversation:
    def written(call: dict[str, Any]) -> dict[str, Any]:
        return call | {"function": call["function"] | {"arguments": as_json(call["function"]["arguments"])}}

    messages = [
        turn | {"tool_calls": list(map(written, turn["tool_calls"]))} if "tool_calls" in turn else turn
        for turn in conversation.messages
    ]
    return conversation._replace(messages=messages)
