"""`zerotune eval`: scores the model or adapter that `--model_name_or_path` names."""

import json
import time
from dataclasses import replace

from zerotune import ranks
from zerotune.commands import assembly
from zerotune.commands.planning import Job, plan_job
from zerotune.config.ds_file import run_options
from zerotune.config.options import EvalOptions, ModelOptions
from zerotune.config.values import Values, build
from zerotune.engine.evaluation import Evaluator
from zerotune.engine.feed import Feed
from zerotune.engine.hardware import Hardware, share_cores
from zerotune.engine.references import measure_margins
from zerotune.models.source import ModelSource
from zerotune.models.tuning import as_saved
from zerotune.objectives.preference import PreferenceObjective


def run(given: Values) -> None:
    options, file = run_options(given, ranks.say)
    if ranks.count() > 1:
        ranks.connect()
    share_cores()
    hardware, source = Hardware.survey(), ModelSource.for_run(options)

    def job_for(source: ModelSource) -> Job:
        tuning = as_saved(source)
        tuning = replace(tuning, load_in_4bit=given.get("load_in_4bit", tuning.load_in_4bit))
        kept = {name: given[name] for name in given.keys() & {"precision", "load_in_4bit"}} | {"lora_dropout": 0}
        return plan_job(source, replace(options, tuning=tuning), file, kept, hardware, training=False)

    job = job_for(source)
    ranks.check_in()
    margins: dict[int, float] = {}
    chunks = (
        [chunk for held_out in job.held_out for chunk in held_out.chunks()]
        if job.options.data.objective == "dpo"
        else []
    )
    if chunks and (start := source.notes.get("started_from")):
        reference = ModelSource.find(ModelOptions(start, trust_remote_code=source.trust_remote_code))
        measure_margins(_feed(job_for(reference)), chunks, margins, ranks.check_in)
    feed = _feed(job)
    if isinstance(feed.objective, PreferenceObjective):  # A model that we did not train is its own reference.
        measure_margins(feed, chunks, margins, ranks.check_in)
        feed.objective.reference_margins = margins

    for held_out in job.held_out:
        started = time.perf_counter()
        result = Evaluator(feed, job.data.template, job.options)(held_out)
        facts = {"split": held_out.split, "name": held_out.dataset.name, "seconds": time.perf_counter() - started}
        if ranks.rank() == 0 and build(EvalOptions, given).json:
            print(json.dumps(facts | result.scores), flush=True)
        elif ranks.rank() == 0:
            print(f"{held_out.split} {held_out.dataset.name}, {len(held_out.indices):,} rows: {result}", flush=True)


def _feed(job: Job) -> Feed:
    """DeepSpeed comes in only to shard the weights."""
    if job.options.engine.zero_stage != 3:
        _, objective = assembly.load(job)
        return assembly.route(job, objective.requires_grad_(False).to(job.memory.hardware.device), None).feed
    from zerotune.engine import setup

    setup.connect()
    _, objective = assembly.load(job)
    return assembly.route(job, objective, setup.initialize(objective.requires_grad_(False), job.ds_config)).feed
