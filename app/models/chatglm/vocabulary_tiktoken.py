"""GLM-4's tiktoken ranks as a `tokenizers` tokenizer."""

import base64

from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers
from transformers.convert_slow_tokenizer import bytes_to_unicode

from zerotune.models.chatglm.merges import merges_from_ranks

_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def from_tiktoken(content: bytes) -> Tokenizer:
    """Each line of the file holds a token's bytes in base64, and its rank."""
    printable = bytes_to_unicode()
    ranks = {
        base64.b64decode(token, validate=True).decode("latin-1").translate(printable): int(rank)
        for token, rank in map(bytes.split, content.strip().splitlines())
    }
    if not ranks.keys() >= set(printable.values()):
        raise ValueError("some bytes have no rank")
    tokenizer = Tokenizer(models.BPE(ranks, merges_from_ranks(ranks), ignore_merges=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(_WORDS), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer
