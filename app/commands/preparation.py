"""What the commands share: from a model's description and the data options to datasets and steps."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from zerotune.config import derived
from zerotune.config.data_options import DataOptions
from zerotune.config.options import RunOptions
from zerotune.data import settling
from zerotune.data.dataset import PromptDataset, Tally, has_prompt
from zerotune.data.encoders import ENCODERS, Encoder, Vocabulary
from zerotune.data.examples import Question
from zerotune.data.holding_out import Subset, count_also_trained, first_examples, hold_out
from zerotune.data.pipeline import Pipeline
from zerotune.data.reading import corpora
from zerotune.data.reading.corpora import Corpus
from zerotune.data.reading.exchanges import without_last_answer
from zerotune.data.reading.locations import absolute
from zerotune.data.reading.records import Place, located
from zerotune.data.reading.shapes import RowReader
from zerotune.data.rows import BadAnswer, Conversation, Preference, Row
from zerotune.data.steps import Steps, steps_over
from zerotune.data.storage.cache import TokenCache
from zerotune.data.storage.sharded import Metadata, ShardedDataset
from zerotune.data.templates import Template, template_for
from zerotune.errors import UserError
from zerotune.models.source import ModelSource
from zerotune.models.structure import context_length

# The share of tokens in repeated prompts from which --group_prompts is suggested.
WORTH_GROUPING = 0.25


@dataclass(frozen=True)
class PreparedData:
    options: RunOptions  # with the data and batch options settled
    template: Template | None
    steps: Steps | None  # None unless `training`
    eval_sets: list[PromptDataset]
    test_sets: list[PromptDataset]
    advice: list[str]
    pipelines: dict[PromptDataset, Pipeline]  # of the sources that were read from files

    def questions(self, dataset: PromptDataset) -> list[Question]:
        """For each example of an evaluation or test set, what the model is given and what it should write."""
        whole, wanted = (dataset.whole, set(dataset.indices)) if isinstance(dataset, Subset) else (dataset, None)
        if whole not in self.pipelines:
            raise UserError("--eval_metrics needs the answers as text, which shards do not hold. Give --eval_path.")
        pipeline, questions = self.pipelines[whole], []
        for index, (place, encoded) in enumerate(pipeline.encode(pipeline.records(), Tally(dataset.name))):
            if encoded.question is None:
                raise UserError(
                    f"{place}: --eval_metrics scores answers to prompts, and this row is plain text or token ids. "
                    "Leave out that option, or evaluate on rows with a prompt and an answer."
                )
            if wanted is None or index in wanted:
                questions.append(Question(np.array(encoded.question[0], np.int32), encoded.question[1]))
        return questions


def prepare_data(source: ModelSource, options: RunOptions, ranks: int, training: bool = True) -> PreparedData:
    """`ranks` is the number that the run first started on."""
    reads_training = training or bool(options.data.val_size)
    data, encoder = settle_data(source, options.data, reads_training)
    batch = settling.settle_batch(options.batch, data, ranks)
    sets = open_sets(TokenCache(encoder), batch.seed, reads_training)
    steps = None
    if training:
        passes = ranks if batch.shard_strategy == "replicate" else 1
        steps = steps_over(sets.sources, batch, data.objective, passes)
    advice = _advice(steps, data) + _template_advice(source, options.data, sets.sources) if steps else []
    options = replace(options, data=data, batch=batch)
    return PreparedData(options, encoder.template, steps, sets.eval_sets, sets.test_sets, advice, sets.pipelines)


class Sets(NamedTuple):
    sources: list[PromptDataset]
    eval_sets: list[PromptDataset]
    test_sets: list[PromptDataset]
    pipelines: dict[PromptDataset, Pipeline]


def open_sets(cache: TokenCache, seed: int, reads_training: bool) -> Sets:
    data = cache.encoder.options
    evaluated, tested = corpora.evaluation_corpora(data), corpora.final_test_corpora(data)
    eval_sets, test_sets = list(map(cache.dataset, evaluated)), list(map(cache.dataset, tested))
    trained = corpora.training_corpora(data) if reads_training else []
    sources = training_sources(cache, trained) if reads_training else []
    cache.trim()
    pairs = zip([*eval_sets, *test_sets, *sources], evaluated + tested + trained, strict=False)  # Shards come last.
    pipelines = {dataset: Pipeline(corpus, cache.encoder) for dataset, corpus in pairs}
    if data.val_size:
        sources, held = hold_out(sources, data.val_size, seed)
        eval_sets += held
    for dataset in _named_apart(eval_sets + test_sets):
        dataset.tally.also_trained = count_also_trained(dataset, sources)
    return Sets(sources, eval_sets, test_sets, pipelines)


def training_sources(cache: TokenCache, trained: list[Corpus]) -> list[PromptDataset]:
    """Files of rows, then parallel text, then shards."""
    shards = shard_corpora(cache.encoder)
    return _named_apart([*map(cache.dataset, trained), *shards])


def shard_corpora(encoder: Encoder) -> list[PromptDataset]:
    pairs = itertools.zip_longest(encoder.options.metadata_file, encoder.options.tar_files)
    return [
        first_examples(ShardedDataset(path, pattern, encoder), encoder.options.max_samples) for path, pattern in pairs
    ]


def prompt_settings(source: ModelSource, mode: str, system_prompt: str | None) -> tuple[Template | None, str | None]:
    """An output of ours goes on with the mode and system prompt that it was trained with."""
    mode = source.notes.get("mode", mode) if mode == "auto" else mode
    template = None if source.tokenizer is None else template_for(mode, source.tokenizer, source.kind)
    return template, source.notes.get("system_prompt") if system_prompt is None else system_prompt


def settle_data(source: ModelSource, options: DataOptions, training: bool = True) -> tuple[DataOptions, Encoder]:
    options = settling.settle_files(options)
    if training and not (options.train_path or options.src_file_name or options.metadata_file):
        raise UserError("--train_path is required, or --src_file_name with --tgt_file_name, or --metadata_file.")
    if training and options.metadata_file:
        options = _as_sharded(options, Metadata.read(options.metadata_file[0]))
    options, template = _settle_rendering(source, options)
    if options.objective == "auto":
        is_preference = source.kind == "causal" and isinstance(_first_row(options, training), Preference)
        options = replace(options, objective="dpo" if is_preference else source.kind)
    settling.check_objective(options, source.kind)
    return options, ENCODERS[options.objective](template, _vocabulary(source), options)


def read_prompts(
    source: ModelSource, options: DataOptions, path: str | Path
) -> Iterator[tuple[Place, Any, list[int] | None]]:
    """Each row of a file, with the prompt for its last answer, or for the next one if it ends in a question.

    A row that asks nothing has no prompt.
    """
    options, template = _settle_rendering(source, settling.settle_files(options))
    if template is None:
        raise UserError(f"{source.base} has no tokenizer, so it cannot read a prompt.")
    reader = RowReader(options, needs_answers=False)
    for place, record in Corpus.at(absolute(path), "test").records(options.encoding, reader.header_strength):
        with located(place):
            row = reader(record)
            prompt = Conversation([], []) if row is None else _prompt_of(row)
            asks = any(turn["content"].strip() for turn in prompt.messages if turn["role"] != "system")
            ids = template.prompt_ids(prompt) if asks else None
        yield place, record or {}, ids


def _prompt_of(row: Row) -> Conversation:
    if not isinstance(row, Conversation | Preference):
        raise UserError("this row holds no prompt. Give one as text.")
    return row.prompt if isinstance(row, Preference) else without_last_answer(row)


def _settle_rendering(source: ModelSource, options: DataOptions) -> tuple[DataOptions, Template | None]:
    mode = "chat" if options.chat_template else options.mode
    template, system_prompt = prompt_settings(source, mode, options.system_prompt)
    max_len = derived.max_len(options.max_len, context_length(source.config))
    return replace(
        options, mode=template.mode if template else mode, max_len=max_len, system_prompt=system_prompt
    ), template


def _as_sharded(options: DataOptions, metadata: Metadata) -> DataOptions:
    """What is left open is as it was when the shards were written."""
    unset = {"objective": "auto", "mode": "auto", "system_prompt": None}
    return replace(
        options, **{name: getattr(metadata, name) for name in unset if getattr(options, name) == unset[name]}
    )


def _first_row(options: DataOptions, training: bool) -> Row | None:
    reader = RowReader(options)
    found = corpora.training_corpora(options) if training else corpora.evaluation_corpora(options)
    for corpus in (found or corpora.final_test_corpora(options))[:1]:
        for place, record in () if corpus.is_parallel else corpus.records(options.encoding, reader.header_strength):
            with located(place):
                row = reader(record)
            if row is not None and not isinstance(row, BadAnswer) and row != Conversation([], []):
                return row
    return None


def _vocabulary(source: ModelSource) -> Vocabulary:
    config = source.config
    required_id = config.bos_token_id if getattr(config, "chatglm_version", None) == "glm" else None
    if source.kind != "seq2seq":
        return Vocabulary(source.vocab_size, source.vocab_size, required_id)
    is_shared = getattr(config, "share_encoder_decoder_embeddings", True)
    return Vocabulary(source.vocab_size, source.vocab_size if is_shared else config.decoder_vocab_size)


def _named_apart(datasets: list[PromptDataset]) -> list[PromptDataset]:
    for dataset, name in zip(datasets, corpora.distinct_names([dataset.name for dataset in datasets]), strict=True):
        dataset.name = name
    return datasets


def _advice(steps: Steps, options: DataOptions) -> list[str]:
    batch = steps.batch
    if options.objective not in ("causal", "dpo") or batch.group_prompts or batch.tokens_in_batch or not batch.shuffle:
        return []
    repeated = sum(source.repeated_prompt_tokens for source in steps.sources)
    share = repeated / sum(int(source.lengths.sum()) for source in steps.sources)
    if share < WORTH_GROUPING or steps.per_epoch == 1:
        return []
    return [f"{share:.0%} of the tokens are in repeated prompts. --group_prompts would compute each prompt once."]


def _template_advice(source: ModelSource, given: DataOptions, sources: list[PromptDataset]) -> list[str]:
    tokenizer = source.tokenizer
    if source.kind != "causal" or given.mode != "auto" or tokenizer is None:
        return []
    if tokenizer.chat_template or "chatglm_version" in tokenizer.init_kwargs:
        return []
    if not any(has_prompt(dataset.facts).any() for dataset in sources):
        return []
    return ["The model has no chat template, so nothing marks whose turn it is. --chat_template chatml gives it one."]
