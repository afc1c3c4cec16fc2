"""Everything about a run that can be decided, and can go wrong, before weights load."""

import itertools
import json
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from zerotune import ranks
from zerotune.commands.preparation import PreparedData, prepare_data
from zerotune.config import derived
from zerotune.config.derived import RunLength
from zerotune.config.ds_config import ds_config
from zerotune.config.ds_file import DsFile
from zerotune.config.options import EngineOptions, RunOptions
from zerotune.config.values import Values, flatten
from zerotune.data.dataset import PromptDataset
from zerotune.data.packs import Layout
from zerotune.data.steps import Steps
from zerotune.engine.best import Criterion
from zerotune.engine.evaluation import HeldOut
from zerotune.engine.hardware import Hardware
from zerotune.engine.memory import MemoryModel
from zerotune.engine.resuming import RunRecord
from zerotune.engine.shape import Shape
from zerotune.errors import UserError
from zerotune.models.files import fingerprint
from zerotune.models.source import ModelSource
from zerotune.models.structure import context_length
from zerotune.models.tuning import settle_tuning, transformers_model, tune
from zerotune.objectives.base import Objective
from zerotune.objectives.choice import objective_for
from zerotune.schedules import Schedule


@dataclass(frozen=True)
class Job:
    """What training and evaluation both need."""

    options: RunOptions  # with the automatic choices made
    source: ModelSource
    data: PreparedData
    datasets: list[PromptDataset]
    held_out: list[HeldOut]
    sketch: Objective  # on a model without weights
    memory: MemoryModel
    ds_config: dict[str, Any]


@dataclass(frozen=True)
class Course:
    """The steps of a training run."""

    steps: Steps
    length: RunLength
    schedule: Schedule
    criterion: Criterion | None


def plan_job(
    source: ModelSource,
    options: RunOptions,
    file: DsFile,
    given: Values,
    hardware: Hardware,
    earlier: RunRecord | None = None,
    training: bool = True,
) -> Job:
    options = replace(
        options,
        tuning=settle_tuning(source, options.tuning, given),
        engine=_settle_engine(options.engine, given, hardware),
    )
    skeleton = tune(source.skeleton(), source, options.tuning)
    if not training:
        skeleton.requires_grad_(False)
    options = _leave_room_for_prefix(options, source)
    data = prepare_data(
        source,
        _keep_batch_size(options, earlier, hardware.ranks),
        earlier.first_ranks if earlier else hardware.ranks,
        training,
    )
    options = replace(
        data.options,
        model=replace(
            options.model, model_name_or_path=source.name, base_model=options.model.base_model and source.base
        ),
        output=replace(options.output, save_dtype=options.output.save_dtype or options.engine.precision),  # type: ignore[arg-type]
    )
    sketch = objective_for(transformers_model(skeleton), source.tokenizer, options)
    held_out = _held_out(data, options, source)

    datasets = [*(data.steps.sources if data.steps else ()), *data.eval_sets, *data.test_sets]
    if not datasets:
        raise UserError("There is nothing to evaluate. Give --eval_path or --test_path.")
    longest = max(
        int(dataset.lengths.max()) if options.data.objective == "dpo" else dataset.longest for dataset in datasets
    )
    step_tokens = _step_tokens(data.steps, hardware.ranks) if data.steps else 2**31
    shares_much = bool(data.steps and _shares_much(data.steps, sketch))
    memory = MemoryModel(Shape.of(skeleton), hardware, options, longest, step_tokens, shares_much)
    options = replace(options, engine=replace(options.engine, zero_stage=memory.choose().stage))
    config = ds_config(
        file, options.engine, options.optimizer.max_grad_norm, memory.shape.trainable, hardware.is_gpu, ranks.say
    )
    return Job(options, source, data, datasets, held_out, sketch, replace(memory, options=options), config)


def plan_course(job: Job, earlier: RunRecord | None = None) -> Course:
    options, steps = job.options, job.data.steps
    assert steps
    length = derived.run_length(options.batch, options.schedule, steps.per_epoch)
    if earlier and all(_settings(options)[name] == earlier.settings[name] for name in ("warmup_steps", "warmup_ratio")):
        length = replace(length, warmup_steps=earlier.warmup_steps)
    schedule = Schedule(options.schedule, options.optimizer.learning_rate, length.warmup_steps, length.decay_steps)
    sets = [dataset.name for dataset in job.data.eval_sets]
    return Course(steps, length, schedule, Criterion.of(options.evaluation, sets, job.sketch.counts_tokens))


def record_of(job: Job, course: Course, earlier: RunRecord | None) -> RunRecord:
    options, source, length = job.options, job.source, course.length
    identity: Values = {
        "the model's weights": [source.base_fingerprint, source.adapter and fingerprint(source.adapter)]
    }
    identity |= (
        {"objective": options.data.objective}
        | flatten(options.objectives)
        | flatten(options.tuning)
        | course.steps.identity
    )
    first_ranks = earlier.first_ranks if earlier else ranks.count()
    return RunRecord(
        json.loads(json.dumps(identity)),
        _settings(options),
        first_ranks,
        length.total_steps,
        length.warmup_steps,
        length.decay_steps,
    )


def _settings(options: RunOptions) -> Values:
    return flatten(options.optimizer) | flatten(options.schedule)


def _held_out(data: PreparedData, options: RunOptions, source: ModelSource) -> list[HeldOut]:
    evaluation = options.evaluation
    if evaluation.eval_metrics and (source.kind == "masked" or data.template is None):
        raise UserError("--eval_metrics score generated text, which this model cannot write. Leave them out.")
    sets = {"eval": data.eval_sets, "test": data.test_sets}
    needs = {
        "eval_steps": sets["eval"],
        "eval_iters": sets["eval"],
        "test_iters": sets["test"],
        "eval_metrics": sets["eval"] + sets["test"],
    }
    for name, datasets in needs.items():
        if getattr(evaluation, name) and not datasets:
            raise UserError(f"--{name} has no set to apply to. Give --{name[:4]}_path, or leave it out.")
    return [HeldOut.of(split, dataset, options, data.questions) for split in sets for dataset in sets[split]]


def _step_tokens(steps: Steps, rank_count: int) -> int:
    tokens = [
        sum(len(sequence.input_ids) for example in steps[step].examples for sequence in example) for step in (1, 2)
    ]
    return int(1.25 * np.max(tokens) / rank_count)


def _shares_much(steps: Steps, sketch: Objective) -> bool:
    """Whether a third of the first step's tokens lie in common prefixes."""
    rows = sorted((unit.sequences[0].input_ids for unit in sketch.units(steps[1], 0)), key=np.ndarray.tobytes)
    shared = sum(itertools.starmap(sketch.reading.shared_length, itertools.pairwise(rows)))
    return Layout.TREE in sketch.layouts and 3 * shared > sum(map(len, rows))


def _keep_batch_size(options: RunOptions, earlier: RunRecord | None, rank_count: int) -> RunOptions:
    """Someone who resumes on fewer ranks may have raised the accumulation to make up for it."""
    size = earlier and earlier.identity.get("global_batch_size")
    batch = options.batch
    if size and size == derived.global_batch_size(batch, rank_count):
        return replace(
            options,
            batch=replace(
                batch, global_batch_size=size, per_device_train_batch_size=None, gradient_accumulation_steps=None
            ),
        )
    return options


def _leave_room_for_prefix(options: RunOptions, source: ModelSource) -> RunOptions:
    context, length = context_length(source.config), options.tuning.pre_seq_len
    if options.tuning.train_type != "ptuning" or not context:
        return options
    if length + (options.data.max_len or 2) > context:
        raise UserError(f"--pre_seq_len and --max_len add up to more than the model's context of {context}. Lower one.")
    max_len = options.data.max_len or min(context - length, derived.DEFAULT_MAX_LEN)
    return replace(options, data=replace(options.data, max_len=max_len))


def _settle_engine(engine: EngineOptions, given: Values, hardware: Hardware) -> EngineOptions:
    asked = engine.precision
    if asked == "fp16" and "precision" not in given and not hardware.has_fp16:
        asked = "auto"
        ranks.say(
            f"{engine.ds_file} asks for fp16, which this {hardware.name} lacks. Using {hardware.precision(asked)}."
        )
    engine = replace(engine, precision=hardware.precision(asked))  # type: ignore[arg-type]
    if engine.zero_stage == 0 and engine.precision == "fp16":
        ranks.say(
            "At stage 0, DeepSpeed unscales fp16 gradients that it never scaled. Using stage 1, which is as fast."
        )
        return replace(engine, zero_stage=1)
    return engine
