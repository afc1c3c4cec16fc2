"""What happens around the steps of one job: logs, evaluations, saves, and stopping in time."""

import contextlib
import itertools
import math
from dataclasses import asdict, dataclass, field
from typing import Any

from zerotune import ranks
from zerotune.commands.planning import Course, Job
from zerotune.data.steps import seed_from
from zerotune.engine import optimizer_state, output_dir, saves
from zerotune.engine.charts import Norms, step_scalars
from zerotune.engine.evaluation import Evaluator, evaluating
from zerotune.engine.feed import Feed
from zerotune.engine.fragments import fragments
from zerotune.engine.logs import Logs
from zerotune.engine.loop import train
from zerotune.engine.progress import Progress
from zerotune.engine.references import MarginFile, measure_margins
from zerotune.engine.resuming import Past, RunRecord
from zerotune.engine.round_robin_saves import is_misnamed, misnamed_fragments
from zerotune.engine.saver import Saver
from zerotune.engine.saves import Save
from zerotune.engine.selfcheck import sample_loss
from zerotune.engine.stopping import Stop, Stopped, Stopper
from zerotune.errors import ReportedError
from zerotune.models.writing import companion_files
from zerotune.objectives.preference import PreferenceObjective
from zerotune.run_folder import BEST, FINAL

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
    former_bests: list[str] = field(default_factory=list)  # by criteria that the run had earlier

    def rank_by(self, criterion: str) -> None:
        """Scores by another criterion do not compare with the coming ones, but their best save is still wanted."""
        if criterion != self.criterion:
            self.criterion, self.best_value, self.evaluations_since_best = criterion, None, 0
            if self.best_save:
                self.former_bests.append(self.best_save)


class Run:
    def __init__(
        self, job: Job, course: Course, record: RunRecord, past: Past, engine: Any, model: Any, feed: Feed
    ) -> None:
        options, template = job.options, job.data.template
        assert options.output.output_dir
        self.job, self.course, self.record, self.past, self.engine, self.feed = job, course, record, past, engine, feed
        self.folder, self.total = options.output.output_dir, course.length.total_steps
        self.standing = Standing(**past.state.get("progress", {}))
        if course.criterion:
            sets = [dataset.fingerprint for dataset in job.data.eval_sets]
            self.standing.rank_by(" ".join([course.criterion.score, *course.criterion.sets, *sets]))
        self.saved_step = past.step
        self.has_advanced = False  # Whether this job has done anything that the next need not repeat.

        companions, notes = {}, _notes(job)
        if ranks.rank() == 0:
            saves.drop_states_after(self.folder, past.step)
            stop_ids = template.stop_ids if template else []
            companions = companion_files(model, job.source.tokenizer, stop_ids, notes, self.folder)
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
                self._restore(self.past.save)
            self._train()
            self._save(goes_on=False)
            self._refuse_diverged_model()
            self._test()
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
            if report.skipped:  # Before saves of a broken model can push the good ones out.
                self._refuse_diverged_model()
            if report.step < self.total or job.held_out:
                self._check()
            else:
                ranks.check_in()
            # Saving comes first, so that an evaluation that fails costs no steps.
            if self.course.saves.is_due(report.step):
                self._save(goes_on=report.step < self.total, is_spare=not self.course.saves.is_kept(report.step))
            elif ranks.first(self.saver.is_overdue() or None):
                self._save(is_spare=True)
            self._evaluate_if_due()
            if self._is_out_of_patience():
                return

    def _check(self) -> None:
        self.saver.poll()
        self.stopper.check(self.saver.seconds_to_stop)

    def _restore(self, save: Save) -> None:
        counters = ranks.from_first(save.state)["optimizer"]
        if ranks.from_first(lambda: is_misnamed(save, self.job.ds_config)):
            own = misnamed_fragments(self.engine)
        else:
            own = fragments(self.engine, distinct=False)
        optimizer_state.restore(self.engine, own, save.path / saves.RESUME, save.step, counters)

    def _refuse_diverged_model(self) -> None:
        """Weights can be finite, and yet so large that nothing computed from them is."""
        with evaluating(self.feed.objective):
            loss = sample_loss(self.feed.objective, self.job.sample)
        if not all(ranks.gather(math.isfinite(loss))):
            raise ReportedError(
                f"Training has diverged: at step {self.standing.step} the model's loss is not finite even on a short "
                "row. Start again in a new --output_dir, with a lower --learning_rate."
            )

    def _test(self) -> None:
        """Scores the run's result, which is its best save if it has one."""
        if not self.job.data.test_sets:
            return
        result = self._current_save()
        if (best := self.standing.best_save) and best != result.path.name:
            result = Save(int(best.rpartition("-")[2]), self.folder / best)
            if damage := result.damage():
                self.progress.say(
                    f"The test sets are not scored: in the best save, {result.path}, {damage}. "
                    "zerotune eval scores a save that has only its weights."
                )
                return
            self._restore(result)
        self.progress.say(f"Testing the weights of {result.path}")
        self._score("test", result.step)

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
        scores = self._score("eval", standing.step)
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
            self._save(is_spare=True)  # It is kept for as long as it is the best.

    def _score(self, split: str, step: int) -> dict[str, dict[str, Any]]:
        """Nothing is logged until all sets are scored, so that a stop in between leaves no line to repeat."""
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
        is_kept = self.course.saves.is_kept(self.standing.step) or not stop.asks_for_more_time
        self._save(goes_on=False, is_spare=not is_kept)
        message = (
            f"Stopped at step {self.standing.step} of {self.total}, because {stop.reason}. The same command resumes."
        )
        self._conclude("stopped", message, requeue=stop.asks_for_more_time and self.has_advanced)

    def _finish(self) -> None:
        standing = self.standing
        if ranks.rank() == 0:
            saves.prune(self.folder, standing.step, self.job.options.output.save_total_limit, asdict(standing))
            self.saver.publish_final(self._current_save())
        message = f"Saved {self.folder / FINAL}"
        if standing.step < self.total:
            message = f"Finished early, after {standing.evaluations_since_best} evaluations with no gain. {message}"
        if standing.best_save:
            score = "" if standing.best_value is None else f" ({standing.best_value:.4f})"
            message += (
                f"\nThe best save is {standing.best_save}{score}. It is linked as {BEST}, and is the run's result."
            )
        self._conclude("finished", message)

    def _conclude(self, state: str, message: str, **facts: Any) -> None:
        if ranks.rank() == 0:
            output_dir.write_status(self.folder, state, message, step=self.standing.step, **facts)
        ranks.check_in()
        self.progress.say(message)


def _notes(job: Job) -> dict[str, Any]:
    options, source, tuning = job.options, job.source, job.options.tuning
    notes: dict[str, Any] = {"started_from": None if source.is_new else source.name}
    if job.data.template:
        notes |= {"mode": job.data.template.mode, "system_prompt": options.data.system_prompt}
    if tuning.train_type in ("lora", "ptuning"):
        notes |= {"base_checksum": source.checksums[0], "load_in_4bit": tuning.load_in_4bit}
        notes["row_starts"] = source.row_starts
    if options.data.objective == "dpo":  # What it takes to make the reference again.
        notes["reference"] = {"checksums": source.checksums, "tuning": asdict(tuning), "seed": options.batch.seed}
        notes["reference"]["row_starts"] = source.row_starts
        notes["dpo_beta"] = options.objectives.dpo_beta
    return notes
