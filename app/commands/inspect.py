"""`zerotune inspect`: rows as the model sees them."""

import itertools
import json
import re
import sys
from collections.abc import Iterator
from typing import Any

from zerotune import ranks
from zerotune.commands.preparation import Sets, open_sets, settle_data, shard_corpora
from zerotune.commands.summary import table
from zerotune.config.ds_file import run_options
from zerotune.config.options import InspectOptions
from zerotune.config.values import Values, build
from zerotune.data.dataset import Tally
from zerotune.data.encoders import Encoder
from zerotune.data.holding_out import Subset
from zerotune.data.pipeline import Pipeline
from zerotune.data.reading.corpora import training_corpora
from zerotune.data.rows import UNLABELLED, Tokens
from zerotune.data.storage.cache import TokenCache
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
    seed = options.batch.seed
    # Otherwise the first rows come at once, before all are tokenised.
    sets = open_sets(TokenCache(encoder), seed, reads_training=True) if encoder.options.val_size else None
    for place, sequences in itertools.islice(_rows(encoder, sets), wanted):
        for sequence in sequences:
            if view.json:
                print(json.dumps(sequence._asdict()))
            else:
                labels = len(sequence.labels) - sequence.labels.count(UNLABELLED)
                print(f"--- {place}: {len(sequence.input_ids)} tokens, {labels} {opening}labelled{closing}")
                print(_highlighted(sequence, source.tokenizer, opening, closing))
    sys.stdout.flush()
    sets = sets or open_sets(TokenCache(encoder), seed, reads_training=True)
    splits = {"data": sets.sources, "eval": sets.eval_sets, "test": sets.test_sets}
    ranks.say(table([(split, str(dataset.tally)) for split in splits for dataset in splits[split]]))


def _rows(encoder: Encoder, sets: Sets | None) -> Iterator[tuple[str, list[Tokens]]]:
    """Each training row's sequences, past the cache. `sets` tell which rows are held out."""
    corpora = training_corpora(encoder.options)
    for number, corpus in enumerate(corpora):
        source = sets.sources[number] if sets else None
        trained = set(source.indices) if isinstance(source, Subset) else None
        pipeline, index = Pipeline(corpus, encoder), 0
        for place, encoded in pipeline.encode(pipeline.records(), Tally(corpus.title)):
            if trained is None or index in trained:
                yield str(place), [sequence for example in encoded.examples for sequence in example]
            index += len(encoded.examples)
    for dataset in sets.sources[len(corpora) :] if sets else shard_corpora(encoder):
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
