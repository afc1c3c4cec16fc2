"""--prompt_format and --answer_format: a text with the names of columns in braces."""

import re
from typing import Any

from zerotune.data.reading.cells import normal, text_of
from zerotune.data.reading.json_text import as_typed
from zerotune.errors import UserError

PIECES = re.compile(r"\{\{|\}\}|\{[^{}]+\}|[{}]|\\\\|\\n|\\t(?![a-z])|[^{}\\]+|\\")
# A shell passes \n on as two characters. LaTeX's \times and \text stay as they are.
ESCAPES = {"{{": "{", "}}": "}", "\\\\": "\\", "\\n": "\n", "\\t": "\t"}


class Format:
    def __init__(self, flag: str, text: str) -> None:
        self.pieces: list[tuple[str, bool]] = []  # Each is a column's name, or plain text.
        for piece in PIECES.findall(text):
            if piece in ("{", "}"):
                raise UserError(f"{flag} has a lone {piece}. Write a column as {{name}}, and double any other brace.")
            is_column = piece.startswith("{") and piece != "{{"
            self.pieces.append((normal(piece[1:-1]) if is_column else ESCAPES.get(piece, piece), is_column))
        self.columns = [name for name, is_column in self.pieces if is_column]
        if not self.columns:
            raise UserError(f"{flag} names no column. Put one in braces, as in '{{question}}'.")

    def filled(self, cells: dict[str, Any]) -> str:
        """A null is no text. If all columns are null, the format's own words are left out too."""
        texts = {name: as_text(cells[name], name) for name in self.columns}
        if all(text is None for text in texts.values()):
            return ""
        return "".join((texts[piece] or "") if is_column else piece for piece, is_column in self.pieces)


def as_text(value: Any, key: str) -> str | None:
    """A list gives a line for each entry, and an object its JSON."""
    if isinstance(value, list):
        return "\n".join(as_text(entry, key) or "" for entry in value)
    return text_of(as_typed(value) if isinstance(value, dict) else value, key)
