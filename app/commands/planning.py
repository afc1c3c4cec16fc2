"""Everything about a run that can be decided, and can go wrong, before weights load."""

import itertools
import json
import math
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
from zerotune.data.examples import Ids
from zerotune.data.packs import Layout, Unit
from zerotune.data.steps import Steps
from zerotune.engine.best import Criterion
from zerotune.engine.evaluation import HeldOut
from zerotune.engine.hardware import Hardware
from zerotune.engine.memory import MemoryModel
from zerotune.engine.resuming import RunRecord
from zerotune.engine.saves import SaveSchedule
from zerotune.engine.shape import Shape
from zerotune.errors import UserError
from zerotune.models.chatglm import ChatGLMConfig
from zerotune.models.integrity import computing_settings, weights_fingerprint
from zerotune.models.source import ModelSource
from zerotune.models.structure import context_length, has_expert_modules
from zerotune.models.tuning import settle_tuning, transformers_model, tune
from zerotune.objectives.base import PROBE_TOKENS, Objective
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

    @property
    def sample(self) -> Ids:
        """A little real text, to check the model on."""
        return self.datasets[0][0][0].input_ids[-PROBE_TOKENS:]


@dataclass(frozen=True)
class Course:
    """The steps of a training run."""

    steps: Steps
    length: RunLength
    schedule: Schedule
    criterion: Criterion | None
    saves: SaveSchedule


def plan_job(
    source: ModelSource,
    options: RunOptions,
    file: DsFile,
    given: Values,
    hardware: Hardware,
    earlier: RunRecord | None = None,
    training: bool = True,
) -> Job:
    if training and isinstance(source.config, ChatGLMConfig):
        options = file.options_under(given, for_chatglm=True)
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
    first_steps = [sketch.units(data.steps[step], 0) for step in (1, 2)] if data.steps else []
    step_tokens, step_rows = _rank_share(first_steps, hardware.ranks) if first_steps else (2**31, 0)
    shares_much = bool(first_steps) and _shares_much(first_steps[0], sketch)
    memory = MemoryModel(Shape.of(skeleton), hardware, options, longest, step_tokens, step_rows, shares_much)
    setting = memory.choose()
    if setting.stage == 3 and hardware.ranks > 1 and has_expert_modules(skeleton):
        raise UserError(
            f"Each expert of {source.base} is a module of its own. Under ZeRO-3, ranks that pick different experts "
            "would wait for each other for ever. Use --zero_stage 2 or lower."
        )
    options = replace(options, engine=replace(options.engine, zero_stage=setting.stage))
    config = ds_config(
        file,
        options.engine,
        max_grad_norm=options.optimizer.max_grad_norm,
        trainable=memory.shape.trainable,
        on_gpu=hardware.is_gpu,
        rank_count=hardware.ranks,
        sums_in_fp32=memory.sums_in_fp32(setting),
        say=ranks.say,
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
    criterion = Criterion.of(options.evaluation, sets, job.sketch.counts_tokens)
    return Course(steps, length, schedule, criterion, SaveSchedule(options.output, length))


def record_of(job: Job, course: Course, earlier: RunRecord | None) -> RunRecord:
    options, source, length = job.options, job.source, course.length
    identity: Values = {
        "the model's weights": [source.base_fingerprint, source.adapter and weights_fingerprint(source.adapter)],
        "the checksum of the model's weights": source.checksums,
        "the list of added tokens": source.given_token_ids,
        "the model's config": computing_settings(source.config),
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


def _rank_share(steps: list[list[Unit]], rank_count: int) -> tuple[int, int]:
    """About the most tokens and units that one rank gets in a step, to judge by these steps."""
    tokens = max(sum(len(sequence.input_ids) for unit in units for sequence in unit.sequences) for units in steps)
    return int(1.25 * tokens / rank_count), math.ceil(max(map(len, steps)) / rank_count)


def _shares_much(units: list[Unit], sketch: Objective) -> bool:
    """Whether a third of a step's tokens lie in common prefixes."""
    rows = sorted((unit.sequences[0].input_ids for unit in units), key=np.ndarray.tobytes)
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
