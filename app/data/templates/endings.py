"""Where a chat template's turns end, and so which token the model learns to stop with."""

import re
from typing import Any, NamedTuple

from zerotune.data.rows import message
from zerotune.data.templates.dialect import ANSWER, QUESTION, THOUGHT, TOOL_USE, Dialect
from zerotune.errors import UserError


class Ending(NamedTuple):
    """The template ends a last answer in `written`. The model learns `learnt` in its place, which ends in `stop`."""

    written: str
    learnt: str
    stop: str


def answer_ending(dialect: Dialect) -> Ending:
    """The end token, if every answer has it; else the first special token, even one that opens the next turn."""
    written = dialect.render([QUESTION, ANSWER]).rpartition("ANSWER")[2]
    between = dialect.trial([QUESTION, ANSWER, message("user", "NEXT")]).partition("ANSWER")[2]
    between, end = between.partition("NEXT")[0], dialect.tokenizer.eos_token
    if end and end in written and end in between:
        return Ending(written, written.partition(end)[0] + end, end)
    # A token that also closes the reasoning would stop the model before its answer.
    inside = dialect.trial([QUESTION, ANSWER | THOUGHT]).partition("THOUGHT")[2].partition("ANSWER")[0]
    for text, only_special in ((written, True), (written, False), (between, True)):
        if found := [token for token in _tokens_in(text, dialect.tokenizer, only_special) if token[0] not in inside]:
            return Ending(written, text[: found[0].end()], found[0][0])
    if not end:
        raise UserError("Neither the chat template nor the tokenizer has a token that ends an answer.")
    return Ending(written, end, end)


def call_ending(dialect: Dialect, usual: Ending) -> Ending:
    """Some templates end a tool call in a token of its own."""
    messages, tools = TOOL_USE.messages, TOOL_USE.tools
    written = dialect.trial(messages[:2], tools).rpartition("VALUE")[2]
    if written.endswith(usual.written) and usual.stop in written:
        return usual
    found = _tokens_in(written, dialect.tokenizer, only_special=True)
    if found and not written[found[-1].end() :].strip():
        return Ending(written[found[-1].start() :], found[-1][0], found[-1][0])
    between = dialect.trial(messages, tools).rpartition("VALUE")[2].partition("RESULT")[0]
    if between.startswith(written) and (found := _tokens_in(between[len(written) :], dialect.tokenizer, True)):
        return Ending("", between[len(written) :][: found[0].end()], found[0][0])
    return usual if written.endswith(usual.written) else Ending("", usual.stop, usual.stop)


def _tokens_in(text: str, tokenizer: Any, only_special: bool) -> list[re.Match[str]]:
    added = tokenizer.added_tokens_decoder.values()
    names = {token.content for token in added if token.special or not only_special} | {tokenizer.eos_token}
    found = sorted((name for name in names if name and name.strip() and name in text), key=len, reverse=True)
    return list(re.finditer("|".join(map(re.escape, found)), text)) if found else []
