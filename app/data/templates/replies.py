"""What the model is to write after a prompt: the assistant's own turn, whole, as the chat template writes it.

It comes from comparing renderings, so a template needs no generation markers. After the context's last text, a prompt
has the `cue`, and a finished turn has a `header` and then its `body`. Usually the turn just goes on from the cue. If it
does not, the reply is put together from the reasoning block that the cue asks for, and the body.
"""

from collections.abc import Callable
from typing import NamedTuple

from zerotune.data.reading.messages import plain_text
from zerotune.data.rows import Message
from zerotune.data.templates.completeness import missing_part
from zerotune.data.templates.dialect import ANSWER, QUESTION, REMEDY, Dialect
from zerotune.data.templates.rewriting import without
from zerotune.data.templates.thinking import CLOSING_TAG, Thinking, typed_block, with_reasoning_apart
from zerotune.errors import UserError

MARK = "ENDOFCONTEXT7f3a"


class Asked(NamedTuple):
    context: list[Message]
    prompt: str
    render: Callable[..., str]  # with the row's tools and variables


class Replies:
    def __init__(self, dialect: Dialect) -> None:
        self.cue = dialect.render([QUESTION], generation=True).rpartition("QUESTION")[2]
        self.header = dialect.render([QUESTION, ANSWER]).rpartition("QUESTION")[2].rpartition("ANSWER")[0]
        self.thinking = Thinking(dialect, self.cue, self.header)

    def to(self, asked: Asked, answer: Message, ending: str) -> str:
        """Through `ending`, in which the template ends such a turn."""
        typed = ""  # the reasoning block as the content has it
        if found := typed_block(answer):
            typed = "" if "reasoning_content" in answer else found[0]
            answer = with_reasoning_apart(answer)
        else:
            cue, turn = self._cue_and_turn(asked, answer)
            if turn.startswith(cue) and self._is_whole(asked.prompt, turn[len(cue) :], answer, ending):
                return turn[len(cue) :]
        reasoning, bare = answer.get("reasoning_content", ""), without(answer, "reasoning_content")
        if found or reasoning:
            cue, turn = self._cue_and_turn(asked, bare)
        header = self._header(asked, cue, turn)
        body = self._body(asked, bare, turn, header, ending)
        space = header[len(cue) :] if header.startswith(cue) else ""  # as in "[/INST] "
        block = self.thinking.block(asked.prompt, reasoning, typed)
        reply = (space if space.isspace() else "") + block + body
        if part := missing_part(reply, answer):
            part = missing_part(turn, bare) or part
            raise UserError(f"the chat template leaves out some of an answer's {part}. {REMEDY}")
        closes_twice = reasoning and CLOSING_TAG in body and CLOSING_TAG not in plain_text(bare)
        if closes_twice or MARK in reply or not reply.endswith(ending):
            raise UserError(f"the chat template writes this answer so that its start or end is unclear. {REMEDY}")
        return reply

    def _is_whole(self, prompt: str, reply: str, answer: Message, ending: str) -> bool:
        is_left_open = self.thinking.is_opened_by(prompt) and self.thinking.closing.strip() not in reply
        return reply.endswith(ending) and not (is_left_open or MARK in reply or missing_part(reply, answer))

    def _header(self, asked: Asked, cue: str, turn: str) -> str:
        if cue == self.cue and turn.startswith(self.header):
            return self.header
        return self._cue_and_turn(asked, ANSWER)[1].rpartition("ANSWER")[0]

    def _body(self, asked: Asked, answer: Message, turn: str, header: str, ending: str) -> str:
        """Text that the template drops is put back as it was typed."""
        body = _without_header(turn, header)
        if not missing_part(body, answer):
            return body
        if "tool_calls" not in answer:
            return answer["content"] + ending
        _, only_calls = self._cue_and_turn(asked, answer | {"content": ""})
        return f"{answer['content']}\n{_without_header(only_calls, header)}"

    def _cue_and_turn(self, asked: Asked, answer: Message) -> tuple[str, str]:
        """What the template writes after the context's last text: in the prompt, and when `answer` follows."""
        context, prompt, render = asked
        whole, question = render([*context, answer]), context[-1]["content"].strip()
        cue = self.cue if prompt.endswith(self.cue) else ""
        shared = prompt[: len(prompt) - len(cue)]
        if whole.startswith(shared):
            turn = whole[len(shared) :]
            if not question or question not in turn or question in answer["content"]:
                return cue, turn
        # The template has rewritten the context, or may be repeating it. A mark shows where it ends.
        first = len(context) - 1
        while first and context[first - 1]["role"] == context[first]["role"] == "tool":
            first -= 1
        marked = context[:first] + [last | {"content": last["content"] + MARK} for last in context[first:]]
        *before, cue = render(marked, generation=True).split(MARK)
        if not before:
            raise UserError(f"the chat template leaves the last {context[-1]['role']} message out. {REMEDY}")
        return cue, render([*marked, answer]).split(MARK, len(before))[-1]


def _without_header(turn: str, header: str) -> str:
    """Nothing if the turn opens in another way."""
    return next((turn[len(start) :] for start in (header, header.rstrip()) if turn.startswith(start)), "")
