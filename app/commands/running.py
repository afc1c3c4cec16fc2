"""What happens around the steps of one job: logs, evaluations, saves, and stopping in time."""

import contextlib
import itertools
from dataclasses import asdict, dataclass
from typing import Any

from zerotune import ranks
from zerotune.commands.planning import Course, Job
from zerotune.data.steps import seed_from
from zerotune.engine import optimizer_state, output_dir, saves
from zerotune.engine.charts import Norms, step_scalars
from zerotune.engine.evaluation import Evaluator
from zerotune.engine.feed import Feed
from zerotune.engine.logs import Logs
from zerotune.engine.loop import train
from zerotune.engine.progress import Progress
from zerotune.engine.references import MarginFile, measure_margins
from zerotune.engine.resuming import Past, RunRecord
from zerotune.engine.saver import Saver
from zerotune.engine.saves import Save
from zerotune.engine.stopping import Stop, Stopped, Stopper
from zerotune.errors import ReportedError
from zerotune.models.writing import companion_files
from zerotune.objectives.preference import PreferenceObjective

SHOWN_ANSWERS = 3


@dataclass
class Standing:
    """Where the run stands. Every save holds it."""

    step: int = 0
    evaluated_step: int | None = None
    criterion: str | None = None
    best_value: float | None = None
    best_save: str | None = None
    evaluations_since_best: int = 0


class Run:
    def __init__(
        self, job: Job, course: Course, record: RunRecord, past: Past, engine: Any, model: Any, feed: Feed
    ) -> None:
        options, template = job.options, job.data.template
        assert options.output.output_dir
        self.job, self.course, self.record, self.past, self.engine, self.feed = job, course, record, past, engine, feed
        self.folder, self.total = options.output.output_dir, course.length.total_steps
        self.standing = Standing(**past.state.get("progress", {}))
        sets = [dataset.fingerprint for dataset in job.data.eval_sets]
        criterion = " ".join([course.criterion.score, *course.criterion.sets, *sets]) if course.criterion else None
        if self.standing.criterion != criterion:  # Earlier scores do not compare with the coming ones.
            self.standing = Standing(past.step, self.standing.evaluated_step, criterion)
        self.saved_step = past.step
        self.has_advanced = False  # Whether this job has done anything that the next need not repeat.

        companions = (
            companion_files(model, job.source.tokenizer, template.stop_ids if template else [], _notes(job))
            if ranks.rank() == 0
            else {}
        )
        self.logs = Logs(self.folder, past.step, past.state.get("logs", {}))
        if not past.save and ranks.rank() == 0:
            self.logs.texts(
                0, "config", [(output_dir.CONFIG_FILE, (self.folder / output_dir.CONFIG_FILE).read_text("utf-8"))]
            )
        ranks.check_in()
        self.saver = Saver(
            engine, model, companions, options.output, job.memory.hardware.neighbours, past.state.get("save_seconds")
        )
        self.stopper = Stopper(self.folder, options.output.time_limit)
        self.evaluator = Evaluator(feed, template, options, self._check)
        self.progress = Progress(past.step, self.total, options.output.show_loss_step)

    def go(self) -> None:
        try:
            self._measure_references()
            if self.past.save:
                optimizer_state.restore(
                    self.engine, self.past.save.path / saves.RESUME, self.past.step, self.past.state["optimizer"]
                )
            self._train()
            self._save(goes_on=False)
            self._score("test")
            self._finish()
        except Stopped as stopped:
            self._stop(stopped.stop)
        except ReportedError:
            with contextlib.suppress(ReportedError):  # A save that is on its way is still good.
                self.saver.wait()
            raise
        finally:
            self.progress.bar.close()

    def _train(self) -> None:
        job, standing = self.job, self.standing
        norms = Norms(self.engine) if job.options.output.log_summaries else None
        names = [source.name for source in self.course.steps.sources]
        self._evaluate_if_due()
        if standing.step == self.total or self._is_out_of_patience():
            return
        for report in train(self.engine, self.course.steps, self.feed, standing.step + 1, self.total):
            standing.step = report.step
            scalars = norms.scalars(report.grad_norm) if norms else {}
            self.logs.step(report, scalars | step_scalars(report, names, job.memory))
            self.progress.show(report)
            if report.step < self.total or job.held_out:
                self._check()
            else:
                ranks.check_in()
            # Saving comes first, so that an evaluation that fails costs no steps.
            every = job.options.output.save_model_step or self.total
            if (
                report.step % every == 0
                or report.step % self.course.length.steps_per_epoch == 0
                or report.step == self.total
            ):
                self._save(goes_on=report.step < self.total)
            elif ranks.first(self.saver.is_overdue() or None):
                self._save(is_spare=True)
            self._evaluate_if_due()
            if self._is_out_of_patience():
                return

    def _check(self) -> None:
        self.saver.poll()
        self.stopper.check(self.saver.seconds_to_stop)

    def _measure_references(self) -> None:
        if not isinstance(objective := self.feed.objective, PreferenceObjective):
            return
        stamp = str(seed_from(self.record.identity, self.job.options.engine.precision))
        file = MarginFile(self.folder, stamp, objective.reference_margins)

        def between() -> None:
            if not self.has_advanced:
                self.progress.say("Measuring the reference model on every pair, once.")
            self.has_advanced = True
            file.write(at_once=False)
            self._check()

        coming = (self.course.steps[step] for step in range(self.past.step + 1, self.total + 1))
        held_out = itertools.chain.from_iterable(held_out.chunks() for held_out in self.job.held_out)
        try:
            measure_margins(self.feed, itertools.chain(held_out, coming), objective.reference_margins, between)
        finally:
            file.write(at_once=True)
        ranks.check_in()

    def _evaluate_if_due(self) -> None:
        standing, criterion = self.standing, self.course.criterion
        every = self.job.options.evaluation.eval_steps or self.course.length.steps_per_epoch
        is_due = standing.step % every == 0 or standing.step == self.total
        if not (is_due and self.job.data.eval_sets) or standing.evaluated_step == standing.step:
            return
        scores = self._score("eval")
        standing.evaluated_step = standing.step
        if criterion and standing.step:
            standing.evaluations_since_best += 1
            if criterion.beats(value := criterion.value(scores), standing.best_value):
                standing.best_value, standing.best_save = value, self._current_save().path.name
                standing.evaluations_since_best = 0
        if standing.step and standing.step == self.saved_step:
            self.saver.amend(self._current_save(), self._state(), self.logs.paths())
            self.has_advanced = True
        elif standing.best_save == self._current_save().path.name:
            self._save()

    def _score(self, split: str) -> dict[str, dict[str, Any]]:
        """Nothing is logged until all sets are scored, so that a stop in between leaves no line to repeat."""
        step = self.standing.step
        results = {one.dataset.name: self.evaluator(one) for one in self.job.held_out if one.split == split}
        for name, result in results.items():
            self.logs.scores(step, split, name, result.scores)
            self.progress.say(f"{split} {name} at step {step}: {result}")
            if result.predictions:
                self.logs.predictions(step, split, name, result.predictions)
                for index, row in enumerate(result.predictions[:SHOWN_ANSWERS], 1):
                    self.logs.texts(step, f"{split}/{name}/answer_{index}", list(row.items()))
        ranks.check_in()
        return {name: result.scores for name, result in results.items()}

    def _is_out_of_patience(self) -> bool:
        patience = self.job.options.evaluation.early_stopping_patience
        return patience is not None and self.standing.evaluations_since_best >= patience

    def _current_save(self) -> Save:
        return Save.at(self.folder, self.course.steps.epoch(self.standing.step), self.standing.step)

    def _state(self) -> dict[str, Any]:
        return {"run": asdict(self.record), "progress": asdict(self.standing), "logs": self.logs.sizes()}

    def _save(self, goes_on: bool = True, is_spare: bool = False) -> None:
        if self.standing.step != self.saved_step:
            self.saver.save(self._current_save(), self._state() | {"is_spare": is_spare}, self.logs.paths(), goes_on)
            self.saved_step, self.has_advanced = self.standing.step, True
            self.stopper.skip_gap()
        if not goes_on:
            self.saver.wait()

    def _stop(self, stop: Stop) -> None:
        self._save(goes_on=False)
        message = (
            f"Stopped at step {self.standing.step} of {self.total}, because {stop.reason}. The same command resumes."
        )
        self._conclude("stopped", message, requeue=stop.asks_for_more_time and self.has_advanced)

    def _finish(self) -> None:
        standing = self.standing
        if ranks.rank() == 0:
            saves.prune(self.folder, standing.step, self.job.options.output.save_total_limit, standing.best_save)
            self.saver.publish_final(self._current_save())
        message = f"Saved {self.folder / output_dir.FINAL}"
        if standing.step < self.total:
            message = f"Finished early, after {standing.evaluations_since_best} evaluations with no gain. {message}"
        if standing.best_save:
            message += f"\nThe best save is {standing.best_save} ({standing.best_value:.4f}), linked as {saves.BEST}"
        self._conclude("finished", message)

    def _conclude(self, state: str, message: str, **facts: Any) -> None:
        if ranks.rank() == 0:
            output_dir.write_status(self.folder, state, message, step=self.standing.step, **facts)
        ranks.check_in()
        self.progress.say(message)


def _notes(job: Job) -> dict[str, Any]:
    options, source = job.options, job.source
    notes: dict[str, Any] = {"started_from": None if source.is_new else source.name}
    if job.data.template:
        notes |= {"mode": job.data.template.mode, "system_prompt": options.data.system_prompt}
    if options.tuning.train_type in ("lora", "ptuning"):
        notes |= {"base_fingerprint": source.base_fingerprint, "load_in_4bit": options.tuning.load_in_4bit}
    return notes
