"""What every mode offers."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from zerotune.config.data_options import Mode
from zerotune.data.reading.messages import read_conversation
from zerotune.data.rows import Conversation, Message, message
from zerotune.data.templates.long_texts import encode_in_pieces
from zerotune.data.templates.words import WordMemory, treats_words_apart
from zerotune.errors import UserError


class Turn(NamedTuple):
    """An answer through its stop token, and what the model is given first. It follows the last turn, or `restarts`."""

    prompt: list[int]
    answer: list[int]
    restarts: bool
    # These stand around the prompt, are never cut, and do not count towards --max_src_len.
    head: Sequence[int] = ()
    tail: Sequence[int] = ()
    is_further_call: bool = False  # The template takes one call a turn, and this is not its answer's first.


class Template(ABC):
    mode: Mode
    stop_ids: list[int]
    cue_length = 0  # How many closing tokens a cut prompt keeps.
    stop_after_cut: Sequence[int] = ()
    spare_tokens = 0  # How much of --max_len stays unused.
    labelled_prompt_tokens = 0
    splits_special_tokens = False  # Whether the name of a special token in a text is always just letters.

    def __init__(self, tokenizer: Any) -> None:
        from transformers import PreTrainedTokenizerFast

        self.tokenizer = tokenizer
        self.splits_special_tokens |= tokenizer.split_special_tokens
        is_plain = getattr(type(tokenizer), "_encode_plus", None) is PreTrainedTokenizerFast._encode_plus
        self._backend: Any = tokenizer.backend_tokenizer if is_plain else None
        self._words = WordMemory(self._encode_all) if is_plain and treats_words_apart(self._backend) else None

    def encode(self, text: str) -> list[int]:
        return encode_in_pieces(self._encode_whole, text)

    def _encode_whole(self, text: str) -> list[int]:
        if self._backend is None:
            return self.tokenizer.encode(text, add_special_tokens=False)
        return self._words.encode(text) if self._words else self._encode_all([text])[0]

    def _encode_all(self, texts: list[str]) -> list[list[int]]:
        """As transformers does, but without offsets and bookkeeping, which take a third of its time."""
        self._backend.no_truncation()
        self._backend.no_padding()
        self._backend.encode_special_tokens = self.splits_special_tokens
        return [encoding.ids for encoding in self._backend.encode_batch_fast(texts, add_special_tokens=False)]

    def encode_target(self, text: str) -> list[int]:
        """Some translators have a vocabulary for each side."""
        if hasattr(self.tokenizer, "_switch_to_target_mode"):
            return encode_in_pieces(self._encode_whole_target, text)
        return self.encode(text)

    def _encode_whole_target(self, text: str) -> list[int]:
        return self.tokenizer(text_target=text, add_special_tokens=False)["input_ids"]

    @functools.cached_property
    def wrapping(self) -> tuple[list[int], list[int]]:
        """The special tokens that the tokenizer puts before and after a text."""
        return special_tokens_around(self.tokenizer, "text")

    @abstractmethod
    def turns(self, conversation: Conversation) -> Iterator[Turn]:
        """One for each of the conversation's `answers`, and further calls."""

    def prompt_ids(self, conversation: Conversation) -> list[int]:
        """What the model is given when it is to write the next message."""
        if not conversation.messages:
            raise UserError("there is no prompt to answer. Add a user's message.")
        turn = next(self.turns(conversation.with_answer(message("assistant", "."))))
        return [*turn.head, *turn.prompt, *turn.tail]

    def chat_prompt_ids(self, messages: list[Message]) -> list[int]:
        return self.prompt_ids(read_conversation(messages, "messages"))


def special_tokens_around(tokenizer: Any, side: str) -> tuple[list[int], list[int]]:
    bare, ids = (tokenizer(**{side: "a"}, add_special_tokens=add)["input_ids"] for add in (False, True))
    start = next(start for start in range(len(ids) + 1) if ids[start : start + len(bare)] == bare)
    return ids[:start], ids[start + len(bare) :]


def without_ends(ids: list[int], first: list[int], last: list[int]) -> list[int]:
    """For a text that may spell out the special tokens which are about to be put around it."""
    start = len(first) if ids[: len(first)] == first else 0
    end = len(ids) - len(last) if last and ids[-len(last) :] == last else len(ids)
    return ids[start:end]


def distinct(ids: Iterable[int | None]) -> list[int]:
    return [token for token in dict.fromkeys(ids) if token is not None]
