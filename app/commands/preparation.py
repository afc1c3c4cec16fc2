"""What the commands share: from a model's description and data options to an encoder."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from zerotune.config import derived
from zerotune.config.data_options import BatchOptions, DataOptions
from zerotune.config.options import RunOptions
from zerotune.data.dataset import PromptDataset, Tally, read_examples
from zerotune.data.examples import Encoder, Ids
from zerotune.data.rows import UNLABELLED
from zerotune.data.steps import Steps
from zerotune.data.templates import Template, template_for
from zerotune.models.source import ModelSource
from zerotune.models.structure import context_length


class Question(NamedTuple):
    prompt: Ids
    answer: str


@dataclass(frozen=True)
class PreparedData:
    options: RunOptions  # with the data and batch options settled
    template: Template | None
    steps: Steps | None  # None unless `training`
    eval_sets: list[PromptDataset]
    test_sets: list[PromptDataset]

    def questions(self, dataset: PromptDataset) -> list[Question]:
        """For each example of an evaluation or test set, what the model is given and what it should write."""
        assert self.template
        questions = []
        for index in range(len(dataset)):
            ids, labels = dataset[index][-1]
            start = np.flatnonzero(labels == UNLABELLED).max(initial=0) + 1
            questions.append(
                Question(ids[:start], self.template.tokenizer.decode(ids[start:], skip_special_tokens=True))
            )
        return questions


def prepare_data(source: ModelSource, options: RunOptions, ranks: int, training: bool = True) -> PreparedData:
    """`ranks` is the number that the run first started on."""
    data, encoder = settle_data(source, options.data)
    batch: BatchOptions = replace(
        options.batch,
        global_batch_size=derived.global_batch_size(options.batch, ranks),
        per_device_train_batch_size=None,
        gradient_accumulation_steps=None,
    )

    def read(paths: tuple[Path, ...]) -> list[PromptDataset]:
        tallies = [Tally(path) for path in paths]
        return [
            PromptDataset(tally.path.stem, tally, (example for _, example in read_examples([tally], data, encoder)))
            for tally in tallies
        ]

    steps = Steps(read(data.train_path), batch) if training else None
    settled = replace(options, data=data, batch=batch)
    return PreparedData(settled, encoder.template, steps, read(data.eval_path), read(data.test_path))


def prompt_settings(source: ModelSource, mode: str, system_prompt: str | None) -> tuple[Template | None, str | None]:
    """An output of ours goes on with the mode and system prompt that it was trained with."""
    mode = source.notes.get("mode", mode) if mode == "auto" else mode
    template = None if source.tokenizer is None else template_for(mode, source.tokenizer)
    return template, source.notes.get("system_prompt") if system_prompt is None else system_prompt


def settle_data(source: ModelSource, options: DataOptions) -> tuple[DataOptions, Encoder]:
    template, system_prompt = prompt_settings(source, options.mode, options.system_prompt)
    max_len = derived.max_len(options.max_len, context_length(source.config))
    mode = template.mode if template else options.mode
    objective = source.kind if options.objective == "auto" else options.objective
    encoder = Encoder(template, source.vocab_size, max_len, options.max_src_len)
    return replace(options, objective=objective, mode=mode, max_len=max_len, system_prompt=system_prompt), encoder
