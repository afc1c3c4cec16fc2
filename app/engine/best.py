"""The score by which saves are ranked and a run stops early."""

import statistics
from dataclasses import dataclass
from typing import Any

from zerotune.config.options import EvaluationOptions
from zerotune.engine.scores import score_names
from zerotune.errors import UserError, suggestion

LOWER_IS_BETTER = ("loss", "perplexity")


@dataclass(frozen=True)
class Criterion:
    sets: list[str]
    score: str

    @classmethod
    def of(cls, options: EvaluationOptions, sets: list[str], has_perplexity: bool) -> "Criterion | None":
        if not (options.best_metric or options.early_stopping_patience):
            return None
        if not sets:
            raise UserError(
                "--best_metric and --early_stopping_patience need an evaluation set. Give --eval_path or --val_size."
            )
        name, _, score = (options.best_metric or "loss").rpartition("/")
        scores = ["loss", *["perplexity"] * has_perplexity, "accuracy", *score_names(options.eval_metrics)]
        for word, known, kind in ((score, scores, "scores"), (name or sets[0], sets, "sets")):
            if word not in known:
                raise UserError(
                    f"--best_metric names {word}, and this run's {kind} are {', '.join(known)}."
                    f"{suggestion(word, known)}"
                )
        return cls([name] if name else sets, score)

    def value(self, scores_by_set: dict[str, dict[str, Any]]) -> float | None:
        values = [scores_by_set[name][self.score] for name in self.sets]
        return None if None in values else statistics.fmean(values)

    def beats(self, value: float | None, best: float | None) -> bool:
        if value is None or best is None:
            return value is not None
        return value < best if self.score in LOWER_IS_BETTER else value > best
