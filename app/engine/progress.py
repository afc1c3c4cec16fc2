"""Reports steps: to metrics.jsonl, to TensorBoard, and as a progress bar or plain lines."""

import json
import statistics
import sys
import time
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path

from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

from zerotune import ranks
from zerotune.engine.loop import StepReport

METRICS_FILE = "metrics.jsonl"


def follow(reports: Iterable[StepReport], folder: Path, total: int, line_every: int) -> None:
    """Runs the loop to its end."""
    if ranks.rank() != 0:
        for _ in reports:
            pass
        return
    started = time.perf_counter()
    unprinted: list[StepReport] = []
    with (
        (folder / METRICS_FILE).open("a", buffering=1) as metrics,
        SummaryWriter(str(folder / "tensorboard"), flush_secs=10) as board,
        tqdm(total=total, unit="step", disable=None, dynamic_ncols=True) as bar,
    ):
        for done, report in enumerate(reports, 1):
            metrics.write(json.dumps(asdict(report)) + "\n")
            for name, value in _scalars(report).items():
                board.add_scalar(name, value, report.step)
            if report.skipped:
                bar.write(f"step {report.step} is not finite, and was not applied", file=sys.stderr)
            unprinted.append(report)
            if not bar.disable:
                bar.set_postfix_str(_describe(unprinted[-1:]), refresh=False)
                bar.update()
            if done == 1 or report.step % line_every == 0 or report.step == total:
                left = tqdm.format_interval((time.perf_counter() - started) / done * (total - report.step))
                line = f"step {report.step}/{total}  epoch {report.epoch}  {_describe(unprinted)}  {left} left"
                bar.write(line, file=sys.stderr)
                unprinted.clear()


def _scalars(report: StepReport) -> dict[str, float]:
    scalars = {
        "train/loss": report.loss,
        "train/learning_rate": report.lr,
        "train/grad_norm": report.grad_norm,
        "train/loss_scale": report.loss_scale,
        "speed/tokens_per_second": report.tokens / report.seconds,
        "speed/computed_share": report.computed_tokens / report.tokens,
    }
    return {name: value for name, value in scalars.items() if value is not None}


def _describe(reports: list[StepReport]) -> str:
    loss = statistics.fmean([report.loss for report in reports if report.loss is not None] or [float("nan")])
    speed = sum(report.tokens for report in reports) / sum(report.seconds for report in reports)
    return f"loss {loss:.4f}  lr {reports[-1].lr:.2e}  {speed:,.0f} tokens/s"
