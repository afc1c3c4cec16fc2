"""Records to rows: finds a record's shape, whatever its columns are called, and lets no meaningful column go unused."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

from zerotune.config.data_options import DataOptions
from zerotune.data.reading.cells import flag_of, normal, or_ignore, text_of
from zerotune.data.reading.columns import COLUMNS, MISFIT, REFUSALS
from zerotune.data.reading.exchanges import ExchangeReader
from zerotune.data.reading.files import Pair
from zerotune.data.reading.meanings import Cells, Meanings, listed
from zerotune.data.reading.preferences import read_preference
from zerotune.data.reading.token_rows import read_segments, read_tokens
from zerotune.data.rows import BadAnswer, Conversation, Preference, Row, Text, message
from zerotune.errors import UserError

PROMPTS = {"prompt", "input", "context"}
ANSWERS = {"answer", "summary"}
SIDES = {"chosen", "rejected"}
# Datasets often keep the columns that a conversation or a prompt was built from.
INGREDIENTS = {"conversation", "prompt", "input", "text", "speaker", *ANSWERS}
# Passing over one of these is safe only if the row says the same elsewhere.
MUST_REPEAT = {"prompt", "input", "text"}
WORD = re.compile(r"\w+")


class Shape(NamedTuple):
    needs: list[set[str]]  # A row must have a column for one of the meanings in each set.
    signs: set[str]  # A table that joins several sources has the columns of all. Those of the row's shape are filled.
    spare: set[str]  # Meanings that may stand beside the shape's own, unused.
    read: Callable[[Cells], Row | None]
    has_verdict: bool = True  # Beside plain text or a preference, a `label` means something else.

    def fits(self, keys: dict[str, list[str]]) -> bool:
        return not any(meanings.isdisjoint(keys) for meanings in self.needs)


class RowReader:
    """Raises errors without a place; the caller knows it. `options` are settled, but perhaps for the objective."""

    def __init__(self, options: DataOptions, needs_answers: bool = True) -> None:
        self.options, self.meanings = options, Meanings(options, needs_answers)
        self.unused_keys = self.meanings.unused
        self.exchanges = reader = ExchangeReader(options, self.meanings, needs_answers)
        anything, is_aligned = set(COLUMNS.values()), options.objective != "seq2seq"
        tokens = Shape([{"token ids"}], {"token ids"}, anything, lambda cells: read_tokens(cells, is_aligned))
        segments = Shape([{"segments"}], {"segments"}, INGREDIENTS, read_segments)
        preference = Shape(
            needs=[{"rejected"}, {"chosen", "conversation", *ANSWERS}],
            signs=SIDES,
            spare=INGREDIENTS,
            read=lambda cells: read_preference(cells, reader),
            has_verdict=False,
        )
        conversation = Shape([{"conversation"}], {"conversation"}, INGREDIENTS, reader.conversation)
        pair = Shape([PROMPTS, ANSWERS], {"prompt", "input", *ANSWERS}, INGREDIENTS, reader.pair)
        text = Shape([{"text"}], {"text"}, {"system", "tools"}, _read_text, has_verdict=False)
        if not needs_answers:
            question = Shape([{"text", *PROMPTS}], set(), INGREDIENTS | SIDES, reader.question)
            self.shapes = [tokens, preference, conversation, question]
        elif options.objective == "masked":
            self.shapes = [text._replace(spare=anything), tokens, preference, conversation, pair]
        elif options.answer_key or options.answer_format:
            self.shapes = [pair, conversation]
        else:
            self.shapes = [tokens, segments, preference, conversation, pair, text]
        # In a file of questions, `text` is often just something to hand back with the answer.
        self.must_repeat = MUST_REPEAT if needs_answers else MUST_REPEAT - {"text"}
        self._last_keys: dict[str, list[str]] | None = None
        self._fitting: list[Shape] = []

    def header_strength(self, names: list[str]) -> int:
        """How many of the names are known columns, if these make a row shape."""
        keys = self.meanings.keys_by_meaning(normals := tuple(map(normal, names)))
        if not any(shape.fits(keys) for shape in self.shapes):
            return 0
        return len(set(normals) & {*COLUMNS, *self.meanings.named})

    def __call__(self, record: Any) -> Row | None:
        """None stands for a record with nothing in it."""
        if isinstance(record, Pair):
            return self._translation(record)
        if record is not None and not isinstance(record, dict):
            raise UserError(f"a row must be a JSON object, not {str(record)[:40]!r}. Remove it.")
        if (cells := self.meanings.cells(record or {})) is None:
            return None
        shape = self._shape_of(cells)
        row = shape.read(cells)
        if cells.untaken and self._is_marked_bad(cells, shape):
            return BadAnswer()
        for meaning in sorted(cells.untaken):
            for key, value in cells.take_all(meaning):
                if meaning not in shape.spare or (meaning in self.must_repeat and not _repeats(value, row)):
                    raise UserError(f"the column {key!r} {MISFIT}, {or_ignore(key)}")
                self.unused_keys.add(key)
        return row

    def _translation(self, pair: Pair) -> Conversation | None:
        question = message("user", f"{pair.tag} {pair.source}" if pair.tag else pair.source)
        system = [message("system", self.options.system_prompt)] if self.options.system_prompt else []
        whole = Conversation([*system, question], []).with_answer(message("assistant", pair.target))
        return whole if pair.source or pair.target else None

    def _shape_of(self, cells: Cells) -> Shape:
        for meaning in sorted(cells.untaken & REFUSALS.keys()):
            for key, value in cells.take_all(meaning):
                if value not in ("[]", "null"):  # as a table writes that there are none
                    raise UserError(f"the column {key!r} {REFUSALS[meaning]}, {or_ignore(key)}")
        if cells.keys is not self._last_keys:
            self._last_keys, self._fitting = cells.keys, [shape for shape in self.shapes if shape.fits(cells.keys)]
        for shape in self._fitting:
            if not shape.signs.isdisjoint(cells.untaken):
                return shape
        if self._fitting:
            return self._fitting[0]
        raise UserError(_explain_unknown(cells))

    def _is_marked_bad(self, cells: Cells, shape: Shape) -> bool:
        marks = cells.take_all("weight") + (cells.take_all("verdict") if shape.has_verdict else [])
        for key, value in marks:
            flag = flag_of(value)
            # Beside an answer that the user had to point out, a label of 0 is as likely to be a class.
            may_be_class = key == "label" and self.exchanges.is_answer_named and normal(str(value)) in ("0", "no")
            if flag is None or may_be_class:
                raise UserError(
                    f"the column {key!r} is {str(value)[:40]!r}, and is read as whether to learn the row. "
                    f"Make it true or false, or name it with --answer_key if it is the answer, {or_ignore(key)}"
                )
            if not flag:
                return True
        return False


def _read_text(cells: Cells) -> Text | None:
    key, value = cells.take("text")
    return Text(text) if (text := text_of(value, key)) else None


def _repeats(value: Any, row: Row | None) -> bool:
    """Whether a column holds what the row's messages say, in some form."""
    conversation = row.prompt if isinstance(row, Preference) else row
    if not (isinstance(value, str) and isinstance(conversation, Conversation) and conversation.messages):
        return True
    texts = [turn["content"].strip() for turn in conversation.messages]
    asked = [turn["content"].strip() for turn in conversation.messages if turn["role"] == "user"]
    if any(value.strip() in text for text in texts) or any(text and text in value for text in asked):
        return True
    own, others = (set(WORD.findall(text)) for text in (value, " ".join(texts)))
    return 2 * len(own & others) >= min(len(own), len(others))


def _explain_unknown(cells: Cells) -> str:
    columns = {key: value for key, value in cells.values.items() if not key.startswith("--")}
    nested = [key for key, value in columns.items() if isinstance(value, list) and value and isinstance(value[0], dict)]
    return (
        f"no known row shape has the columns {listed(columns)}. Call them prompt and response, messages, or text. "
        "Or name yours with --prompt_key and --answer_key, --prompt_format and --answer_format, or --text_key."
    ) + (f" If the rows are inside {nested[0]!r}, save that list as the file." if nested else "")
