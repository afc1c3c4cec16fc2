"""The tokenizer's own template. Labels come from comparing renderings, so it needs no generation markers.

A label is the assistant's own turn as the template writes it, after the very prompt that inference gives. Where the
two do not join up, the turn's text and calls are put after the prompt, in the reasoning block that it asks for.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any

from zerotune.data.reading.messages import plain_text
from zerotune.data.rows import Conversation, Message
from zerotune.data.templates.base import Template, Turn, distinct
from zerotune.data.templates.completeness import holds, missing_part
from zerotune.data.templates.dialect import ANSWER, QUESTION, Dialect
from zerotune.data.templates.endings import Ending, answer_ending, call_ending
from zerotune.data.templates.rewriting import without
from zerotune.data.templates.thinking import CLOSING_TAG, Thinking, typed_block, with_reasoning_apart
from zerotune.errors import UserError

MARK = "ENDOFCONTEXT7f3a"
REMEDY = "Mend the row, or choose another template with --chat_template."

Render = Callable[..., str]


class ChatTemplate(Template):
    mode = "chat"

    def __init__(self, tokenizer: Any) -> None:
        super().__init__(tokenizer)
        self.dialect = Dialect(tokenizer)
        opening, _, self.cue = self.dialect.render([QUESTION], generation=True).rpartition("QUESTION")
        self.cue_length = len(self.encode(self.cue))
        self.header = self.dialect.render([QUESTION, ANSWER]).rpartition("QUESTION")[2].rpartition("ANSWER")[0]
        self.thinking = Thinking(self.dialect, self.cue, self.header)
        self.own_start = tokenizer.bos_token if opening.startswith(tokenizer.bos_token or MARK) else ""
        self.answer_ending = answer_ending(self.dialect)
        self.call_ending = call_ending(self.dialect, self.answer_ending)
        stops = (self.answer_ending.stop, self.call_ending.stop)
        self.stop_ids = distinct([*tokenizer.convert_tokens_to_ids(list(stops)), tokenizer.eos_token_id])
        self.contexts = {text: self.encode(text) for text in (self.cue, *stops)}

    def turns(self, conversation: Conversation) -> Iterator[Turn]:
        messages, answers, tools, variables = self.dialect.adapt(self._tidied(conversation))
        so_far, stop, checked = "", "", 0
        for place in answers:
            answer = messages[place]
            has_reasoning = "reasoning_content" in answer or typed_block(answer["content"])
            switch = self.thinking.switch if has_reasoning else {}
            render: Render = functools.partial(self.dialect.render, tools=tools, **switch | (variables or {}))
            prompt = render(messages[:place], generation=True)
            _refuse_lost_context(prompt, messages, range(checked, place))
            if has_reasoning and self.thinking.is_closed_by(prompt):
                raise UserError(f"the chat template closes the reasoning before this answer's can begin. {REMEDY}")
            # Some templates rewrite earlier turns, such as by dropping their reasoning.
            continues = bool(so_far) and prompt.startswith(so_far)
            prompt_ids = self._encode_after(stop, prompt[len(so_far) :]) if continues else self.encode(prompt)
            ending = self.call_ending if "tool_calls" in answer else self.answer_ending
            reply = self._written(prompt, messages[:place], answer, render, ending)
            reply = reply.removesuffix(ending.written) + ending.learnt
            answer_ids = self._encode_after(self.cue, reply)
            yield Turn(prompt_ids, answer_ids, not continues, is_further_call="is_further_call" in answer)
            so_far, stop, checked = prompt + reply, ending.stop, place

    def _tidied(self, conversation: Conversation) -> Conversation:
        """Text that was rendered elsewhere may spell out the tokens that the template puts around it."""
        messages, stop = [], self.answer_ending.stop
        for turn in conversation.messages:
            if turn["role"] != "assistant":
                if self.own_start and turn["content"].startswith(self.own_start):
                    turn = turn | {"content": turn["content"].removeprefix(self.own_start)}
            elif turn["content"].rstrip().endswith(stop):
                turn = turn | {"content": turn["content"].rstrip().removesuffix(stop)}
            messages.append(with_reasoning_apart(turn) if self.dialect.writes_reasoning else turn)
        return conversation._replace(messages=messages)

    def _written(self, prompt: str, context: list[Message], answer: Message, render: Render, ending: Ending) -> str:
        """What follows `prompt`, through the template's own ending."""
        typed = typed_block(answer["content"])
        cue, own = self._cue_and_turn(prompt, context, answer, render)
        if own.startswith(cue) and not typed and self._is_right(prompt, own[len(cue) :], answer, ending):
            return own[len(cue) :]

        bare = without(answer, "reasoning_content") | {"content": answer["content"][typed.end() if typed else 0 :]}
        if bare != answer:
            _, own = self._cue_and_turn(prompt, context, bare, render)
        header = self.header
        if cue != self.cue or not own.startswith(header):
            header = self._cue_and_turn(prompt, context, ANSWER, render)[1].rpartition("ANSWER")[0]
        body = _without_header(own, header)
        if missing_part(body, bare) and "tool_calls" not in bare:
            body = bare["content"] + ending.written
        elif missing_part(body, bare) and bare["content"]:  # It has room for calls or for text, not for both.
            calls = self._cue_and_turn(prompt, context, bare | {"content": ""}, render)[1]
            body = f"{bare['content']}\n{_without_header(calls, header)}"
        gap = header[len(cue) :] if header.startswith(cue) and header[len(cue) :].isspace() else ""
        reasoning = answer.get("reasoning_content") or (typed[1].strip() if typed else "")
        reply = gap + self.thinking.block(prompt, reasoning, typed[0] if typed else "") + body
        if part := missing_part(reply, bare | {"reasoning_content": reasoning}):
            raise UserError(
                f"the chat template leaves out some of an answer's {missing_part(own, bare) or part}. {REMEDY}"
            )
        closes_twice = reasoning and CLOSING_TAG in body and CLOSING_TAG not in plain_text(bare)
        if closes_twice or MARK in reply or not reply.endswith(ending.written):
            raise UserError(f"the chat template writes this answer so that its start or end is unclear. {REMEDY}")
        return reply

    def _is_right(self, prompt: str, reply: str, answer: Message, ending: Ending) -> bool:
        is_left_open = self.thinking.is_opened_by(prompt) and self.thinking.closing.strip() not in reply
        return reply.endswith(ending.written) and not (is_left_open or MARK in reply or missing_part(reply, answer))

    def _cue_and_turn(self, prompt: str, context: list[Message], answer: Message, render: Render) -> tuple[str, str]:
        """What the template writes after the context's last text: in the prompt, and when `answer` follows."""
        whole, asked = render([*context, answer]), context[-1]["content"].strip()
        cue = self.cue if prompt.endswith(self.cue) else ""
        shared = prompt[: len(prompt) - len(cue)]
        if whole.startswith(shared) and (cue or whole.startswith(prompt)):
            own = whole[len(shared) :]
            if not asked or asked not in own or asked in answer["content"]:
                return cue, own
        # The template has rewritten the context, or may be repeating it. A mark shows where it ends.
        first = len(context) - 1
        while first and context[first - 1]["role"] == context[first]["role"] == "tool":
            first -= 1
        marked = context[:first] + [turn | {"content": turn["content"] + MARK} for turn in context[first:]]
        *before, cue = render(marked, generation=True).split(MARK)
        if not before:
            raise UserError(f"the chat template leaves the last {context[-1]['role']} message out. {REMEDY}")
        return cue, render([*marked, answer]).split(MARK, len(before))[-1]

    def _encode_after(self, context: str, text: str) -> list[int]:
        """Encodes `text` as a continuation, so that it gets no leading space, unless a token would span the seam."""
        before, joined = self.contexts[context], self.encode(context + text)
        return joined[len(before) :] if joined[: len(before)] == before else self.encode(text)


def _without_header(turn: str, header: str) -> str:
    """Nothing if the turn opens in another way."""
    return next((turn[len(start) :] for start in (header, header.rstrip()) if turn.startswith(start)), "")


def _refuse_lost_context(prompt: str, messages: list[Message], places: range) -> None:
    """Templates take switches out of a first system turn, and reasoning out of earlier answers."""
    for place in places:
        role = messages[place]["role"]
        if role != "assistant" and (place or role != "system") and not holds(prompt, messages[place]["content"]):
            raise UserError(f"the chat template leaves a {role} message out of the prompt. {REMEDY}")
