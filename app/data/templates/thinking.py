"""How a chat template sets reasoning apart, and whether its cue has opened or closed that block already."""

import re
from typing import Any

from zerotune.data.rows import Message
from zerotune.data.templates.dialect import ANSWER, CALL, QUESTION, THOUGHT, TOOL_USE, Dialect
from zerotune.data.templates.rewriting import THINK_CLOSING, THINK_OPENING

OPENING_TAG, CLOSING_TAG = THINK_OPENING.strip(), THINK_CLOSING.strip()
# A model whose prompt opened the block writes only its closing tag, and people keep such answers as they are.
TYPED_BLOCK = re.compile(rf"(?:\s*{OPENING_TAG}|(?!.*{OPENING_TAG}))(.*?){CLOSING_TAG}\s*", re.DOTALL)
# What templates call the variable that turns thinking on.
SWITCHES: tuple[dict[str, Any], ...] = ({"enable_thinking": True}, {"thinking": True})


class Thinking:
    def __init__(self, dialect: Dialect, cue: str, header: str) -> None:
        """`cue` and `header` follow a question: in a prompt, and before a finished answer's text."""
        self.opening, self.closing, self.is_own = THINK_OPENING, THINK_CLOSING, False
        before = ""
        for answer, tools in ((ANSWER, None), (CALL, TOOL_USE.tools)):
            bare, full = (_after_question(dialect, [QUESTION, turn], tools) for turn in (answer, answer | THOUGHT))
            if "THOUGHT" in full and bare.startswith(header) and full.endswith(body := bare[len(header) :]):
                before, _, self.closing = full.removesuffix(body).partition("THOUGHT")
                self.is_own = True
                break
        # A cue that has closed the block leaves no room for reasoning. Inference gives another when it wants some.
        self.switch: dict[str, Any] = {}
        if self.is_closed_by(cue):
            for switch in SWITCHES:
                switched = _after_question(dialect, [QUESTION], generation=True, variables=switch)
                if switched and not self.is_closed_by(switched):
                    self.switch, cue = switch, switched
                    break
        for start in (header, cue):
            if before.startswith(start) and before[len(start) :].strip():
                self.opening = before[len(start) :]
                break

    def is_opened_by(self, prompt: str) -> bool:
        return prompt.rstrip().endswith((OPENING_TAG, self.opening.strip()))

    def is_closed_by(self, prompt: str) -> bool:
        return prompt.rstrip().endswith((CLOSING_TAG, self.closing.strip() or CLOSING_TAG))

    def block(self, prompt: str, reasoning: str, typed: str) -> str:
        """What stands between `prompt` and an answer's text. `typed` is the block as the row has it, if it does."""
        is_open = self.is_opened_by(prompt)
        if typed and not self.is_own:
            inner = typed.lstrip().removeprefix(OPENING_TAG)
            return (inner.lstrip() if prompt[-1:].isspace() else inner) if is_open else typed.lstrip()
        if is_open:
            return reasoning + self.closing
        return self.opening + reasoning + self.closing if reasoning else ""


def typed_block(turn: Message) -> re.Match[str] | None:
    """The reasoning that opens a turn's content. Where that has a field, a lone closing tag is just text."""
    content = turn["content"]
    if CLOSING_TAG not in content or ("reasoning_content" in turn and OPENING_TAG not in content):
        return None
    return TYPED_BLOCK.match(content)


def with_reasoning_apart(turn: Message) -> Message:
    """Moves a <think> block that opens the content to where templates look for reasoning."""
    if turn["role"] != "assistant" or not (found := typed_block(turn)):
        return turn
    turn = turn | {"content": turn["content"][found.end() :]}
    reasoning = "\n".join(filter(None, [turn.get("reasoning_content"), found[1].strip()]))
    return turn | {"reasoning_content": reasoning} if reasoning else turn


def _after_question(dialect: Dialect, messages: list[Message], tools: Any = None, **settings: Any) -> str:
    return dialect.trial(messages, tools, **settings).rpartition("QUESTION")[2]
