"""Shows steps as they end: a progress bar on a terminal, and plain lines everywhere."""

import statistics
import sys
import time

from tqdm import tqdm

from zerotune import ranks
from zerotune.engine.loop import StepReport


class Progress:
    def __init__(self, taken: int, total: int, line_every: int) -> None:
        self.taken, self.total, self.line_every = taken, total, line_every
        self.started = time.perf_counter()
        self.unprinted: list[StepReport] = []
        hidden = ranks.rank() != 0 or not sys.stderr.isatty()
        self.bar = tqdm(total=total, initial=taken, unit="step", disable=hidden, dynamic_ncols=True)

    def say(self, text: str) -> None:
        self.bar.clear()
        ranks.say(text)
        self.bar.refresh()

    def show(self, report: StepReport) -> None:
        if report.skipped:
            self.say(f"step {report.step} is not finite, and was not applied")
        self.unprinted.append(report)
        self.bar.set_postfix_str(_describe([report]), refresh=False)
        self.bar.update()
        done = report.step - self.taken
        if done == 1 or report.step % self.line_every == 0 or report.step == self.total:
            left = tqdm.format_interval((time.perf_counter() - self.started) / done * (self.total - report.step))
            self.say(f"step {report.step}/{self.total}  epoch {report.epoch}  {_describe(self.unprinted)}  {left} left")
            self.unprinted.clear()


def _describe(reports: list[StepReport]) -> str:
    loss = statistics.fmean([report.loss for report in reports if report.loss is not None] or [float("nan")])
    speed = sum(report.tokens for report in reports) / sum(report.seconds for report in reports)
    return f"loss {loss:.4f}  lr {reports[-1].lr:.2e}  {speed:,.0f} tokens/s"
