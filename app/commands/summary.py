"""A run in a few lines, as `train` and `plan` begin."""

from dataclasses import asdict

from zerotune.commands.planning import Course, Job
from zerotune.config.unused import unused_options
from zerotune.config.values import Values
from zerotune.engine.memory import Setting
from zerotune.models.structure import context_length


def table(lines: list[tuple[str, str]]) -> str:
    return "\n".join(f"{label:9}{text}" for label, text in lines)


def describe_run(job: Job, course: Course, trainable: int, total: int) -> list[tuple[str, str]]:
    options, length, batch = job.options, course.length, job.options.batch
    size = f"{batch.global_batch_size} rows" if batch.global_batch_size else f"{batch.tokens_in_batch} tokens"
    return [
        ("model", str(job.source)),
        (
            "tuning",
            f"{options.tuning.train_type}: {trainable:,} of {total:,} parameters train ({trainable / total:.2%})",
        ),
        *(("data", str(source.tally)) for source in course.steps.sources),
        *((held_out.split, str(held_out.dataset.tally)) for held_out in job.held_out),
        ("tokens", f"objective {options.data.objective}, mode {options.data.mode}, max_len {options.data.max_len}"),
        *(("hint", hint) for hint in job.data.advice),
        *(("unused", line) for line in unused_options(options, job.source.kind, len(course.steps.sources), length)),
        ("steps", f"{length.total_steps:,} of {size}, {length.steps_per_epoch:,} an epoch"),
        (
            "schedule",
            f"{options.schedule.lr_scheduler_type} from {course.schedule.peak:g}, "
            f"after {length.warmup_steps} warm-up steps, to step {length.decay_steps}",
        ),
    ]


def describe_setting(job: Job, setting: Setting) -> str:
    hardware, engine = job.memory.hardware, job.options.engine
    return (
        f"{hardware.ranks} x {hardware.name}, {engine.precision}, ZeRO stage {setting.stage}"
        f"{' with offload' * engine.offload}, {setting.pack_tokens} tokens a pack, "
        f"{f'{setting.lanes} packs at a time, ' * (setting.lanes > 1)}{setting.recomputed} layers recomputed"
    )


def derived_values(job: Job, course: Course, setting: Setting) -> Values:
    """Those that depend on the run's length or hardware. The others are settled in the options themselves."""
    options, length = job.options, course.length
    size, evaluation = options.batch.global_batch_size, options.evaluation
    evaluations = length.total_steps // (evaluation.eval_steps or length.steps_per_epoch) + 1

    def samples(split: str, iters: int | None, times: int) -> int:
        rows = sum(len(held_out.indices) for held_out in job.held_out if held_out.split == split)
        return times * (size * iters if size and iters else rows)

    examples = sum(map(len, course.steps.sources))
    epochs, rest = divmod(length.total_steps, length.steps_per_epoch)
    if size and (options.batch.max_steps or options.batch.drop_last):
        trained = size * length.total_steps
    else:
        trained = epochs * examples + rest * (size or examples // length.steps_per_epoch)
    return asdict(length) | {
        "global_batch_size": size,
        "num_samples": {
            "train": trained,
            "eval": samples("eval", evaluation.eval_iters, evaluations),
            "test": samples("test", evaluation.test_iters, 1),
        },
        "decay_samples": size and size * length.decay_steps,
        "vocab_size": job.source.vocab_size,
        "max_position_embeddings": context_length(job.source.config),
        "ranks": job.memory.hardware.ranks,
        "pack_tokens": setting.pack_tokens,
        "packs_at_a_time": setting.lanes,
        "recomputed_layers": setting.recomputed,
    }
