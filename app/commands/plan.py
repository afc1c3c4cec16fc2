"""`zerotune plan`: what a run would do and need, without weights or a GPU."""

import json
from dataclasses import asdict, replace
from typing import Any

import numpy as np

from zerotune import ranks
from zerotune.commands.planning import Course, Job, plan_course, plan_job
from zerotune.commands.summary import derived_values, describe_run, describe_setting, table
from zerotune.config.ds_file import run_options
from zerotune.config.options import PlanOptions
from zerotune.config.values import Values, build, flatten
from zerotune.data.oddities import ODDITIES
from zerotune.engine.hardware import Hardware
from zerotune.engine.memory import USABLE_SHARE, Setting
from zerotune.engine.saves import RESUMABLE_SAVES
from zerotune.models.source import ModelSource

SAMPLED_EXAMPLES = 512
ASSUMED_GIGABYTES = 80
CURVE_WIDTH, CURVE_HEIGHT = 60, 6
PERCENTILES = {"min": 0, "median": 50, "p90": 90, "p99": 99, "max": 100}


def run(given: Values) -> None:
    options, file = run_options(given, ranks.say)
    view = build(PlanOptions, given)
    job = plan_job(ModelSource.for_run(options), options, file, given, _hardware(view))
    course, setting = plan_course(job), job.memory.choose()
    facts = derived_values(job, course, setting) | {
        "sources": [_source(*pair) for pair in zip(course.steps.sources, course.steps.probabilities, strict=True)],
        "evaluation_sets": [
            {"split": held.split, "name": held.dataset.name} | asdict(held.dataset.tally) for held in job.held_out
        ],
        "packing": _packing(job, course, setting),
        "memory": [
            _memory(job, job.memory.at(stage, recompute))
            for stage in sorted({0, *job.memory.stages()})
            for recompute in (False, True)
            if stage or not options.engine.offload
        ],
        "choice": _memory(job, setting),
        "save_bytes": {"model": job.memory.model_bytes, "resume_state": job.memory.resume_bytes},
        "kept_saves": course.saves.kept_count,
        "disk_bytes": _disk_bytes(job, course),
    }
    if view.json:
        rates = list(map(course.schedule, range(course.length.total_steps)))
        print(json.dumps(facts | {"lr": rates, "options": flatten(job.options)}))
    else:
        shape = job.memory.shape
        print(table(describe_run(job, course, shape.trainable, shape.parameters) + _budgets(facts)))
        print(_sources_table(facts), _curve(course), _memory_table(job, facts, setting), sep="\n")


def _hardware(view: PlanOptions) -> Hardware:
    if view.gpu_memory:
        return Hardware.imagined(view.gpus or 1, view.gpu_memory)
    here = Hardware.survey()
    if not view.gpus:
        return here
    if here.is_gpu:
        return replace(here, ranks=view.gpus, neighbours=min(view.gpus, 8))
    ranks.say(f"Assuming GPUs of {ASSUMED_GIGABYTES} GB. --gpu_memory says otherwise.")
    return Hardware.imagined(view.gpus, ASSUMED_GIGABYTES)


def _source(source: Any, probability: float) -> dict[str, Any]:
    tally, lengths = source.tally, source.lengths
    return {
        "name": source.name,
        "rows": tally.rows,
        "kept": tally.kept,
        "truncated": tally.cut,
        "dropped": tally.rows - tally.kept,
        **{name: getattr(tally, name) for name in (*ODDITIES, "bad", "held_out", "unused_columns", "notes")},
        "probability": float(probability),
        "tokens": int(lengths.sum()),
        "label_share": source.label_count / int(lengths.sum()),
        "lengths": dict(
            zip(PERCENTILES, np.percentile(lengths, list(PERCENTILES.values())).astype(int).tolist(), strict=True)
        ),
    }


def _packing(job: Job, course: Course, setting: Setting) -> dict[str, int]:
    """Token counts of the first steps: as they are, with each step padded to its longest row, and as computed."""
    sketch = job.sketch
    sketch.route = replace(sketch.route, layout=sketch.layouts[0])
    packer = job.memory.packer(sketch, setting)
    totals = dict.fromkeys(("examples", "tokens", "padded_tokens", "computed_tokens"), 0)
    for step in range(1, course.length.total_steps + 1):
        examples = course.steps[step]
        units = sketch.units(examples, step)
        lengths = [len(sequence.input_ids) for unit in units for sequence in unit.sequences]
        totals["examples"] += len(examples.examples)
        totals["tokens"] += sum(lengths)
        totals["padded_tokens"] += max(lengths) * len(lengths)
        groups = packer.all_packs(units, setting.lanes)
        totals["computed_tokens"] += sum(sketch.collate(group).computed_tokens for group in groups)
        if totals["examples"] >= SAMPLED_EXAMPLES:
            break
    return totals


def _memory(job: Job, setting: Setting) -> dict[str, Any]:
    memory = job.memory
    device = int(memory.device_bytes(setting))
    return {
        "zero_stage": setting.stage,
        "recomputed_layers": setting.recomputed,
        "pack_tokens": setting.pack_tokens,
        "packs_at_a_time": setting.lanes,
        "device_bytes": device,
        "host_bytes": int(memory.host_bytes(setting.stage))
        if memory.hardware.is_gpu
        else device * memory.hardware.neighbours,
        "fits": memory.fits(setting),
    }


def _disk_bytes(job: Job, course: Course) -> int:
    """The most that the run's saves and `final` take at any time."""
    # The newest, the best as each of them knows it, and the one that is being written.
    resumable = min(RESUMABLE_SAVES * (2 if course.criterion else 1) + 1, course.length.total_steps)
    folders = min(course.saves.kept_count - 1 + resumable, course.length.total_steps) + 1
    return folders * job.memory.model_bytes + resumable * job.memory.resume_bytes


def _budgets(facts: dict[str, Any]) -> list[tuple[str, str]]:
    packing, samples = (
        facts["packing"],
        ", ".join(f"{count:,} {split}" for split, count in facts["num_samples"].items()),
    )
    decay = f"; decay ends after {facts['decay_samples']:,}" if facts["decay_samples"] else ""
    shares = [packing["computed_tokens"] / packing[name] for name in ("tokens", "padded_tokens")]
    return [
        ("samples", samples + decay),
        ("packing", f"computes {shares[0]:.0%} of the rows' tokens, and {shares[1]:.0%} of what padded steps hold"),
    ]


def _sources_table(facts: dict[str, Any]) -> str:
    rows = [["source", "rows", "kept", "cut", "dropped", "mix", "labels", "length: min", *list(PERCENTILES)[1:]]]
    for source in facts["sources"]:
        counts = [f"{source[name]:,}" for name in ("rows", "kept", "truncated", "dropped")]
        shares = [f"{source[name]:.1%}" for name in ("probability", "label_share")]
        rows.append([source["name"], *counts, *shares, *map(str, source["lengths"].values())])
    return _columns(rows)


def _curve(course: Course) -> str:
    total, peak = course.length.total_steps, course.schedule.peak
    rates = [course.schedule(column * total // CURVE_WIDTH) for column in range(CURVE_WIDTH)]
    eighths = [round(8 * CURVE_HEIGHT * rate / peak) if peak else 0 for rate in rates]
    lines = ["", "learning rate"]
    for row in reversed(range(CURVE_HEIGHT)):
        label = f"{peak:.1e}" if row == CURVE_HEIGHT - 1 else "" if row else "0"
        lines.append(
            f"{label:>8} |" + "".join(" ▁▂▃▄▅▆▇█"[min(8, max(0, level - 8 * row))] for level in eighths).rstrip()
        )
    return "\n".join([*lines, f"{'':10}step 1{total:>{CURVE_WIDTH - 6},}"])


def _memory_table(job: Job, facts: dict[str, Any], setting: Setting) -> str:
    def size(count: float) -> str:
        return f"{count / 2**30:.1f} GB" if count >= 2**28 else f"{count / 2**20:.1f} MB"

    hardware = job.memory.hardware
    rows = [
        [
            "ZeRO stage",
            "recomputed layers",
            "pack tokens",
            "per GPU" if hardware.is_gpu else "per rank",
            "per host",
            "fits",
        ]
    ]
    for row in facts["memory"]:
        packs = f"{row['packs_at_a_time']} x " * (row["packs_at_a_time"] > 1) + str(row["pack_tokens"])
        counts = [str(row["zero_stage"]), str(row["recomputed_layers"]), packs]
        rows.append([*counts, size(row["device_bytes"]), size(row["host_bytes"]), "yes" if row["fits"] else "no"])
    verdict = f"{describe_setting(job, setting)}: {size(facts['choice']['device_bytes'])} of {size(hardware.memory)}"
    lines = [
        (
            "save",
            f"{size(job.memory.model_bytes)} of weights and {size(job.memory.resume_bytes)} to resume from",
        ),
        ("disk", f"at most {size(facts['disk_bytes'])} in total; saves kept at the end: {facts['kept_saves']:,}"),
    ]
    if facts["choice"]["fits"]:
        lines.append(("fastest", verdict))
    else:
        lines.append(
            (
                "too big",
                f"No setting fits in {USABLE_SHARE:.0%} of the memory. The smallest is {verdict}.",
            )
        )
        lines.append(("", "Try more GPUs, --offload, --train_type lora, --load_in_4bit or a lower --max_len."))
    return f"{_columns(rows)}\n\n{table(lines)}"


def _columns(rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n" + "\n".join("  ".join(map(str.rjust, row, widths)) for row in rows)
