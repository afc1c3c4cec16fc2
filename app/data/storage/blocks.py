"""Tokenises a source on all cores, a block of rows at a time, and in order."""

import gc
import hashlib
import itertools
import multiprocessing
import os
import signal
import threading
from collections.abc import Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from zerotune.data.dataset import FACTS, Tally, has_prompt
from zerotune.data.pipeline import Pipeline
from zerotune.data.reading.records import Record, characters_in
from zerotune.data.rows import UNLABELLED, Tokens
from zerotune.errors import ReportedError, UserError

BLOCK_ROWS = 512
BLOCK_CHARACTERS = 1 << 19
MOST_PENDING_CHARACTERS = 1 << 23  # Very long rows are tokenised by fewer workers, to bound their memory.
MOST_WORKERS = 32  # The one process that reads cannot feed more.


class Batch(NamedTuple):
    records: list[Record]
    characters: int


class Block(NamedTuple):
    tokens: NDArray[np.int32]  # [tokens, 2]: id and label
    sequence_lengths: NDArray[np.int64]
    sequence_counts: NDArray[np.int64]  # per example
    facts: NDArray[Any]
    row_keys: NDArray[np.uint64]
    seen_ids: NDArray[np.int64]
    tally: Tally


def encode_blocks(pipeline: Pipeline, workers: int | None) -> Iterator[Block]:
    if workers is None:
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        workers = min(cores, MOST_WORKERS)
    batches = _batches(pipeline.records())
    # A small source is done before workers would have started.
    for batch in itertools.islice(batches, 2 if workers > 1 else None):
        yield _encode(pipeline, batch.records)
    if first := next(batches, None):
        yield from _in_workers(pipeline, itertools.chain([first], batches), workers)


def _batches(records: Iterator[Record]) -> Iterator[Batch]:
    batch, size = [], 0
    for record in records:
        batch.append(record)
        size += characters_in(record[1])
        if len(batch) == BLOCK_ROWS or size > BLOCK_CHARACTERS:
            yield Batch(batch, size)
            batch, size = [], 0
    if batch:
        yield Batch(batch, size)


def _encode(pipeline: Pipeline, records: list[Record]) -> Block:
    tally = Tally(pipeline.corpus.title)
    rows = [encoded.examples for _, encoded in pipeline.encode(records, tally)]
    examples = [example for row in rows for example in row]
    sequences = [sequence for example in examples for sequence in example]
    lengths = np.array([len(sequence.input_ids) for sequence in sequences], np.int64)
    counts = np.array([len(example) for example in examples], np.int64)
    tokens = np.empty((lengths.sum(), 2), "<i4")
    for column in range(len(Tokens._fields)):
        values = itertools.chain.from_iterable(sequence[column] for sequence in sequences)
        tokens[:, column] = np.fromiter(values, np.int32, len(tokens))
    facts = _facts(tokens, lengths, counts, predicts_first=pipeline.encoder.options.objective == "masked")
    keys = _row_keys(tokens, facts, np.array(list(map(len, rows)), np.int64))
    return Block(tokens, lengths, counts, facts, keys, np.flatnonzero(np.bincount(tokens[:, 0])), tally)


def _row_keys(tokens: NDArray[np.int32], facts: NDArray[Any], examples_in_row: NDArray[np.int64]) -> NDArray[np.uint64]:
    """All pieces of a long text get the key of the whole."""
    firsts = np.cumsum(examples_in_row) - examples_in_row
    starts = np.concatenate([[0], np.cumsum(facts["length"], dtype=np.int64)])
    keys = facts["prompt_key"][firsts]
    for row in np.flatnonzero(~has_prompt(facts[firsts])):
        keys[row] = xxh3_64_intdigest(tokens[starts[firsts[row]] : starts[firsts[row] + examples_in_row[row]]].data)
    return np.repeat(keys, examples_in_row)


def _facts(
    tokens: NDArray[np.int32], lengths: NDArray[np.int64], counts: NDArray[np.int64], predicts_first: bool
) -> NDArray[Any]:
    facts = np.zeros(len(counts), FACTS)
    if not len(counts):
        return facts
    sequence_starts, first_sequences = np.cumsum(lengths) - lengths, np.cumsum(counts) - counts
    starts, is_label = sequence_starts[first_sequences], tokens[:, 1] != UNLABELLED
    label_places = np.flatnonzero(is_label)
    answers = label_places[np.searchsorted(label_places, starts)]
    is_label[sequence_starts] &= predicts_first
    facts["length"] = np.add.reduceat(lengths, first_sequences)
    facts["longest"] = np.maximum.reduceat(lengths, first_sequences)
    facts["labels"] = np.add.reduceat(is_label, starts, dtype=np.int64)
    facts["prompt"] = answers - starts
    digests = (hashlib.sha256(tokens[start:end].data).digest()[:8] for start, end in zip(starts, answers, strict=True))
    facts["prompt_key"] = np.frombuffer(b"".join(digests), "<u8")
    return facts


def _in_workers(pipeline: Pipeline, batches: Iterator[Batch], workers: int) -> Iterator[Block]:
    # Forked workers start at once and share the tokenizer's memory. Like a DataLoader's, they never touch a device.
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), _start_worker, (pipeline,))
    pending: dict[Future[Block], int] = {}  # in order, each with its characters
    try:
        try:
            for batch in batches:
                pending[pool.submit(_encode_in_worker, batch.records)] = batch.characters
                for future in list(pending):
                    is_full = len(pending) > 2 * workers or sum(pending.values()) > MOST_PENDING_CHARACTERS
                    if not (is_full or future.done()):
                        break
                    yield future.result()
                    del pending[future]
        except UserError:
            for earlier in pending:  # The first bad row is the one to report, however many workers there are.
                earlier.result()
            raise
        yield from (future.result() for future in pending)
    except BrokenProcessPool:
        raise ReportedError("A tokenising process was killed, most likely for memory. Lower --num_workers.") from None
    finally:
        pool.shutdown(cancel_futures=True)


_worker_pipeline: Pipeline


def _start_worker(pipeline: Pipeline) -> None:
    global _worker_pipeline
    _worker_pipeline = pipeline
    gc.freeze()  # Collections would walk, and so copy, all that the parent has imported.
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # The parent's thread pool did not survive the fork.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _end_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _encode_in_worker(records: list[Record]) -> Block:
    return _encode(_worker_pipeline, records)
