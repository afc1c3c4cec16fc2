"""The training loop, for every tuning method."""

import math
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from zerotune import ranks
from zerotune.data.balance import Packer
from zerotune.data.packs import Pack, label_places
from zerotune.data.steps import Steps, seed_from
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


def train(engine: Any, steps: Steps, packer: Packer, last: int) -> Iterator[StepReport]:
    bad_steps = 0
    for step in range(1, last + 1):
        started = time.perf_counter()
        examples = steps[step].examples
        sequences = [sequence for example in examples for sequence in example]
        labels = sum(len(label_places(sequence)) for sequence in sequences)
        packs = packer.packs(sequences, ranks.rank())
        rate = engine.lr_scheduler.rate

        while True:
            scale = _loss_scale(engine)
            loss, computed = _take_step(engine, packs, labels, seed_from(steps.batch.seed, step, ranks.rank()))
            # Under fp16 the same rows get another try at a lower scale.
            if engine.was_step_applied() or not math.isfinite(loss) or _is_lowest(engine, scale):
                break
        skipped = not engine.was_step_applied()
        if skipped:
            engine.lr_scheduler.step()  # DeepSpeed holds the schedule back; ours keeps time.
        bad_steps = bad_steps + 1 if skipped else 0

        yield StepReport(
            step,
            steps.epoch(step),
            loss if math.isfinite(loss) else None,
            rate,
            None if skipped else _gradient_norm(engine),
            scale,
            skipped,
            len(examples),
            sum(len(sequence.input_ids) for sequence in sequences),
            computed,
            labels,
            time.perf_counter() - started,
        )
        if bad_steps >= min(MOST_BAD_STEPS, last):
            raise ReportedError(_explain_bad_steps(engine, step, bad_steps, loss))


def _take_step(engine: Any, packs: list[Pack], labels: int, seed: int) -> tuple[float, int]:
    """The step's mean loss and its computed tokens, over all ranks."""
    computed = sum(pack.input_ids.size for pack in packs if pack.weights.any())
    totals = torch.tensor([0, computed], dtype=torch.float64, device=engine.device)
    for index, pack in enumerate(packs):
        torch.manual_seed(seed_from(seed, index))
        loss = engine(pack)
        totals[0] += loss.detach()
        # DeepSpeed averages over ranks. The zero term spoils the gradient of a loss that is not finite.
        engine.backward(loss * (ranks.count() / labels + 0 * loss.detach()), scale_wrt_gas=False)
    engine.step()
    torch.distributed.all_reduce(totals)
    return totals[0].item() / labels, int(totals[1])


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
