"""Rows to examples: tokens and labels within the limits."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from zerotune.data.rows import UNLABELLED, PromptRow, Row, TokenRow
from zerotune.data.templates import Template
from zerotune.errors import UserError

Ids = NDArray[np.int32]


class Sequence(NamedTuple):
    """`labels[i]` is what the model should predict from `input_ids[:i]`, or UNLABELLED."""

    input_ids: Ids
    labels: Ids


# Usually one sequence. A template that rewrites earlier turns needs one per turn.
Example = list[Sequence]


@dataclass(frozen=True)
class Encoder:
    template: Template | None
    vocab_size: int
    max_len: int
    max_src_len: int | None

    def __post_init__(self) -> None:
        if self.template and self.max_src_len and self.max_src_len <= self.template.cue_length:
            raise UserError(
                f"--max_src_len {self.max_src_len} leaves no room beside the {self.template.cue_length} tokens "
                "that close a prompt. Raise it."
            )

    def __call__(self, row: Row) -> tuple[Example, bool]:
        """The row's sequences that have labels, and whether anything was cut."""
        token_rows, was_cut = ([row], False) if isinstance(row, TokenRow) else self._tokenise(row)
        example = []
        for token_row in token_rows:
            self._check_ids(token_row)
            was_cut |= len(token_row.input_ids) > self.max_len
            ids, labels = (np.array(part[: self.max_len], np.int32) for part in (token_row.input_ids, token_row.labels))
            if (labels[1:] != UNLABELLED).any():
                example.append(Sequence(ids, labels))
        return example, was_cut

    def _tokenise(self, row: PromptRow) -> tuple[list[TokenRow], bool]:
        if row.answer is None:
            return [], False
        if self.template is None:
            raise UserError("this row holds text, and the model has no tokenizer. Add one, or give input_ids.")
        token_rows: list[TokenRow] = []
        was_cut = False
        for prompt, answer, restarts in self.template.turns(row):
            if self.max_src_len and len(prompt) > self.max_src_len:
                cue = self.template.cue_length
                prompt, was_cut = prompt[: self.max_src_len - cue] + prompt[len(prompt) - cue :], True
            if restarts or not token_rows:
                token_rows.append(TokenRow([], []))
            token_rows[-1].input_ids.extend(prompt + answer)
            token_rows[-1].labels.extend([UNLABELLED] * len(prompt) + answer)
        return token_rows, was_cut

    def _check_ids(self, row: TokenRow) -> None:
        ids = {*row.input_ids, *(set(row.labels) - {UNLABELLED})}
        for extreme in (min(ids, default=0), max(ids, default=0)):
            if not 0 <= extreme < self.vocab_size:
                raise UserError(
                    f"token id {extreme} is outside the model's vocabulary of {self.vocab_size}. "
                    "Use the tokenizer that belongs to the model."
                )
