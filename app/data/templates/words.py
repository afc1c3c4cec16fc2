"""Encodes each distinct word once, for tokenizers that provably treat words apart. Most of a corpus is repeats."""

import functools
import itertools
import json
import operator
import re
from collections.abc import Callable
from typing import Any

# A word runs up to a space that follows something other than white space.
WORDS = re.compile(r" *+[^ ]++(?:(?<=\s) ++[^ ]*+)*+| +")
# Like GPT-2's, these look at nothing behind them, and no match holds a space after anything but white space.
KNOWN_PATTERNS = {
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|"
    + digits
    + r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    for digits in (r"\p{N}", r"\p{N}{1,3}")
}
MOST_WORDS = 100_000
LONGEST_WORD = 64


def treats_words_apart(backend: Any) -> bool:
    """Whether a text's tokens are always those of its words: so for GPT-2, SmolLM, Llama 3, Qwen and GLM-4."""
    if backend.pre_tokenizer is None or getattr(backend.model, "dropout", None):
        return False
    if backend.normalizer is not None and type(backend.normalizer).__name__ != "NFC":
        return False
    added = backend.get_added_tokens_decoder().values()
    if any(token.rstrip or token.single_word or " " in token.content for token in added):
        return False
    described = json.loads(backend.pre_tokenizer.__getstate__())
    stages = [stage for stage in described.get("pretokenizers", [described]) if stage["type"] != "Digits"]
    if not stages or stages[-1]["type"] != "ByteLevel" or stages[-1]["add_prefix_space"]:
        return False
    if stages[-1]["use_regex"]:
        return len(stages) == 1
    split = stages[0]
    return (
        len(stages) == 2
        and (split["type"], split.get("behavior"), split.get("invert")) == ("Split", "Isolated", False)
        and split["pattern"].get("Regex") in KNOWN_PATTERNS
    )


class WordMemory:
    def __init__(self, encode_all: Callable[[list[str]], list[list[int]]]) -> None:
        self.encode_all, self.known = encode_all, dict[str, tuple[int, ...]]()

    def encode(self, text: str) -> list[int]:
        words, known = WORDS.findall(text), self.known
        if len(known) > MOST_WORDS:
            known = self.known = {}
        found = list(map(known.get, words))
        places = list(itertools.compress(range(len(words)), map(operator.not_, found)))
        if new := list(dict.fromkeys(words[place] for place in places)):
            encoded = dict(zip(new, map(tuple, self.encode_all(new)), strict=True))
            for place in places:
                found[place] = encoded[words[place]]
            known.update((word, ids) for word, ids in encoded.items() if len(word) <= LONGEST_WORD)
        return functools.reduce(operator.iconcat, found, [])  # The quickest way to join many short tuples.
