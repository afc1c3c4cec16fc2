"""Encoder-decoder models. A sequence is the source, unlabelled, and then the target."""

from dataclasses import replace

import numpy as np
import torch

from zerotune.data.examples import Sequence
from zerotune.data.packs import Layout, Pack, Reading, Unit, collate, padded
from zerotune.data.rows import UNLABELLED
from zerotune.objectives.base import Objective


class Seq2SeqObjective(Objective):
    layouts = (Layout.PADDED,)

    def collate(self, units: list[Unit]) -> Pack:
        sources, targets = [], []
        for unit in units:
            ids, labels = unit.sequences[0]
            split = min(len(ids) - 1, np.count_nonzero(labels == UNLABELLED))
            sources.append(ids[:split])
            targets.append(Unit([Sequence(ids[split:], labels[split:])]))
        pack = collate(targets, self.route.layout, Reading(ahead=0))
        # A causal decoder needs no mask for padding on the right.
        inputs = dict(zip(("input_ids", "attention_mask"), padded(sources), strict=True))
        target_ids, _ = padded([target.sequences[0].input_ids for target in targets], UNLABELLED)
        if hasattr(self.model, "prepare_decoder_input_ids_from_labels"):
            shifted = self.model.prepare_decoder_input_ids_from_labels(torch.from_numpy(target_ids)).numpy()
        else:
            shifted = np.insert(target_ids[:, :-1].clip(0), 0, self.model.config.decoder_start_token_id, axis=1)
        return replace(pack, inputs=inputs | {"decoder_input_ids": shifted}, units=units)
