"""What every mode offers."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from zerotune.config.data_options import Mode
from zerotune.data.reading.messages import read_conversation
from zerotune.data.rows import Conversation, Message, message
from zerotune.errors import UserError


class Turn(NamedTuple):
    """An answer through its stop token, and what the model is given first. It follows the last turn, or `restarts`."""

    prompt: list[int]
    answer: list[int]
    restarts: bool
    # These stand around the prompt, are never cut, and do not count towards --max_src_len.
    head: Sequence[int] = ()
    tail: Sequence[int] = ()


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
        self._backend = tokenizer.backend_tokenizer if is_plain else None

    def encode(self, text: str) -> list[int]:
        if (backend := self._backend) is None:
            return self.tokenizer.encode(text, add_special_tokens=False)
        # As transformers does, but without offsets and bookkeeping, which take a third of its time.
        backend.no_truncation()
        backend.no_padding()
        backend.encode_special_tokens = self.splits_special_tokens
        return backend.encode_batch_fast([text], add_special_tokens=False)[0].ids

    @functools.cached_property
    def wrapping(self) -> tuple[list[int], list[int]]:
        """The special tokens that the tokenizer puts before and after a text."""
        wrapped = self.tokenizer("a", return_special_tokens_mask=True)
        ids, is_added = wrapped["input_ids"], wrapped["special_tokens_mask"]
        return ids[: is_added.index(0)], ids[len(ids) - is_added[::-1].index(0) :]

    @abstractmethod
    def turns(self, conversation: Conversation) -> Iterator[Turn]:
        """One for each of the conversation's `answers`."""

    def prompt_ids(self, conversation: Conversation) -> list[int]:
        """What the model is given when it is to write the next message."""
        if not conversation.messages:
            raise UserError("there is no prompt to answer. Add a user's message.")
        turn = next(self.turns(conversation.with_answer(message("assistant", "."))))
        return [*turn.head, *turn.prompt, *turn.tail]

    def chat_prompt_ids(self, messages: list[Message]) -> list[int]:
        return self.prompt_ids(read_conversation(messages, "messages"))


def distinct(ids: Iterable[int | None]) -> list[int]:
    return [token for token in dict.fromkeys(ids) if token is not None]
