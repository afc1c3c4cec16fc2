"""The tokenizer's own template. Labels come from comparing renderings, so it needs no generation markers."""

import os
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from zerotune.data.rows import Conversation, Message, message
from zerotune.data.templates.base import Template, Turn, distinct
from zerotune.data.templates.dialect import ANSWER, QUESTION, TOOL_USE, Dialect
from zerotune.errors import UserError


class Ending(NamedTuple):
    """The template ends a last answer in `written`. The model learns `learnt` in its place, which ends in `stop`."""

    written: str
    learnt: str
    stop: str


class ChatTemplate(Template):
    mode = "chat"

    def __init__(self, tokenizer: Any) -> None:
        super().__init__(tokenizer)
        self.dialect = Dialect(tokenizer)
        self.cue = self.dialect.render([QUESTION], generation=True).rpartition("QUESTION")[2]
        self.cue_length = len(self.encode(self.cue))
        # What the cue adds to an answer's usual header, such as an opening <think>.
        header = self.dialect.render([QUESTION, ANSWER]).rpartition("QUESTION")[2].rpartition("ANSWER")[0]
        self.prefill = self.cue[len(header) :].strip() if self.cue.startswith(header) else ""
        self.answer_ending = self._find_answer_ending()
        self.call_ending = self._find_call_ending()
        stops = (self.answer_ending.stop, self.call_ending.stop)
        self.stop_ids = distinct([*tokenizer.convert_tokens_to_ids(list(stops)), tokenizer.eos_token_id])
        self.contexts = {text: self.encode(text) for text in (self.cue, *stops)}

    def turns(self, conversation: Conversation) -> Iterator[Turn]:
        messages, answers, tools = self.dialect.adapt(conversation)
        so_far = stop = ""
        for place in answers:
            prompt = self.dialect.render(messages[:place], tools, generation=True)
            # Some templates rewrite earlier turns, such as by dropping their reasoning.
            continues = bool(so_far) and prompt.startswith(so_far)
            prompt_ids = self._encode_after(stop, prompt[len(so_far) :]) if continues else self.encode(prompt)
            ending = self.call_ending if "tool_calls" in messages[place] else self.answer_ending
            reply = self._reply(prompt, messages[: place + 1], tools, ending)
            yield Turn(prompt_ids, self._encode_after(self.cue, reply), restarts=not continues)
            so_far, stop = prompt + reply, ending.stop

    def _reply(self, prompt: str, messages: list[Message], tools: Any, ending: Ending) -> str:
        """What the model writes after `prompt`, through its stop token."""
        whole, answer = self.dialect.render(messages, tools), messages[-1]
        is_plain = not answer.keys() & {"tool_calls", "reasoning_content"}
        if whole.startswith(prompt):
            reply = whole[len(prompt) :]
            if not is_plain or (reply.endswith(ending.written) and _holds(reply, answer["content"])):
                return reply.removesuffix(ending.written) + ending.learnt
        if is_plain:  # The template writes a finished answer otherwise than the model does.
            content = answer["content"]
            is_prefilled = self.prefill and content.startswith(self.prefill)
            return (content[len(self.prefill) :].lstrip() if is_prefilled else content) + ending.learnt
        before = self.dialect.render([*messages[:-1], ANSWER], tools).rpartition("ANSWER")[0]
        start = len(before) if whole.startswith(before) else len(os.path.commonprefix([prompt, whole]))
        return whole[start:].removesuffix(ending.written) + ending.learnt

    def _encode_after(self, context: str, text: str) -> list[int]:
        """Encodes `text` as a continuation, so that it gets no leading space, unless a token would span the seam."""
        before, joined = self.contexts[context], self.encode(context + text)
        return joined[len(before) :] if joined[: len(before)] == before else self.encode(text)

    def _tokens_in(self, text: str, only_special: bool) -> list[re.Match[str]]:
        added = self.tokenizer.added_tokens_decoder.values()
        names = {token.content for token in added if token.special or not only_special} | {self.tokenizer.eos_token}
        found = sorted((name for name in names if name and name.strip() and name in text), key=len, reverse=True)
        return list(re.finditer("|".join(map(re.escape, found)), text)) if found else []

    def _find_answer_ending(self) -> Ending:
        """The first special token after an answer stops it, even if that token opens the next turn."""
        written = self.dialect.render([QUESTION, ANSWER]).rpartition("ANSWER")[2]
        between = self.dialect.trial([QUESTION, ANSWER, message("user", "NEXT")]).partition("ANSWER")[2]
        for text, only_special in ((written, True), (written, False), (between.partition("NEXT")[0], True)):
            if found := self._tokens_in(text, only_special):
                return Ending(written, text[: found[0].end()], found[0][0])
        if not self.tokenizer.eos_token:
            raise UserError("Neither the chat template nor the tokenizer has a token that ends an answer.")
        return Ending(written, self.tokenizer.eos_token, self.tokenizer.eos_token)

    def _find_call_ending(self) -> Ending:
        """Some templates end a tool call in a token of its own."""
        messages, _, tools = TOOL_USE
        written = self.dialect.trial(messages[:2], tools).rpartition("VALUE")[2]
        if not written.endswith(self.answer_ending.written) or self.answer_ending.stop not in written:
            found = self._tokens_in(written, only_special=True)
            if found and not written[found[-1].end() :].strip():
                return Ending(written[found[-1].start() :], found[-1][0], found[-1][0])
            between = self.dialect.trial(messages, tools).rpartition("VALUE")[2].partition("RESULT")[0]
            if between.startswith(written) and (found := self._tokens_in(between[len(written) :], only_special=True)):
                return Ending("", between[len(written) :][: found[0].end()], found[0][0])
        return self.answer_ending


def _holds(reply: str, content: str) -> bool:
    """A template may lay the content out anew, but must not leave a part out."""
    return content.strip() in reply or set(re.findall(r"\w+", content)) <= set(re.findall(r"\w+", reply))
