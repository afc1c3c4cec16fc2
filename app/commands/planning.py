"""Everything about a run that can be decided, and can go wrong, before weights load."""

from dataclasses import dataclass, replace
from typing import Any

from zerotune import ranks
from zerotune.commands.preparation import prepare_data
from zerotune.config import derived
from zerotune.config.derived import RunLength
from zerotune.config.ds_config import ds_config
from zerotune.config.ds_file import DsFile
from zerotune.config.options import EngineOptions, RunOptions
from zerotune.config.values import Values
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
    length: RunLength
    steps: Steps
    schedule: Schedule
    memory: MemoryModel
    ds_config: dict[str, Any]


def make_plan(options: RunOptions, file: DsFile, given: Values, hardware: Hardware) -> Plan:
    engine = _settle_precision(options.engine, given, hardware)
    source = ModelSource.find(options.model)
    tuning = settle_tuning(source, options.tuning, given)
    shape = Shape.of(transformers_model(tune(source.skeleton(), source, tuning, options.batch.seed)))

    data = prepare_data(source, options, ranks.count())
    options, steps = data.options, data.steps
    assert steps
    length = derived.run_length(options.batch, options.schedule, steps.per_epoch)
    schedule = Schedule(options.schedule, options.optimizer.learning_rate, length.warmup_steps, length.decay_steps)

    memory = MemoryModel(shape, hardware, engine, ranks.count(), max(s.longest for s in steps.sources))
    engine = replace(engine, zero_stage=memory.zero_stage())
    config = ds_config(file, engine, options.optimizer.max_grad_norm, shape.trainable, hardware.is_gpu, ranks.say)
    options = replace(
        options,
        model=replace(options.model, model_name_or_path=source.adapter or source.base),
        tuning=tuning,
        engine=engine,
        output=replace(options.output, save_dtype=options.output.save_dtype or engine.precision),  # type: ignore[arg-type]
    )
    return Plan(options, source, data.template, length, steps, schedule, memory, config)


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
