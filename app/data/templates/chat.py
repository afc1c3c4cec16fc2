"""The tokenizer's own template: each answer follows the very prompt that inference gives."""

import functools
from collections.abc import Iterator
from typing import Any

from zerotune.data.rows import Conversation, Message
from zerotune.data.templates.base import Template, Turn, distinct
from zerotune.data.templates.completeness import holds
from zerotune.data.templates.dialect import QUESTION, REMEDY, Dialect
from zerotune.data.templates.endings import answer_ending, call_ending
from zerotune.data.templates.replies import Asked, Replies
from zerotune.data.templates.thinking import typed_block, with_reasoning_apart
from zerotune.errors import UserError


class ChatTemplate(Template):
    mode = "chat"

    def __init__(self, tokenizer: Any) -> None:
        super().__init__(tokenizer)
        self.dialect = Dialect(tokenizer)
        self.replies = Replies(self.dialect)
        self.cue_length = len(self.encode(self.replies.cue))
        start = tokenizer.bos_token or ""
        self.own_start = start if self.dialect.render([QUESTION]).startswith(start) else ""
        self.answer_ending = answer_ending(self.dialect)
        self.call_ending = call_ending(self.dialect, self.answer_ending)
        stops = (self.answer_ending.stop, self.call_ending.stop)
        self.stop_ids = distinct([*tokenizer.convert_tokens_to_ids(list(stops)), tokenizer.eos_token_id])
        self.contexts = {text: self.encode(text) for text in (self.replies.cue, *stops)}

    def turns(self, conversation: Conversation) -> Iterator[Turn]:
        tidied = Conversation(list(map(self._tidied, conversation.messages)), conversation.answers, conversation.tools)
        messages, answers, tools, _ = self.dialect.adapt(tidied)
        thinking = self.replies.thinking
        so_far, stop, checked = "", "", 0
        for place in answers:
            answer, variables = messages[place], conversation.variables
            has_reasoning = "reasoning_content" in answer or typed_block(answer)
            if has_reasoning:
                variables = thinking.switch | (variables or {})
            render = functools.partial(self.dialect.render, tools=tools, variables=variables)
            prompt = render(messages[:place], generation=True)
            _refuse_lost_context(prompt, messages, range(checked, place))
            if has_reasoning and thinking.is_closed_by(prompt):
                raise UserError(f"the chat template closes the reasoning before this answer's can begin. {REMEDY}")
            # Some templates rewrite earlier turns, such as by dropping their reasoning.
            continues = bool(so_far) and prompt.startswith(so_far)
            prompt_ids = self._encode_after(stop, prompt[len(so_far) :]) if continues else self.encode(prompt)
            ending = self.call_ending if "tool_calls" in answer else self.answer_ending
            reply = self.replies.to(Asked(messages[:place], prompt, render), answer, ending.written)
            reply = reply.removesuffix(ending.written) + ending.learnt
            answer_ids = self._encode_after(self.replies.cue, reply)
            yield Turn(prompt_ids, answer_ids, not continues, is_further_call="is_further_call" in answer)
            so_far, stop, checked = prompt + reply, ending.stop, place

    def _tidied(self, turn: Message) -> Message:
        """Text that was rendered elsewhere may spell out the tokens that the template puts around it."""
        content, stop = turn["content"], self.answer_ending.stop
        if turn["role"] != "assistant":
            is_doubled = self.own_start and content.startswith(self.own_start)
            return turn | {"content": content.removeprefix(self.own_start)} if is_doubled else turn
        if content.rstrip().endswith(stop):
            turn = turn | {"content": content.rstrip().removesuffix(stop)}
        return with_reasoning_apart(turn) if self.dialect.writes_reasoning else turn

    def _encode_after(self, context: str, text: str) -> list[int]:
        """Encodes `text` as a continuation, so that it gets no leading space, unless a token would span the seam."""
        before, joined = self.contexts[context], self.encode(context + text)
        return joined[len(before) :] if joined[: len(before)] == before else self.encode(text)


def _refuse_lost_context(prompt: str, messages: list[Message], places: range) -> None:
    """Templates take switches out of a first system turn, and reasoning out of earlier answers."""
    for place in places:
        role = messages[place]["role"]
        if role != "assistant" and (place or role != "system") and not holds(prompt, messages[place]["content"]):
            raise UserError(f"the chat template leaves a {role} message out of the prompt. {REMEDY}")
