"""--chat_template and --add_tokens: a tokenizer gains tokens, and the model a row for each."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from tokenizers import AddedToken
from torch import nn

from zerotune.data.rows import message
from zerotune.data.templates.dialect import ANSWER, QUESTION, THOUGHT, TOOL_USE, Dialect
from zerotune.data.templates.endings import answer_ending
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


class RowStart(NamedTuple):
    """A token's embedding row starts as the mean of those of `pieces`. That is the same on every rank, in every job."""

    pieces: list[int]
    is_new: bool  # A token that the vocabulary had starts anew only if pre-training never saw it.


RowStarts = dict[int, RowStart]


def stored_row_starts(notes: dict[str, Any]) -> RowStarts:
    return {int(token): RowStart(*start) for token, start in notes.get("row_starts", {}).items()}


def read_template(path: Path) -> str:
    try:
        return path.read_text("utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise UserError(f"--chat_template {path} cannot be read as UTF-8 text: {error}.") from None


def markers_of(tokenizer: Any, owner: Any | None) -> list[AddedToken]:
    """Those that `tokenizer`'s template writes. Its `owner`, if it came from a model, knows which are tokens."""
    dialect = Dialect(tokenizer)
    # With a system turn of our own, since a default one may mention tags.
    turns = [message("system", "SYSTEM"), QUESTION, ANSWER, QUESTION]
    plain = dialect.trial(turns, generation=True) + dialect.trial(turns[:3])
    whole = plain + dialect.trial([*TOOL_USE.messages, ANSWER | THOUGHT], TOOL_USE.tools)
    if owner is not None:
        return [
            token for token in owner.added_tokens_decoder.values() if token.content.strip() and token.content in whole
        ]
    names = dict.fromkeys(BARRED_MARKER.findall(whole) + PLAIN_MARKER.findall(plain))
    return [AddedToken(name, special=True, normalized=False) for name in names]


def add_tokens(tokenizer: Any, tokens: list[AddedToken]) -> RowStarts:
    """A token that the vocabulary has already keeps its id, and from now on is never split."""
    known, whole = tokenizer.get_vocab(), tokenizer.get_added_vocab()
    names = [token.content for token in tokens]
    pieces = {name: tokenizer.encode(name, add_special_tokens=False, split_special_tokens=True) for name in names}
    tokenizer.add_tokens([token for token in tokens if token.content not in whole])
    if tokenizer.chat_template and tokenizer.eos_token and (stop := answer_ending(Dialect(tokenizer)).stop) in pieces:
        # A base model ends a text in one of these two, so it then needs few steps to learn to stop.
        pieces[stop] = [tokenizer.eos_token_id, *tokenizer.encode("\n", add_special_tokens=False)[-1:]]
    return {tokenizer.convert_tokens_to_ids(name): RowStart(ids, name not in known) for name, ids in pieces.items()}


def embedding_parameters(model: Any) -> list[nn.Parameter]:
    return list(dict.fromkeys([model.get_input_embeddings().weight, model.get_output_embeddings().weight]))


@torch.no_grad()
def start_rows(model: Any, starts: RowStarts) -> None:
    """The embeddings and the head must be whole."""
    untrained = untrained_tokens(model, [token for token, start in starts.items() if not start.is_new])
    bias = getattr(model.get_output_embeddings(), "bias", None)
    for weight in embedding_parameters(model) + ([] if bias is None else [bias]):
        for token, (pieces, is_new) in starts.items():
            if is_new or token in untrained:
                weight[token] = weight[pieces or [0]].float().mean(0)


@torch.no_grad()
def untrained_tokens(model: Any, special_ids: Sequence[int]) -> list[int]:
    """Special tokens that pre-training never saw, whose rows in the head are near zero or all alike."""
    if not special_ids:
        return []
    head = model.get_output_embeddings().weight
    norms = torch.cat([rows.float().norm(dim=1) for rows in head.split(4096)])
    own = head[list(special_ids)].float()
    distances = torch.cat([torch.cdist(rows.float(), own) for rows in head.split(4096)])
    nearest_other = distances.topk(2, dim=0, largest=False).values[1]
    is_untrained = torch.minimum(own.norm(dim=1), nearest_other) < 0.05 * norms.median()
    return [token for token, flag in zip(special_ids, is_untrained.tolist(), strict=True) if flag]
