"""Next-token prediction."""

from typing import Any

import torch
from torch import Tensor

from zerotune.config.options import RunOptions
from zerotune.data.examples import Ids
from zerotune.data.packs import Pack, Reading, Unit
from zerotune.data.rows import UNLABELLED
from zerotune.models.structure import balances_experts
from zerotune.objectives.base import Objective


class CausalObjective(Objective):
    def __init__(self, model: Any, tokenizer: Any, options: RunOptions) -> None:
        super().__init__(model, tokenizer, options)
        self.reading = Reading(open_until=getattr(model.config, "bidirectional_until_token_id", None))

    def probe(self, sample: Ids) -> list[Unit]:
        if (token := self.reading.open_until) is not None:  # It must close the prompt, once, within the trunk.
            sample = sample + (sample == token)
            sample[5] = token
        return super().probe(sample)

    def losses(self, pack: Pack) -> tuple[Tensor, Tensor]:
        if not balances_experts(self.model.config):
            return super().losses(pack)
        # Only the model knows its whole loss, and only row by row.
        inputs, label_at, targets = self.inputs(pack), self.on_device(pack.label_at), self.on_device(pack.targets)
        labels = torch.full_like(inputs["input_ids"], UNLABELLED).index_copy(1, label_at + 1, targets[None])
        output = self.model(**inputs, labels=labels)
        loss, correct = output.loss * len(targets), (output.logits[0, label_at].argmax(-1) == targets).sum()
        return loss, torch.stack([loss.detach(), correct])[None]
