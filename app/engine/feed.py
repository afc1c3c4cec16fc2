"""Turns examples into this rank's packs, a step ahead of the device."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from zerotune import ranks
from zerotune.data.balance import Packer
from zerotune.data.packs import Pack, Unit
from zerotune.data.steps import Step, Steps, seed_from
from zerotune.engine.lanes import Lanes
from zerotune.engine.memory import CPU_PACK_TOKENS
from zerotune.objectives.base import Objective


@dataclass(frozen=True)
class Batch:
    """Counts cover all ranks."""

    packs: list[Pack]
    lanes: Lanes | None  # if the packs are to run side by side
    examples: int
    tokens: int
    label_tokens: int
    weights: NDArray[Any]  # by source: what its summed loss is divided by
    shares: NDArray[np.float64]  # by source: its part of the examples


@dataclass(frozen=True)
class Feed:
    objective: Objective
    packer: Packer
    lanes: Lanes | None = None

    def for_scoring(self) -> "Feed":
        """Without a backward pass nothing is kept, so larger packs fit. Lanes gain nothing from them but new pages."""
        packer = self.packer
        enough = min(packer.enough_tokens, CPU_PACK_TOKENS) if self.lanes else 2 * packer.enough_tokens
        return replace(self, packer=replace(packer, pack_tokens=2 * packer.pack_tokens, enough_tokens=enough))

    def packs(self, units: list[Unit]) -> tuple[list[Pack], Lanes | None]:
        if self.lanes and (groups := self.packer.side_by_side(units, ranks.rank(), self.lanes.count)):
            return list(map(self.objective.collate, groups)), self.lanes
        shares = self.packer.share(units, ranks.rank())
        return [self._pinned(replace(self.objective.collate(group), weight=weight)) for group, weight in shares], None

    def scored(self, packs: list[Pack], lanes: Lanes | None) -> Iterator[tuple[Pack, Tensor]]:
        """Each pack with its units' scores."""
        return zip(packs, lanes.score(packs) if lanes else (self.objective(pack)[1] for pack in packs), strict=True)

    def batch(self, step: Step, seed: int, sources: int) -> Batch:
        units = self.objective.units(step, seed)
        sequences = [sequence for unit in units for sequence in unit.sequences]
        return Batch(
            *self.packs(units),
            len(step.examples),
            sum(len(sequence.input_ids) for sequence in sequences),
            sum(len(self.objective.reading.label_places(sequence)) for sequence in sequences),
            np.bincount([unit.source for unit in units], list(map(self.objective.weight, units)), sources),
            np.bincount(step.sources, minlength=sources) / len(step.examples),
        )

    def batches(self, steps: Steps, first: int, last: int) -> Iterator[Batch]:
        def prepare(step: int) -> Batch:
            return self.batch(steps[step], seed_from(steps.batch.seed, "units", step), len(steps.sources))

        with ThreadPoolExecutor(1) as thread:
            ahead = thread.submit(prepare, first)
            for step in range(first, last + 1):
                batch = ahead.result()
                ranks.check_in()  # One node may have failed to read it.
                if step < last:
                    ahead = thread.submit(prepare, step + 1)
                yield batch

    def _pinned(self, pack: Pack) -> Pack:
        """Copies from pinned memory do not make the host wait for the device."""
        if self.objective.device.type != "cuda":
            return pack

        def pin(array: NDArray[Any]) -> NDArray[Any]:
            return torch.from_numpy(array).pin_memory().numpy()

        with torch.cuda.device(self.objective.device):
            arrays: dict[str, Any] = {
                name: pin(value) for name, value in vars(pack).items() if isinstance(value, np.ndarray)
            }
            return replace(pack, inputs={name: pin(array) for name, array in pack.inputs.items()}, **arrays)


class Totals:
    """Sums of the units' scores by source, kept on the device until the batch is done."""

    def __init__(self, sources: int, device: torch.device) -> None:
        self.scores = torch.zeros(sources, 2, dtype=torch.float64, device=device)
        self.computed_tokens = 0

    def add(self, pack: Pack, scores: Tensor) -> None:
        if pack.weight:
            sources = torch.tensor([unit.source for unit in pack.units]).to(scores.device, non_blocking=True)
            self.scores.index_add_(0, sources, scores.detach().double())
            self.computed_tokens += pack.computed_tokens

    def over_ranks(self) -> tuple[NDArray[np.float64], NDArray[np.float64], int]:
        """Losses and right answers by source, and the computed tokens."""
        flat = torch.cat([self.scores.flatten(), self.scores.new_tensor([self.computed_tokens])])
        if ranks.count() > 1:
            torch.distributed.all_reduce(flat)
        values = flat.cpu().numpy()
        return values[:-1:2], values[1::2], int(values[-1])
