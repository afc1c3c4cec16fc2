"""`zerotune inspect`: rows as the model sees them."""

import itertools
import json
import re
import sys
from typing import Any

from zerotune import ranks
from zerotune.commands.preparation import settle_data
from zerotune.config.ds_file import run_options
from zerotune.config.options import InspectOptions
from zerotune.config.values import Values, build
from zerotune.data.dataset import Tally, read_examples
from zerotune.data.examples import Sequence
from zerotune.data.rows import UNLABELLED
from zerotune.models.source import ModelSource

DEFAULT_ROWS = 3
CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def run(given: Values) -> None:
    options, _ = run_options(given, ranks.say)
    view = build(InspectOptions, given)
    source = ModelSource.find(options.model)
    data, encoder = settle_data(source, options.data)
    tallies = [Tally(path) for path in data.train_path]
    wanted = view.rows or (None if view.json else DEFAULT_ROWS)
    opening, closing = ("\x1b[30;42m", "\x1b[0m") if sys.stdout.isatty() else ("⟦", "⟧")

    for place, example in itertools.islice(read_examples(tallies, data, encoder), wanted):
        for sequence in example:
            if view.json:
                print(json.dumps({"input_ids": sequence.input_ids.tolist(), "labels": sequence.labels.tolist()}))
            else:
                labels = (sequence.labels != UNLABELLED).sum()
                print(f"--- {place}: {len(sequence.input_ids)} tokens, {labels} {opening}labelled{closing}")
                print(_highlighted(sequence, source.tokenizer, opening, closing))
    if wanted is None:
        ranks.say("\n".join(map(str, tallies)))


def _highlighted(sequence: Sequence, tokenizer: Any, opening: str, closing: str) -> str:
    parts = []
    for is_labelled, pairs in itertools.groupby(zip(*sequence, strict=True), key=lambda pair: pair[1] != UNLABELLED):
        ids = [int(token) for token, _ in pairs]
        text = "".join(f" {token}" for token in ids) if tokenizer is None else tokenizer.decode(ids)
        text = CONTROL_CHARACTERS.sub(lambda match: ascii(match[0])[1:-1], text)  # Data must not steer the terminal.
        parts.append(f"{opening}{text}{closing}" if is_labelled else text)
    return "".join(parts)
