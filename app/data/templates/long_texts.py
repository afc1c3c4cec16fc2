"""Encodes a long text in pieces. A tokenizer takes hundreds of bytes for each character that it is given at once."""

from collections.abc import Callable

from zerotune.errors import UserError

MAX_TEXT_TOKENS = 5_000_000
PIECE_CHARACTERS = 100_000
OVERLAP = 256  # Longer than any token, and long enough for two encodings of one text to fall into step.

Encode = Callable[[str], list[int]]


def encode_in_pieces(encode: Encode, text: str) -> list[int]:
    if len(text) <= PIECE_CHARACTERS:
        return encode(text)
    ids: list[int] = []
    start, context = 0, ""
    while start < len(text):
        end, next_context = _seam(encode, text, start + PIECE_CHARACTERS)
        # After its context, a piece gets no leading space.
        ids += encode(context + text[start:end])[len(encode(context)) :]
        start, context = end, next_context
        if len(ids) > MAX_TEXT_TOKENS:
            raise UserError(f"the row has more than the limit of {MAX_TEXT_TOKENS:,} tokens. Split it.")
    return ids


def _seam(encode: Encode, text: str, near: int) -> tuple[int, str]:
    """A place that no token spans, and the text just before it."""
    if near + OVERLAP >= len(text):
        return len(text), ""
    places = range(near, near - OVERLAP, -1)
    for place in sorted(places, key=lambda place: not (text[place].isspace() and text[place - 1].isalpha())):
        context = text[place - OVERLAP : place]
        before = encode(context)
        if encode(text[place - OVERLAP : place + OVERLAP])[: len(before)] == before:
            return place, context
    return near, ""
