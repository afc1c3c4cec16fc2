"""Rows that say token by token, or piece by piece, what is learnt."""

from zerotune.data.reading.cells import by_normal_key, flag_of, text_of
from zerotune.data.reading.json_text import structure
from zerotune.data.reading.meanings import Cells
from zerotune.data.rows import UNLABELLED, Segments, Tokens
from zerotune.errors import UserError


def read_tokens(cells: Cells, is_aligned: bool) -> Tokens:
    """Labels that are not aligned are a decoder's target."""
    [ids] = _columns(cells, "token ids") or [[]]
    if is_aligned:
        [labels] = _columns(cells, "token labels", len(ids)) or [ids]
    else:
        [labels] = _columns(cells, "token labels") or [[]]
    for mask in _columns(cells, "loss mask", len(labels)):
        labels = [label if is_learnt else UNLABELLED for label, is_learnt in zip(labels, mask, strict=True)]
    for mask in _columns(cells, "attention mask", len(ids)):
        if not all(mask):  # Someone has padded the row.
            kept = [index for index, is_token in enumerate(mask) if is_token]
            ids, labels = [ids[index] for index in kept], [labels[index] for index in kept] if is_aligned else labels
    return Tokens(ids, labels if is_aligned else [label for label in labels if label != UNLABELLED])


def _columns(cells: Cells, meaning: str, length: int | None = None) -> list[list[int]]:
    columns = []
    for key, value in cells.take_all(meaning):
        column, kinds = structure(value, key), {int, bool} if "mask" in meaning else {int}
        if not isinstance(column, list) or not set(map(type, column)) <= kinds:
            raise UserError(f"{key!r} must be a list of whole numbers.")
        if length not in (None, len(column)):
            raise UserError(f"{key!r} has {len(column)} entries and the tokens {length}. Align them.")
        columns.append(column)
    return columns


def read_segments(cells: Cells) -> Segments:
    key, value = cells.take("segments")
    entries, pieces = structure(value, key) or [], []
    for entry in entries if isinstance(entries, list) else [None]:
        piece = by_normal_key(entry) if isinstance(entry, dict) else {}
        if "text" not in piece or (is_learnt := flag_of(piece.get("label"))) is None:
            raise UserError(
                f"{key!r} must be a list of objects, each with a text and a label that is true or false. "
                f"Mend it, or leave it out with --ignore_columns {key}."
            )
        pieces.append((text_of(piece["text"], "text") or "", is_learnt))
    return Segments(pieces)
