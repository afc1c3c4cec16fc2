"""`zerotune inspect`: rows as the model sees them."""

import itertools
import json
import re
import sys
from collections.abc import Iterator
from typing import Any

from zerotune import ranks
from zerotune.commands.preparation import settle_data, shard_corpora
from zerotune.config.ds_file import run_options
from zerotune.config.options import InspectOptions
from zerotune.config.values import Values, build
from zerotune.data.dataset import Tally
from zerotune.data.encoders import Encoder
from zerotune.data.pipeline import Pipeline
from zerotune.data.reading.corpora import training_corpora
from zerotune.data.rows import UNLABELLED, Tokens
from zerotune.models.source import ModelSource

DEFAULT_ROWS = 3
CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def run(given: Values) -> None:
    options, _ = run_options(given, ranks.say)
    view = build(InspectOptions, given)
    source = ModelSource.for_run(options)
    _, encoder = settle_data(source, options.data)
    wanted = view.rows or (None if view.json else DEFAULT_ROWS)
    opening, closing = ("\x1b[30;42m", "\x1b[0m") if sys.stdout.isatty() else ("⟦", "⟧")
    tallies: list[Tally] = []
    for place, sequences in itertools.islice(_rows(encoder, tallies), wanted):
        for sequence in sequences:
            if view.json:
                print(json.dumps(sequence._asdict()))
            else:
                labels = len(sequence.labels) - sequence.labels.count(UNLABELLED)
                print(f"--- {place}: {len(sequence.input_ids)} tokens, {labels} {opening}labelled{closing}")
                print(_highlighted(sequence, source.tokenizer, opening, closing))
    if wanted is None:
        ranks.say("\n".join(map(str, tallies)))


def _rows(encoder: Encoder, tallies: list[Tally]) -> Iterator[tuple[str, list[Tokens]]]:
    """Each training row's sequences, past the cache so that the first come at once. Adds a tally per source."""
    for corpus in training_corpora(encoder.options):
        pipeline = Pipeline(corpus, encoder)
        tallies.append(Tally(corpus.title))
        for place, encoded in pipeline.encode(pipeline.records(), tallies[-1]):
            yield str(place), [sequence for example in encoded.examples for sequence in example]
        pipeline.check_something_is_left(tallies[-1])
    for dataset in shard_corpora(encoder):
        tallies.append(dataset.tally)
        for index in range(len(dataset)):
            sequences = [Tokens(ids.tolist(), labels.tolist()) for ids, labels in dataset[index]]
            yield f"{dataset.name}, example {index + 1}", sequences


def _highlighted(sequence: Tokens, tokenizer: Any, opening: str, closing: str) -> str:
    parts = []
    for is_labelled, pairs in itertools.groupby(zip(*sequence, strict=True), key=lambda pair: pair[1] != UNLABELLED):
        ids = [token for token, _ in pairs]
        text = "".join(f" {token}" for token in ids) if tokenizer is None else tokenizer.decode(ids)
        text = CONTROL_CHARACTERS.sub(lambda match: ascii(match[0])[1:-1], text)  # Data must not steer the terminal.
        parts.append(f"{opening}{text}{closing}" if is_labelled else text)
    return "".join(parts)
