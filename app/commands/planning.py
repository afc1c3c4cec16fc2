"""Everything about a run that can be decided, and can go wrong, before weights load."""

from dataclasses import dataclass, replace
from typing import Any

from zerotune import ranks
from zerotune.commands.preparation import settle_data
from zerotune.config import derived
from zerotune.config.derived import RunLength
from zerotune.config.ds_config import ds_config
from zerotune.config.ds_file import DsFile
from zerotune.config.options import EngineOptions, RunOptions
from zerotune.config.values import Values
from zerotune.data.dataset import PromptDataset, Tally, read_examples
from zerotune.data.steps import Steps
from zerotune.data.templates import Template
from zerotune.engine.hardware import Hardware
from zerotune.engine.memory import MemoryModel, Shape
from zerotune.errors import UserError
from zerotune.models.source import ModelSource
from zerotune.models.tuning import settle_tuning, transformers_model, tune
from zerotune.schedules import Schedule


@dataclass(frozen=True)
class Plan:
    options: RunOptions  # with the automatic choices made
    source: ModelSource
    template: Template | None
    dataset: PromptDataset
    tallies: list[Tally]
    length: RunLength
    steps: Steps
    schedule: Schedule
    memory: MemoryModel
    ds_config: dict[str, Any]


def make_plan(options: RunOptions, file: DsFile, given: Values, hardware: Hardware) -> Plan:
    batch_size = derived.global_batch_size(options.batch, ranks.count())
    engine = _settle_precision(options.engine, given, hardware)
    source = ModelSource.find(options.model)
    tuning = settle_tuning(source, options.tuning, given)
    shape = Shape.of(transformers_model(tune(source.skeleton(), source, tuning, options.batch.seed)))

    data, encoder = settle_data(source, options.data)
    tallies = [Tally(path) for path in data.train_path]
    dataset = PromptDataset(example for _, example in read_examples(tallies, data, encoder))
    length = derived.run_length(options.batch, options.schedule, batch_size, len(dataset))
    steps = Steps(len(dataset), batch_size, length.steps_per_epoch, options.batch.seed, options.batch.shuffle)
    schedule = Schedule(options.schedule, options.optimizer.learning_rate, length.warmup_steps, length.decay_steps)

    memory = MemoryModel(shape, hardware, engine, ranks.count(), dataset.longest)
    engine = replace(engine, zero_stage=memory.zero_stage())
    config = ds_config(file, engine, options.optimizer.max_grad_norm, shape.trainable, hardware.is_gpu, ranks.say)
    options = replace(
        options,
        model=replace(options.model, model_name_or_path=source.adapter or source.base),
        tuning=tuning,
        data=data,
        batch=replace(
            options.batch,
            global_batch_size=batch_size,
            per_device_train_batch_size=None,
            gradient_accumulation_steps=None,
        ),
        engine=engine,
        output=replace(options.output, save_dtype=options.output.save_dtype or engine.precision),  # type: ignore[arg-type]
    )
    return Plan(options, source, encoder.template, dataset, tallies, length, steps, schedule, memory, config)


def _settle_precision(engine: EngineOptions, given: Values, hardware: Hardware) -> EngineOptions:
    if engine.offload and engine.zero_stage == 0:
        raise UserError("--offload needs ZeRO. Use --zero_stage 1, 2 or 3.")
    asked = engine.precision
    if asked == "fp16" and "precision" not in given and not hardware.has_fp16:
        asked = "auto"
        ranks.say(
            f"{engine.ds_file} asks for fp16, which this {hardware.name} lacks. Using {hardware.precision(asked)}."
        )
    return replace(engine, precision=hardware.precision(asked))  # type: ignore[arg-type]
