"""The ChatGLM modes, token for token as the published models and their fine-tuning scripts have them."""

from abc import abstractmethod
from collections.abc import Iterator
from typing import Any

from zerotune.config.data_options import Mode
from zerotune.data.reading.json_text import as_json
from zerotune.data.rows import Conversation, Message
from zerotune.data.templates.base import Template, Turn, distinct
from zerotune.data.templates.plain import RawTemplate, joined_exchanges
from zerotune.data.templates.rewriting import exchanges, reasoning_as_text, tools_as_text, with_system_text

ROLE_TOKENS = {"system": "<|system|>", "user": "<|user|>", "assistant": "<|assistant|>", "tool": "<|observation|>"}


class ChatGLMTemplate(Template):
    splits_special_tokens = True

    def __init__(self, tokenizer: Any) -> None:
        super().__init__(tokenizer)
        self.marks = tokenizer.convert_tokens_to_ids(["[gMASK]", "<sop>"])
        self.stop_ids = self.stop_after_cut = [tokenizer.eos_token_id]


class RawChatGLMTemplate(RawTemplate, ChatGLMTemplate):
    counts_leading_tokens = False


class RoundsTemplate(ChatGLMTemplate):
    """Versions 1 and 2 write earlier rounds into the prompt's text, so each answer has a sequence of its own."""

    gap: str

    def texts(self, conversation: Conversation) -> Iterator[tuple[str, str]]:
        (first, *rest), answers, *_ = conversation = tools_as_text(conversation)
        so_far = ""
        if first["role"] == "system":
            so_far, conversation = first["content"] + self.gap, Conversation(rest, [place - 1 for place in answers])
        for earlier, (question, answer, is_learnt) in enumerate(exchanges(conversation)):
            if is_learnt:
                yield so_far + self._round(self.number(earlier) or 1, question), answer
            so_far += self._round(self.number(earlier), question) + answer + self.gap

    def _round(self, number: int, question: str) -> str:
        is_wrapped = question.startswith("[Round ") and question.endswith(f"{self.gap}答：")
        return question if is_wrapped else f"[Round {number}]{self.gap}问：{question}{self.gap}答："

    @abstractmethod
    def number(self, earlier_rounds: int) -> int: ...


class ChatGLM1Template(RoundsTemplate):
    mode: Mode = "glm"
    gap = "\n"
    cue_length = 3
    labelled_prompt_tokens = 1  # <sop>

    def number(self, earlier_rounds: int) -> int:
        return earlier_rounds

    def turns(self, conversation: Conversation) -> Iterator[Turn]:
        for prompt, answer in self.texts(conversation):
            yield Turn(self.encode(prompt), self.encode(answer) + self.stop_ids, restarts=True, tail=self.marks)


class RawChatGLM1Template(ChatGLM1Template):
    mode = "raw"
    cue_length = RawTemplate.cue_length

    def texts(self, conversation: Conversation) -> Iterator[tuple[str, str]]:
        return joined_exchanges(conversation)


class ChatGLM2Template(RoundsTemplate):
    mode = "glm2"
    gap = "\n\n"
    cue_length = 4

    def number(self, earlier_rounds: int) -> int:
        return earlier_rounds + 1

    def turns(self, conversation: Conversation) -> Iterator[Turn]:
        for prompt, answer in self.texts(conversation):
            yield Turn(self.encode(prompt), self.encode(answer) + self.stop_ids, restarts=True, head=self.marks)


class RolesTemplate(ChatGLMTemplate):
    """From version 3 on, a role's token opens each message. So it is also what ends the answer before it."""

    def __init__(self, tokenizer: Any) -> None:
        super().__init__(tokenizer)
        self.roles = {role: tokenizer.convert_tokens_to_ids(token) for role, token in ROLE_TOKENS.items()}
        self.stop_ids = distinct([tokenizer.eos_token_id, self.roles["user"], self.roles["tool"]])

    @abstractmethod
    def describe_tools(self, conversation: Conversation, functions: list[dict[str, Any]]) -> Conversation: ...

    @abstractmethod
    def write_arguments(self, arguments: dict[str, Any]) -> str: ...

    def turns(self, conversation: Conversation) -> Iterator[Turn]:
        if conversation.tools:
            conversation = self.describe_tools(conversation, [tool["function"] for tool in conversation.tools])
        messages, learnt = reasoning_as_text(conversation).messages, set(conversation.answers)
        head, prompt, is_opened = self.marks, list[int](), False
        for place, turn in enumerate(messages):
            opening = [] if is_opened else [self.roles[turn["role"]]]
            is_opened = place in learnt
            if place not in learnt:
                prompt += opening + self._body(turn)
                continue
            if place + 1 < len(messages):
                stop = [self.roles[messages[place + 1]["role"]]]
            else:
                stop = [self.roles["tool"]] if "tool_calls" in turn else list(self.stop_after_cut)
            yield Turn(prompt, self._body(turn) + stop, bool(head), head, opening)
            head, prompt = [], []

    def _body(self, turn: Message) -> list[int]:
        """A tool call is a message of its own, with the function's name before the line break."""
        calls = [call["function"] for call in turn.get("tool_calls", ())]
        parts = [("", turn["content"])] if turn["content"] or not calls else []
        parts += [(call["name"], self.write_arguments(call["arguments"])) for call in calls]
        ids = []
        for name, content in parts:
            ids += [self.roles["assistant"], *self.encode(f"{name}\n"), *self.encode(content)]
        return ids[1:]


class ChatGLM3Template(RolesTemplate):
    mode = "glm3"
    spare_tokens = 3

    def describe_tools(self, conversation: Conversation, functions: list[dict[str, Any]]) -> Conversation:
        usual = "Answer the following questions as best as you can. You have access to the following tools:"
        return with_system_text(conversation, "\n" + as_json(functions, indent=4), usual)

    def write_arguments(self, arguments: dict[str, Any]) -> str:
        return f"```python\ntool_call({', '.join(f'{name}={value!r}' for name, value in arguments.items())})\n```"


class GLM4Template(RolesTemplate):
    mode = "glm4"

    def __init__(self, tokenizer: Any) -> None:
        super().__init__(tokenizer)
        self.stop_after_cut = [self.roles["user"]]

    def describe_tools(self, conversation: Conversation, functions: list[dict[str, Any]]) -> Conversation:
        advice = "在调用上述函数时，请使用 Json 格式表示调用的参数。"
        entries = (f"\n\n## {function['name']}\n\n{as_json(function, indent=4)}\n{advice}" for function in functions)
        return with_system_text(conversation, "\n\n# 可用工具" + "".join(entries))

    def write_arguments(self, arguments: dict[str, Any]) -> str:
        return as_json(arguments)


CHATGLM_TEMPLATES: dict[str, type[ChatGLMTemplate]] = {
    "glm": ChatGLM1Template,
    "glm2": ChatGLM2Template,
    "glm3": ChatGLM3Template,
    "glm4": GLM4Template,
}
