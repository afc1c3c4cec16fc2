"""Rows to examples, for each objective: tokens and labels within the limits."""

import functools
from abc import ABC, abstractmethod
from typing import NamedTuple

from zerotune.config.data_options import DataOptions
from zerotune.data.oddities import special_names_in
from zerotune.data.reading.files import Pair
from zerotune.data.reading.messages import plain_text
from zerotune.data.rows import UNLABELLED, Conversation, Preference, Row, Segments, Text, Tokens
from zerotune.data.templates.base import Template, Turn, without_ends
from zerotune.errors import UserError

# [CLS] and two [SEP], which the masked objective adds at step time.
MASKED_SPECIAL_TOKENS = 3
ROW_KINDS = {
    Conversation: "a prompt or conversation",
    Preference: "a preference",
    Text: "text",
    Tokens: "token ids",
    Segments: "segments",
}


class Vocabulary(NamedTuple):
    size: int
    target_size: int
    required_id: int | None = None  # ChatGLM-6B places a row's tokens by its <sop>.


class Encoded(NamedTuple):
    examples: list[list[Tokens]]
    was_cut: bool = False
    question: tuple[list[int], str] | None = None  # The prompt of the last labelled answer, and that answer.


class Encoder(ABC):
    """Raises errors without a place; the caller knows it. `options` are settled."""

    takes: str

    def __init__(self, template: Template | None, vocabulary: Vocabulary, options: DataOptions) -> None:
        assert options.max_len
        self.template, self.vocabulary, self.options, self.max_len = template, vocabulary, options, options.max_len
        self.max_src_len = options.max_src_len
        self.special_names = special_names_in(template and template.tokenizer)
        if template and self.max_src_len and self.max_src_len <= template.cue_length:
            raise UserError(
                f"--max_src_len {self.max_src_len} leaves no room beside the {template.cue_length} tokens "
                "that close a prompt. Raise it."
            )

    @abstractmethod
    def __call__(self, row: Row) -> Encoded: ...

    @property
    def text_template(self) -> Template:
        if self.template is None:
            raise UserError("this row holds text, and the model has no tokenizer. Add one, or give input_ids.")
        return self.template

    def _prompt_ids(self, turn: Turn) -> tuple[list[int], bool]:
        """The turn's prompt within --max_src_len, and whether it was cut."""
        prompt, limit, cue = turn.prompt, self.max_src_len, self.text_template.cue_length
        if limit and len(prompt) > limit:
            return [*turn.head, *prompt[: limit - cue], *prompt[len(prompt) - cue :], *turn.tail], True
        return [*turn.head, *prompt, *turn.tail], False

    def is_clean(self, pair: Pair) -> bool:
        options, template = self.options, self.text_template
        shorter, longer = sorted((len(template.encode(pair.source)), len(template.encode_target(pair.target))))
        return (
            shorter >= (options.min_seq_length or 0)
            and longer <= (options.max_seq_length or 0)
            and longer - shorter <= (options.max_seq_length_diff or 0)
            and longer <= (options.max_seq_length_ratio or 0) * max(shorter, 1)
        )

    def _misfit(self, row: Row) -> UserError:
        return UserError(
            f"this row holds {ROW_KINDS[type(row)]}, and --objective {self.options.objective} takes {self.takes}. "
            "Train on such rows in a run of their own, with an objective and a model that fit them."
        )

    def _checked(self, ids: list[int], size: int | None = None) -> list[int]:
        size = size or self.vocabulary.size
        for extreme in (min(ids), max(ids)) if ids else ():
            if not 0 <= extreme < size:
                raise UserError(
                    f"token id {extreme} is outside the model's vocabulary of {size}. "
                    "Use the tokenizer that belongs to the model."
                )
        return ids

    def _checked_text(self, ids: list[int]) -> list[int]:
        """Most tokenizers have no id that their model lacks."""
        return self._checked(ids) if self._has_surplus_tokens else ids

    @functools.cached_property
    def _has_surplus_tokens(self) -> bool:
        tokenizer = self.text_template.tokenizer
        return max([tokenizer.vocab_size - 1, *tokenizer.added_tokens_decoder]) >= self.vocabulary.size


class CausalEncoder(Encoder):
    takes = "prompts with answers, conversations, text or token ids"

    def __call__(self, row: Row) -> Encoded:
        if isinstance(row, Conversation):
            return self._conversation(row)
        if isinstance(row, Segments):
            row = self._segments(row)
        if not isinstance(row, Text | Tokens):
            raise self._misfit(row)
        encoded = self._text(row) if isinstance(row, Text) else self._tokens(row)
        required = self.vocabulary.required_id
        if required is not None and any(required not in sequence.input_ids for [sequence] in encoded.examples):
            raise UserError(
                f"ChatGLM-6B needs [gMASK] and <sop> (id {required}) after a prompt, and this row has no <sop>. "
                "Give a prompt and an answer."
            )
        return encoded

    def _segments(self, row: Segments) -> Tokens:
        """The row spells out its own special tokens."""
        ids, labels = whole = Tokens([], [])
        for text, is_learnt in row.pieces:
            ids += (piece := self.text_template.encode(text))
            labels += piece if is_learnt else [UNLABELLED] * len(piece)
            if len(ids) > self.max_len:
                break
        return whole

    def _tokens(self, row: Tokens) -> Encoded:
        self._checked(row.input_ids + [label for label in row.labels if label != UNLABELLED])
        kept = Tokens(row.input_ids[: self.max_len], row.labels[: self.max_len])
        return Encoded([[kept]] if _has_labels(kept) else [], len(row.input_ids) > self.max_len)

    def _text(self, row: Text) -> Encoded:
        template = self.text_template
        leading, end = template.wrapping[0], template.tokenizer.eos_token_id
        closing = [] if end is None else [end]
        is_closed = closing and row.text.rstrip().endswith(template.tokenizer.eos_token)
        ids = template.encode(row.text.rstrip() if is_closed else row.text)
        ids = self._checked_text(without_ends(ids, leading, closing) + closing)
        if self.max_len <= len(leading):
            raise UserError(f"--max_len {self.max_len} leaves no room beside the tokenizer's leading tokens. Raise it.")
        sequences = (leading + piece for piece in _pieces(ids, self.max_len - len(leading)))
        return Encoded([[Tokens(sequence, sequence)] for sequence in sequences if len(sequence) > 1])

    def _conversation(self, row: Conversation) -> Encoded:
        if not row.answers:
            return Encoded([])
        template, sequences = self.text_template, list[Tokens]()
        question, was_cut, is_closed = None, False, False
        places = iter(row.answers)
        for turn in template.turns(row):
            if not turn.is_further_call:
                place = next(places)
            if is_closed and not turn.restarts:
                break
            ids, labels = sequence = Tokens([], []) if turn.restarts else sequences[-1]
            (prompt, is_prompt_cut), answer = self._prompt_ids(turn), turn.answer
            room = self.max_len - template.spare_tokens - len(ids) - len(prompt)
            room = min(room, self.options.max_tgt_len or room)
            is_closed = len(answer) > room
            was_cut |= is_prompt_cut or is_closed
            if is_closed:
                if room <= len(template.stop_after_cut):
                    break
                answer = [*answer[: room - len(template.stop_after_cut)], *template.stop_after_cut]
            question = (ids + prompt, plain_text(row.messages[place]))
            unlabelled = len(prompt) - template.labelled_prompt_tokens
            ids += self._checked_text(prompt + answer)
            labels += [UNLABELLED] * unlabelled + prompt[unlabelled:] + answer
            if turn.restarts:
                sequences.append(sequence)
        example = list(filter(_has_labels, sequences))
        return Encoded([example] if example else [], was_cut, question)


class PreferenceEncoder(CausalEncoder):
    takes = "only rows with chosen and rejected"

    def __call__(self, row: Row) -> Encoded:
        if isinstance(row, Conversation) and not row.messages:
            return Encoded([])
        if not isinstance(row, Preference):
            raise self._misfit(row)
        chosen, rejected = (self._conversation(row.prompt.with_answer(answer)) for answer in (row.chosen, row.rejected))
        pairs = [first + second for first, second in zip(chosen.examples, rejected.examples, strict=False)]
        return Encoded(pairs, chosen.was_cut or rejected.was_cut, chosen.question)


class Seq2SeqEncoder(Encoder):
    takes = "parallel text, prompts with answers, or input_ids with labels"

    def __init__(self, template: Template | None, vocabulary: Vocabulary, options: DataOptions) -> None:
        super().__init__(template, vocabulary, options)
        self.max_src_len = min(self.max_src_len or self.max_len, self.max_len)
        self.max_tgt_len = min(options.max_tgt_len or self.max_len, self.max_len)

    def __call__(self, row: Row) -> Encoded:
        if isinstance(row, Tokens):
            source, target = row.input_ids[: self.max_src_len], row.labels
            was_cut, question = len(source) < len(row.input_ids), None
        elif not isinstance(row, Conversation):
            raise self._misfit(row)
        elif not row.answers:
            return Encoded([])
        else:
            turn = next(self.text_template.turns(row._replace(answers=row.answers[-1:])))
            (source, was_cut), target = self._prompt_ids(turn), turn.answer
            question = (source, plain_text(row.messages[row.answers[-1]]))
        kept = self._checked(target, self.vocabulary.target_size)[: self.max_tgt_len]
        sequence = Tokens(self._checked(source) + kept, [UNLABELLED] * len(source) + kept)
        return Encoded([[sequence]] if source and kept else [], was_cut or len(kept) < len(target), question)


class MaskedEncoder(Encoder):
    takes = "only text rows"

    def __init__(self, template: Template | None, vocabulary: Vocabulary, options: DataOptions) -> None:
        super().__init__(template, vocabulary, options)
        if self.max_len < MASKED_SPECIAL_TOKENS + 3:
            raise UserError(f"--max_len {self.max_len} leaves too little beside the special tokens. Use at least 6.")

    def __call__(self, row: Row) -> Encoded:
        if not isinstance(row, Text):
            raise self._misfit(row)
        ids = without_ends(self.text_template.encode(row.text), *self.text_template.wrapping)
        pieces = _pieces(self._checked(ids), self.max_len - MASKED_SPECIAL_TOKENS)
        return Encoded([[Tokens(piece, piece)] for piece in pieces if len(piece) > 1])


ENCODERS: dict[str, type[Encoder]] = {
    "causal": CausalEncoder,
    "dpo": PreferenceEncoder,
    "seq2seq": Seq2SeqEncoder,
    "masked": MaskedEncoder,
}


def _has_labels(sequence: Tokens) -> bool:
    """Nothing predicts the first token."""
    return any(label != UNLABELLED for label in sequence.labels[:0:-1])


def _pieces(ids: list[int], size: int) -> list[list[int]]:
    pieces = [ids[start : start + size] for start in range(0, len(ids), size)]
    if len(pieces) > 1 and len(pieces[-1]) == 1 and size > 2:  # A token alone would teach nothing.
        pieces[-1].insert(0, pieces[-2].pop())
    return pieces
