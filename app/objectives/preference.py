"""Direct preference optimisation. A unit is a chosen and a rejected answer, and its one fact the reference's margin."""

import hashlib
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from zerotune.config.options import RunOptions
from zerotune.data.examples import Example
from zerotune.data.packs import Pack, Unit
from zerotune.data.steps import Step
from zerotune.objectives.causal import CausalObjective


def pair_key(pair: Example) -> int:
    content = b"|".join(part.tobytes() for sequence in pair for part in sequence)
    return int.from_bytes(hashlib.blake2b(content, digest_size=8).digest(), signed=True)


class PreferenceObjective(CausalObjective):
    counts_tokens = False

    def __init__(self, model: Any, tokenizer: Any, options: RunOptions) -> None:
        super().__init__(model, tokenizer, options)
        self.beta = options.objectives.dpo_beta
        self.reference_margins: dict[int, float] = {}

    def train(self, mode: bool = True) -> "PreferenceObjective":
        super().train(mode)
        self.model.eval()  # The reference was measured without dropout.
        return self

    def units(self, step: Step, seed: int) -> list[Unit]:
        margins = (self.reference_margins.get(pair_key(pair), np.nan) for pair in step.examples)
        return list(map(Unit, step.examples, step.sources.tolist(), ((margin,) for margin in margins)))

    def weight(self, unit: Unit) -> int:
        return 1

    def losses(self, pack: Pack) -> tuple[Tensor, Tensor]:
        if not pack.units[0].facts:  # The self-check and the reference ask for plain log-probabilities.
            return super().losses(pack)
        reference = self.on_device(np.array([unit.facts[0] for unit in pack.units], np.float32))

        def rewards(losses: Tensor) -> Tensor:
            chosen, rejected = self.by_sequence(pack, losses).view(-1, 2).T
            return self.beta * (rejected - chosen - reference)

        def slopes(losses: Tensor) -> Tensor:
            """The gradient of the pairs' loss by each label's loss."""
            slope = self.beta * torch.sigmoid(-rewards(losses))
            by_label = torch.stack([slope, -slope], dim=1).flatten()[self.on_device(pack.sequence_of)]
            return torch.zeros_like(losses).index_add_(0, self.on_device(pack.label_of), by_label)

        scored = self.score(pack, slopes)
        reward = rewards(scored.losses)
        losses = -logsigmoid(reward)
        return losses.sum() + (scored.total - scored.total.detach()), torch.stack([losses, reward > 0], dim=1)
