"""Writes the very batches that zerotune will train on as token rows, for its peers."""

import json
from pathlib import Path

import numpy as np

from zerotune.commands.planning import Job, plan_job
from zerotune.config.ds_file import run_options
from zerotune.config.options import RunOptions
from zerotune.config.parsing import parse
from zerotune.data.packs import Unit
from zerotune.data.steps import Step, seed_from
from zerotune.engine.hardware import Hardware
from zerotune.models.source import ModelSource


def plan(argv: list[str]) -> Job:
    given = parse(argv, "train", "", RunOptions)
    options, file = run_options(given, print)
    return plan_job(ModelSource.for_run(options), options, file, given, Hardware.survey())


def write_steps(job: Job, steps: list[Step], path: Path) -> list[int]:
    """Returns each step's tokens. A step's rows go by length, which spares the peer padding."""
    tokens = []
    with path.open("w") as file:
        for number, step in enumerate(steps, 1):
            units = job.sketch.units(step, seed_from(job.options.batch.seed, "units", number))
            file.writelines(
                json.dumps(_row(unit, job.options.data.objective)) + "\n" for unit in sorted(units, key=_size)
            )
            tokens.append(sum(map(_size, units)))
    return tokens


def _size(unit: Unit) -> int:
    return sum(len(sequence.input_ids) for sequence in unit.sequences)


def _row(unit: Unit, objective: str) -> dict[str, object]:
    ids, labels = (part.tolist() for part in unit.sequences[0])
    split = labels.count(-100)
    if objective == "dpo":
        rejected = unit.sequences[1].input_ids.tolist()
        return {"prompt_ids": ids[:split], "chosen_ids": ids[split:], "rejected_ids": rejected[split:]}
    if objective == "seq2seq":
        return {"input_ids": ids[:split], "labels": ids[split:]}
    row: dict[str, object] = {"input_ids": ids, "labels": labels}
    if unit.facts:
        segments = (np.arange(len(ids)) >= unit.facts[0]).astype(int).tolist()
        row |= {"token_type_ids": segments, "next_sentence_label": int(unit.facts[1])}
    return row
