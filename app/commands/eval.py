"""`zerotune eval`: scores the model or adapter that `--model_name_or_path` names."""

import json
import time
from dataclasses import replace
from pathlib import Path

from zerotune import ranks, run_folder
from zerotune.commands import assembly
from zerotune.commands.planning import Job, plan_job
from zerotune.config.ds_file import DsFile, run_options
from zerotune.config.options import EvalOptions, ModelOptions, RunOptions, ScratchOptions, TuningOptions
from zerotune.config.values import Values, build
from zerotune.engine.evaluation import Evaluator
from zerotune.engine.feed import Feed
from zerotune.engine.hardware import Hardware, share_cores
from zerotune.engine.logs import write_predictions
from zerotune.engine.references import measure_margins
from zerotune.errors import UserError, cause_and_remedy
from zerotune.models.source import NOTES_FILE, ModelSource
from zerotune.models.tuning import as_saved
from zerotune.models.vocabulary import stored_row_starts
from zerotune.objectives.preference import PreferenceObjective


def run(given: Values) -> None:
    options, file = run_options(given, ranks.say)
    own = build(EvalOptions, given)
    if ranks.count() > 1:
        ranks.connect()
    share_cores()
    options = _with_trained_model(options)
    source = ModelSource.for_run(options)
    ranks.say(f"Weights: {source}")
    if "dpo_beta" in source.notes and "dpo_beta" not in given:
        options = replace(options, objectives=replace(options.objectives, dpo_beta=source.notes["dpo_beta"]))
    tuning = as_saved(source)
    tuning = replace(tuning, load_in_4bit=given.get("load_in_4bit", tuning.load_in_4bit))
    job = _plan(source, replace(options, tuning=tuning), file, given)
    folder = _folder_for_predictions(options)
    ranks.check_in()

    margins: dict[int, float] = {}
    has_pairs = job.options.data.objective == "dpo"
    chunks = [chunk for held_out in job.held_out for chunk in held_out.chunks()] if has_pairs else []
    start = own.reference_model or source.notes.get("started_from")
    if has_pairs and start:
        measure_margins(_feed(_plan_reference(job, start, file, given)), chunks, margins, ranks.check_in)
    elif has_pairs:
        ranks.say("Reference: the same weights, so every margin is 0. --reference_model names others.")
    elif own.reference_model:
        ranks.say("--reference_model has no effect on rows that are not preference pairs.")
    feed = _feed(job)
    if isinstance(feed.objective, PreferenceObjective):
        measure_margins(feed, chunks, margins, ranks.check_in)
        feed.objective.reference_margins = margins

    for held_out in job.held_out:
        started, name = time.perf_counter(), held_out.dataset.name
        result = Evaluator(feed, job.data.template, job.options)(held_out)
        facts = {"split": held_out.split, "name": name, "seconds": time.perf_counter() - started}
        if ranks.rank() == 0:
            line = f"{held_out.split} {name}, {len(held_out.indices):,} rows: {result}"
            print(json.dumps(facts | result.scores) if own.json else line, flush=True)
            if folder and result.predictions:  # Named by the weights, so that those of other models stay.
                stem = f"{held_out.split}-{name}-of-{'-'.join(Path(source.name).parts[-2:])}"
                ranks.say(f"Saved {write_predictions(folder, stem, result.predictions)}")
        ranks.check_in()


def _with_trained_model(options: RunOptions) -> RunOptions:
    """The options of a run from scratch name a config. The weights are those that the run left."""
    if not options.scratch.from_scratch:
        return options
    named, folder = Path(options.model.model_name_or_path).expanduser(), options.output.output_dir
    if not (run_folder.is_run(named) or (named / NOTES_FILE).exists()):
        if not (folder and run_folder.is_run(folder)):
            raise UserError("--from_scratch would score random weights. Name the trained ones as --model_name_or_path.")
        named = folder
    return replace(options, scratch=ScratchOptions(), model=replace(options.model, model_name_or_path=str(named)))


def _folder_for_predictions(options: RunOptions) -> Path | None:
    """Made now, so that no answers are generated in vain."""
    folder = options.output.output_dir
    if not (folder and options.evaluation.eval_metrics):
        return None
    try:
        (folder / run_folder.PREDICTIONS).mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"Cannot use --output_dir {folder}: {cause_and_remedy(error, folder)}.") from None
    return folder


def _plan(source: ModelSource, options: RunOptions, file: DsFile, given: Values) -> Job:
    """`options.tuning` says how to load `source`. The flags' own tuning options describe some training run."""
    kept = {"lora_dropout": 0, "load_in_4bit": options.tuning.load_in_4bit}
    kept |= {name: given[name] for name in given.keys() & {"precision"}}
    options = replace(options, tuning=replace(options.tuning, lora_dropout=0.0))
    return plan_job(source, options, file, kept, Hardware.survey(), training=False)


def _plan_reference(job: Job, start: str, file: DsFile, given: Values) -> Job:
    """The model as preference tuning began with it."""
    trained, is_named = job.source, "reference_model" in given
    recorded = trained.notes.get("reference", {})
    try:
        source = _find_reference(trained, start, job.options.model)
    except UserError as error:
        raise UserError(
            f"Preference pairs are scored against the model that training began with, {start}, which does not load. "
            f"If it has moved, name it with --reference_model. {error}"
        ) from None
    ranks.say(f"Reference: {source}")
    # It must read the same tokens.
    source = replace(source, tokenizer=trained.tokenizer).with_room_for(stored_row_starts(recorded))
    if not is_named and recorded.get("checksums", source.checksums) != source.checksums:
        raise UserError(
            f"The weights in {start} are no longer those that training began with, so they are not its reference. "
            "Name the right ones with --reference_model."
        )
    tuning, batch = as_saved(source), job.options.batch
    if job.options.tuning.load_in_4bit or recorded.get("tuning", {}).get("load_in_4bit"):
        tuning = replace(tuning, load_in_4bit=given.get("load_in_4bit", True))
    if recorded and recorded["tuning"]["train_type"] == "ptuning" and not source.adapter:
        # Unlike a new LoRA, a new prefix already changes the model. It follows from the seed.
        tuning, batch = TuningOptions(**recorded["tuning"]), replace(batch, seed=recorded["seed"])
    return _plan(source, replace(job.options, tuning=tuning, batch=batch), file, given)


def _find_reference(trained: ModelSource, start: str, options: ModelOptions) -> ModelSource:
    trust = options.trust_remote_code
    if not trained.adapter:
        return ModelSource.find(ModelOptions(start, trust_remote_code=trust))
    if start == trained.recorded_base:  # A new adapter: its base may have moved, and has been found.
        return ModelSource.find(ModelOptions(trained.base, trust_remote_code=trust))
    is_adapter = (Path(start) / "adapter_config.json").exists()
    return ModelSource.find(ModelOptions(start, options.base_model if is_adapter else None, trust))


def _feed(job: Job) -> Feed:
    """DeepSpeed comes in only to shard the weights."""
    if job.options.engine.zero_stage != 3:
        _, objective = assembly.load(job)
        return assembly.route(job, objective.requires_grad_(False).to(job.memory.hardware.device), None).feed
    from zerotune.engine import setup

    setup.connect()
    setup.check_config(job.ds_config, job.options.engine.ds_file)
    _, objective = assembly.load(job)
    return assembly.route(job, objective, setup.initialize(objective.requires_grad_(False), job.ds_config)).feed
