"""--chat_template and --add_tokens: a tokenizer gains tokens, and the model a row for each."""

import re
from pathlib import Path
from typing import Any

import torch
from tokenizers import AddedToken

from zerotune.data.rows import message
from zerotune.data.templates.dialect import ANSWER, QUESTION, THOUGHT, TOOL_USE, Dialect
from zerotune.errors import UserError

CHATML = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\\n' + message['content'] + '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
# Markers with a bar in them, such as <|user|>. Those without, such as [INST], count only where they frame plain turns.
BARRED_MARKER = re.compile(r"<[|｜][^<>\s]+>|<[^<>\s]+[|｜]>")
PLAIN_MARKER = re.compile(r"(?<!<)</?(?!think>)\w+>|\[/?[A-Z_]+\]")

# For each new token's id, the ids that its text had before.
NewTokens = dict[int, list[int]]


def read_template(path: Path) -> str:
    try:
        return path.read_text("utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise UserError(f"--chat_template {path} cannot be read as UTF-8 text: {error}.") from None


def markers_of(tokenizer: Any, owner: Any | None) -> list[AddedToken]:
    """Those that `tokenizer`'s template writes. Its `owner`, if it came from a model, knows which are tokens."""
    dialect = Dialect(tokenizer)
    turns = [message("system", "SYSTEM"), QUESTION, ANSWER, QUESTION]
    plain = dialect.trial(turns, generation=True) + dialect.trial(turns[:3])
    whole = plain + dialect.trial([*TOOL_USE.messages, ANSWER | THOUGHT], TOOL_USE.tools)
    if owner is not None:
        return [
            token for token in owner.added_tokens_decoder.values() if token.content.strip() and token.content in whole
        ]
    framing = plain.rpartition("SYSTEM")[2]  # A default system prompt may mention tags.
    names = dict.fromkeys(BARRED_MARKER.findall(whole) + PLAIN_MARKER.findall(framing))
    return [AddedToken(name, special=True, normalized=False) for name in names]


def add_tokens(tokenizer: Any, tokens: list[AddedToken]) -> NewTokens:
    """A token that the vocabulary has already keeps its row, and from now on is never split."""
    known, whole = tokenizer.get_vocab(), tokenizer.get_added_vocab()
    missing = [token for token in tokens if token.content not in whole]
    pieces = {token.content: tokenizer.encode(token.content, add_special_tokens=False) for token in missing}
    tokenizer.add_tokens(missing)
    return {tokenizer.convert_tokens_to_ids(name): ids for name, ids in pieces.items() if name not in known}


@torch.no_grad()
def start_rows(weight: torch.Tensor, new_tokens: NewTokens) -> None:
    """A new token starts as the mean of the pieces that it replaces. That is the same on every rank, in every job."""
    for token, pieces in new_tokens.items():
        weight[token] = weight[pieces or [0]].float().mean(0)
