"""BPE merges for vocabularies that only rank their tokens, as SentencePiece's and tiktoken's do."""

from collections.abc import Mapping
from itertools import pairwise


def merges_from_ranks(ranks: Mapping[str, float]) -> list[tuple[str, str]]:
    """The merges under which `tokenizers` always joins the neighbours that make the token of lowest rank.

    Wherever a token forms, its characters join in the order in which they would alone. So one merge a token is enough.
    """
    # Runs of spaces can share one rank. The leftmost pair then wins, so a run grows before the next one starts.
    tokens = sorted(ranks, key=lambda token: (ranks[token], -len(token)))
    halves = (join_by_rank(token, ranks, at_least=2) for token in tokens)
    return [(parts[0], parts[1]) for parts in halves if len(parts) == 2 and parts[0] in ranks and parts[1] in ranks]


def join_by_rank(text: str, ranks: Mapping[str, float], at_least: int = 1) -> list[str]:
    """The parts of a text after BPE, which stops early rather than leave fewer than `at_least`."""
    parts = list(text)
    while len(parts) > at_least:
        pairs = enumerate(left + right for left, right in pairwise(parts))
        candidates = [(ranks[pair], index, pair) for index, pair in pairs if pair in ranks]
        if not candidates:
            break
        _, index, pair = min(candidates)
        parts[index : index + 2] = [pair]
    return parts
