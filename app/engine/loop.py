"""The training loop, for every tuning method and objective."""

import math
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from zerotune import ranks
from zerotune.data.steps import Steps, seed_from
from zerotune.engine.feed import Batch, Feed, Totals
from zerotune.engine.gradient_sums import GradientSums
from zerotune.errors import ReportedError

MOST_BAD_STEPS = 3  # in a row


@dataclass(frozen=True)
class StepReport:
    """A line of metrics.jsonl. Counts cover all ranks."""

    step: int
    epoch: int
    loss: float | None
    lr: float
    grad_norm: float | None
    loss_scale: float | None
    skipped: bool
    examples: int
    tokens: int
    computed_tokens: int
    label_tokens: int
    seconds: float
    sources: list[tuple[float, float | None]]  # for TensorBoard: each one's share and loss


def train(engine: Any, steps: Steps, feed: Feed, first: int, last: int) -> Iterator[StepReport]:
    bad_steps, started = 0, time.perf_counter()
    for step, batch in enumerate(feed.batches(steps, first, last), first):
        rate = engine.lr_scheduler.rate
        while True:
            scale = _loss_scale(engine)
            losses, _, computed = _take_step(engine, batch, seed_from(steps.batch.seed, step, ranks.rank()))
            loss = float(losses.sum() / batch.weights.sum())
            # Under fp16 the same rows get another try at a lower scale.
            if engine.was_step_applied() or not math.isfinite(loss) or _is_lowest(engine, scale):
                break
        skipped = not engine.was_step_applied()
        if skipped:
            engine.lr_scheduler.step()  # DeepSpeed holds the schedule back; ours keeps time.
        bad_steps = bad_steps + 1 if skipped else 0
        if bad_steps >= min(MOST_BAD_STEPS, last):
            raise ReportedError(_explain_bad_steps(engine, step, bad_steps, loss))

        by_source = zip(batch.shares.tolist(), losses.tolist(), batch.weights.tolist(), strict=True)
        yield StepReport(
            step,
            steps.epoch(step),
            loss if math.isfinite(loss) else None,
            rate,
            None if skipped else _gradient_norm(engine),
            scale,
            skipped,
            batch.examples,
            batch.tokens,
            computed,
            batch.label_tokens,
            time.perf_counter() - started,
            [(share, total / weight if weight else None) for share, total, weight in by_source],
        )
        started = time.perf_counter()


def _take_step(engine: Any, batch: Batch, seed: int) -> tuple[Any, Any, int]:
    totals, sums = Totals(len(batch.weights), engine.device), GradientSums(engine)
    share = ranks.count() / float(batch.weights.sum())  # DeepSpeed averages over ranks.
    seeds = [seed_from(seed, index) for index in range(len(batch.packs))]
    known = batch.lanes.differentiate(batch.packs, seeds) if batch.lanes else [None] * len(seeds)
    for pack, pack_seed, result in zip(batch.packs, seeds, known, strict=True):
        torch.manual_seed(pack_seed)
        loss, scores = engine(pack, result)
        totals.add(pack, scores)
        sums.before_backward()
        # The zero term spoils the gradient of a loss that is not finite.
        engine.backward(loss * (share * pack.weight + 0 * loss.detach()), scale_wrt_gas=False)
    sums.before_step()
    engine.step()
    return totals.over_ranks()


def _loss_scale(engine: Any) -> float | None:
    return float(engine._get_optimizer_loss_scale()) if engine.fp16_enabled() else None


def _is_lowest(engine: Any, scale: float | None) -> bool:
    return scale is None or not engine.dynamic_loss_scale() or scale <= engine.dynamic_loss_scale_args()["min_scale"]


def _gradient_norm(engine: Any) -> float:
    norm = engine.get_global_grad_norm()
    if norm is None:  # Stage 0 in fp32 measures it only when it clips.
        return float(engine.optimizer.clipped_norm)
    return float(norm)


def _explain_bad_steps(engine: Any, step: int, count: int, loss: float) -> str:
    what = "gradient" if math.isfinite(loss) else "loss"
    remedy = "The model overflows fp16: use --precision bf16 or fp32, or" if engine.fp16_enabled() else "Try to"
    return (
        f"Stopped at step {step}: the {what} was not finite in {count} steps in a row, and none of them changed "
        f"the weights. {remedy} lower --learning_rate."
    )
