"""`zerotune train`: claim the folder, plan, load, check, and run from wherever the last job ended."""

import contextlib
from dataclasses import asdict, replace
from pathlib import Path

from zerotune import checksums, ranks
from zerotune.commands import assembly
from zerotune.commands.planning import Course, plan_course, plan_job, record_of
from zerotune.commands.running import Run
from zerotune.commands.summary import derived_values, describe_run, describe_setting, table
from zerotune.config.ds_file import DsFile, run_options
from zerotune.config.options import RunOptions
from zerotune.config.values import Values, flatten
from zerotune.engine import crashes, output_dir, round_robin_saves, setup
from zerotune.engine.fragments import verify_fragments
from zerotune.engine.hardware import Hardware, share_cores
from zerotune.engine.resuming import Past, RunRecord
from zerotune.errors import ReportedError, UserError
from zerotune.models.integrity import refuse_changed_files
from zerotune.models.source import ModelSource
from zerotune.models.structure import count_parameters
from zerotune.run_folder import FINAL, RUN_FILE, STATUS_FILE, read_json, result_of


def run(given: Values) -> None:
    options, file = run_options(given, ranks.say)
    if (folder := options.output.output_dir) is None:
        raise UserError("--output_dir is required. Name a new folder for the run.")
    setup.connect()
    output_dir.claim(folder)
    past = Past.of(folder)
    try:
        _train(options, file, given, folder, past)
    except Exception as error:
        _note_failure(folder, error)
        raise


def _train(options: RunOptions, file: DsFile, given: Values, folder: Path, past: Past) -> None:
    share_cores()
    job = plan_job(ModelSource.for_run(options), options, file, given, Hardware.survey(), past.record)
    setup.check_config(job.ds_config, file.name)
    course = plan_course(job, past.record)
    record = record_of(job, course, past.record)
    changes = past.changes_to(record, folder)
    ranks.check_in()
    if past.is_all_of(record):
        _report_finished(folder)
        return
    if past.save and ranks.rank() == 0:
        round_robin_saves.is_misnamed(past.save, job.ds_config)  # It may refuse, before this job's config is written.
    ranks.check_in()

    model, objective = assembly.load(job)
    engine = setup.start_engine(objective, job.ds_config, job.options.optimizer, course.schedule)
    verify_fragments(engine)  # Before any hours are spent.
    routed = assembly.route(job, objective, engine)
    if ranks.rank() == 0:
        derived = derived_values(job, course, routed.setting) | {"route": str(objective.route)}
        output_dir.write_json(folder / RUN_FILE, checksums.sealed(asdict(record)))
        output_dir.write_status(folder, "running", "", step=past.step)
        output_dir.write_config(folder, flatten(job.options), derived, job.ds_config)
    ranks.check_in()
    lines = describe_run(job, course, count_parameters(objective, trainable_only=True), job.memory.shape.parameters)
    lines += [("engine", describe_setting(job, routed.setting)), ("path", str(objective.route))]
    lines += [("fallback", refusal) for refusal in routed.refusals]
    lines += [("resume", line) for line in _describe_resume(course, past, record) + changes]
    ranks.say(table(lines))
    Run(job, course, record, past, engine, model, routed.feed).go()


def _report_finished(folder: Path) -> None:
    try:
        refuse_changed_files(str(folder / FINAL), weights=True)
    except UserError:
        raise UserError(
            f"The run in {folder} is finished, but the weights in {folder / FINAL} have changed since. "
            "Move that folder away, and the same command makes it again from the last save."
        ) from None
    ranks.say(f"The run in {folder} is already finished. Its result is {result_of(folder)}")


def _describe_resume(course: Course, past: Past, record: RunRecord) -> list[str]:
    if not (past.save and past.record):
        return []
    lines = [f"from {past.save.path}"]
    if past.record.first_ranks != ranks.count():
        lines.append(f"the run began on {past.record.first_ranks} ranks, and keeps its batches")
    if past.record.total_steps != record.total_steps:
        before = replace(course.schedule, decay_steps=past.record.decay_steps)(past.step)
        lines.append(
            f"for {record.total_steps} steps in place of {past.record.total_steps}, with the same warm-up: the next "
            f"step's learning rate is {course.schedule(past.step):.3g} in place of {before:.3g}"
        )
    return lines


def _note_failure(folder: Path, error: Exception) -> None:
    """A refused command leaves a finished run finished. A rank that only lost its peer leaves the word to that one."""
    status = read_json(folder / STATUS_FILE)
    if status.get("state") == "finished" or (crashes.has_lost_peer(error) and status.get("state") != "running"):
        return
    message = str(error) if isinstance(error, ReportedError) else crashes.describe(error)
    with contextlib.suppress(ReportedError):
        output_dir.write_status(folder, "failed", message, step=status.get("step", 0))
