"""A tokenizer's chat template, and what it can express. That is found by trying it on made-up messages."""

import datetime
import functools
import re
from collections.abc import Callable
from typing import Any

import jinja2

from zerotune.data.reading.json_text import as_json
from zerotune.data.reading.messages import read_conversation
from zerotune.data.rows import Conversation, Message, message
from zerotune.data.templates import rewriting
from zerotune.errors import UserError

QUESTION, ANSWER = message("user", "QUESTION"), message("assistant", "ANSWER")
THOUGHT = {"reasoning_content": "THOUGHT"}


def _tool_use(*values: str, call_id: str | None = None) -> Conversation:
    calls = [{"id": call_id, "name": "FUNCTION", "arguments": {"KEY": value}} for value in values]
    schema = {"type": "object", "properties": {"KEY": {"type": "string", "description": "A word."}}}
    messages = [QUESTION, {"role": "assistant", "tool_calls": calls}, *(message("tool", "RESULT") for _ in values)]
    tools = [{"name": "FUNCTION", "description": "PURPOSE", "parameters": schema}]
    return read_conversation(messages, "messages", tools=tools)


TOOL_USE = _tool_use("VALUE")
CALL = TOOL_USE.messages[1]
OTHER_REASONING_KEYS = ("thinking", "reasoning", "tool_plan")
# A template that tells today's date would make other tokens on the day a run resumes.
FIXED_DATE = datetime.datetime(2024, 7, 26)

REMEDY = "Mend the row, or choose another template with --chat_template."

Spelling = Callable[[Message], Message]


class Dialect:
    def __init__(self, tokenizer: Any) -> None:
        from transformers.utils.chat_template_utils import render_jinja_template

        self.tokenizer, self._render_jinja = tokenizer, render_jinja_template
        try:
            self.sources = [
                _with_fixed_date(tokenizer.get_chat_template(tools=tools)) for tools in (None, TOOL_USE.tools)
            ]
        except ValueError:
            raise UserError(
                "--mode chat needs a chat template, and this tokenizer has none. Give --chat_template chatml, "
                "or use --mode raw."
            ) from None
        for source in self.sources:
            _compile(source)
        # Each variable costs time in every rendering.
        self.variables = {
            name: text for name, text in tokenizer.special_tokens_map.items() if name in "".join(self.sources)
        }
        # A rewrite changes what a conversation's messages say; a spelling only how the template is handed one.
        self.rewrites: list[Callable[[Conversation], Conversation]] = []
        self.spellings: list[Spelling] = []
        self._learn_text()
        self._learn_tools()
        self.writes_reasoning = self._learn_reasoning()

    def render(
        self, messages: list[Message], tools: Any = None, generation: bool = False, variables: Any = None
    ) -> str:
        for spelling in reversed(self.spellings):
            messages = list(map(spelling, messages))
        try:
            texts, _ = self._render_jinja(
                [messages],
                tools=tools,
                chat_template=self.sources[bool(tools)],
                add_generation_prompt=generation,
                **self.variables | (variables or {}),
            )
        except Exception as error:  # A template is a program, and can fail as any does.
            raise UserError(f"the chat template refuses these messages: {str(error).rstrip('.')}. {REMEDY}") from None
        return str(texts[0])

    def adapt(self, conversation: Conversation) -> Conversation:
        """Its template variables may be lost."""
        for rewrite in self.rewrites:
            conversation = rewrite(conversation)
        return conversation

    def trial(self, messages: list[Message], tools: Any = None, generation: bool = False, variables: Any = None) -> str:
        """The rendering, or nothing if the template refuses."""
        try:
            adapted = self.adapt(Conversation(messages, [], tools))
            return self.render(adapted.messages, adapted.tools, generation, variables)
        except UserError:
            return ""

    def _adopt(self, choices: list[list[Spelling]], word: str, messages: list[Message], tools: Any = None) -> bool:
        """Takes on the first spellings under which the template writes `word`."""
        known = self.spellings
        for spellings in choices:
            self.spellings = known + spellings
            if word in self.trial(messages, tools):
                return True
        self.spellings = known
        return False

    def _learn_text(self) -> None:
        if not self._adopt([[], [_content_as_parts]], "ANSWER", [QUESTION, ANSWER]):
            self.render([QUESTION, ANSWER])  # Its own complaint says more, if it has one.
            raise UserError("The chat template leaves out the assistant's text. Choose another with --chat_template.")
        if "PURPOSE" not in self.trial([QUESTION], TOOL_USE.tools):
            self.rewrites.append(rewriting.tools_as_text)
        if "SYSTEM" not in self.trial([message("system", "SYSTEM"), QUESTION]):
            self.rewrites.append(rewriting.system_from_user)

    def _learn_tools(self) -> None:
        messages, tools = TOOL_USE.messages, TOOL_USE.tools
        choices: list[list[Spelling]] = [[], [_arguments_as_json], [_null_content], [_arguments_as_json, _null_content]]
        known = self.spellings
        writes_calls = self._adopt(choices, "VALUE", [QUESTION, CALL], tools)
        two = self.trial(_tool_use("OTHER", "VALUE").messages[:2], tools)
        if "OTHER" not in two or "VALUE" not in two:
            two = ""
        if not writes_calls or not self._writes_calls_alike(two):
            self.spellings = known
            self.rewrites.append(rewriting.calls_as_text)
        elif not two:
            self.rewrites.append(rewriting.one_call_a_turn)
        if "VALUE" not in self.trial(_tool_use("VALUE", call_id="a").messages[:2], tools):
            self.rewrites.append(rewriting.with_plain_ids)
        if "RESULT" not in self.trial(messages, tools, generation=True):
            self.rewrites.append(rewriting.results_from_user)

    def _writes_calls_alike(self, two: str) -> bool:
        """Some leave a single call unclosed, or a later one unopened. Lengths are compared, since ids differ."""
        one, later = (
            self.trial([*earlier, QUESTION, CALL], TOOL_USE.tools) for earlier in ([], [*TOOL_USE.messages, ANSWER])
        )
        pairs = ((two, "VALUE"), (later, "QUESTION"))
        return all(len(one.rpartition(word)[2]) == len(text.rpartition(word)[2]) for text, word in pairs if text)

    def _learn_reasoning(self) -> bool:
        """Whether an answer's reasoning has a place. Some templates have one only before a tool call."""
        choices: list[list[Spelling]] = [[]]
        choices += [[functools.partial(_reasoning_under, key)] for key in OTHER_REASONING_KEYS]
        if self._adopt(choices, "THOUGHT", [QUESTION, ANSWER | THOUGHT]):
            return True
        self._adopt(choices, "THOUGHT", [QUESTION, CALL | THOUGHT], TOOL_USE.tools)
        return False


def _compile(source: str) -> None:
    """transformers keeps the result, and renders with it."""
    from transformers.utils.chat_template_utils import _compile_jinja_template

    try:
        template = _compile_jinja_template(source)
    except jinja2.TemplateSyntaxError as error:
        raise UserError(
            f"The chat template is not valid Jinja, in line {error.lineno}: {error.message}. Mend it."
        ) from None
    template.globals = dict(template.globals)  # Jinja copies these for each rendering, and a ChainMap slowly.


def _with_fixed_date(source: str) -> str:
    """Shadows `strftime_now` with a macro, since transformers hands a template no functions."""
    if "strftime_now" not in source:
        return source
    codes = sorted({*re.findall(r"%-?[a-zA-Z]", source), "%Y", "%m", "%d"})
    filters = "".join(f" | replace({code!r}, {FIXED_DATE.strftime(code)!r})" for code in codes)
    return f"{{% macro strftime_now(format) %}}{{{{ format{filters} }}}}{{% endmacro %}}\n{source}"


def _content_as_parts(turn: Message) -> Message:
    return turn | {"content": [{"type": "text", "text": turn["content"] or ""}]}


def _null_content(turn: Message) -> Message:
    return turn | {"content": turn["content"] or None} if "tool_calls" in turn else turn


def _arguments_as_json(turn: Message) -> Message:
    def written(call: dict[str, Any]) -> dict[str, Any]:
        return call | {"function": call["function"] | {"arguments": as_json(call["function"]["arguments"])}}

    return turn | {"tool_calls": list(map(written, turn["tool_calls"]))} if "tool_calls" in turn else turn


def _reasoning_under(key: str, turn: Message) -> Message:
    return turn | {key: turn["reasoning_content"]} if "reasoning_content" in turn else turn
