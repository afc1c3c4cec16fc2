"""Masked language modelling, and next-sentence prediction where the model has a head for it."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from zerotune.config.options import RunOptions
from zerotune.data.examples import Ids, Sequence
from zerotune.data.packs import Pack, Reading, Unit
from zerotune.data.rows import UNLABELLED
from zerotune.data.steps import Step
from zerotune.errors import UserError
from zerotune.objectives.base import Objective

# Of the tokens to predict, as in BERT. The rest stay as they are.
HIDDEN_SHARE, SWAPPED_SHARE = 0.8, 0.1
SENTENCE_ENDS = ".!?。！？"


class MaskedObjective(Objective):
    """With sentence pairs, a unit's facts are its first segment's length, 1 if the second is foreign, and a weight."""

    reading = Reading(ahead=0)

    def __init__(self, model: Any, tokenizer: Any, options: RunOptions) -> None:
        super().__init__(model, tokenizer, options)
        marks: list[Any] = [getattr(tokenizer, f"{name}_token_id", None) for name in ("cls", "sep", "mask")]
        if None in marks:
            raise UserError("A masked model needs a tokenizer with a cls, a sep and a mask token.")
        self.cls, self.sep, self.mask = marks
        self.vocabulary = len(tokenizer)
        self.sentence_ends = [token for mark, token in tokenizer.get_vocab().items() if mark in set(SENTENCE_ENDS)]
        self.probability, self.max_len = options.objectives.mask_probability, options.data.max_len or 0
        self.has_pairs = hasattr(getattr(model, "cls", None), "seq_relationship")
        self.counts_tokens = not self.has_pairs

    def units(self, step: Step, seed: int) -> list[Unit]:
        chance = np.random.RandomState(np.random.PCG64(seed))  # Its draws are the same in every NumPy.
        texts = [example[0].input_ids for example in step.examples]
        sources = step.sources.tolist()
        if not self.has_pairs:
            return [Unit([self._masked([text], chance)], source) for text, source in zip(texts, sources, strict=True)]
        halves = [np.split(text, [self._split_point(text, chance)]) for text in texts]
        rows, facts = [], []
        for index, (first, second) in enumerate(halves):
            is_foreign = len(halves) > 1 and chance.random_sample() < 0.5
            if is_foreign:
                second = halves[(index + chance.randint(1, len(halves))) % len(halves)][1][
                    : self.max_len - 3 - len(first)
                ]
            rows.append(self._masked([first, second], chance))
            facts.append((len(first) + 2, is_foreign))
        # The step's sum is divided by its labels; this makes its second term a mean over pairs.
        weight = sum(len(self.reading.label_places(row)) for row in rows) / len(rows)
        return [Unit([row], source, (*own, weight)) for row, source, own in zip(rows, sources, facts, strict=True)]

    def _split_point(self, text: Ids, chance: np.random.RandomState) -> int:
        between_sentences = np.flatnonzero(np.isin(text[:-1], self.sentence_ends)) + 1
        return chance.choice(between_sentences) if len(between_sentences) else chance.randint(1, len(text))

    def _masked(self, segments: list[Ids], chance: np.random.RandomState) -> Sequence:
        ids = np.concatenate([[self.cls], *(np.append(segment, self.sep) for segment in segments)]).astype(np.int32)
        marks = np.cumsum([0, *(len(segment) + 1 for segment in segments)])
        content = np.delete(np.arange(len(ids)), marks)
        chosen = chance.permutation(content)[: max(1, round(self.probability * len(content)))]
        labels = np.full_like(ids, UNLABELLED)
        labels[chosen] = ids[chosen]
        fate = chance.random_sample(len(chosen))
        replacements = np.where(fate < HIDDEN_SHARE, self.mask, chance.randint(self.vocabulary, size=len(chosen)))
        ids[chosen] = np.where(fate < HIDDEN_SHARE + SWAPPED_SHARE, replacements, ids[chosen])
        return Sequence(ids, labels)

    def probe(self, sample: Ids) -> list[Unit]:
        units = super().probe(sample)
        facts = [(8, 0, 1), (8, 0, 0), (8, 1, 1)]
        return [unit._replace(facts=own) for unit, own in zip(units, facts, strict=True)] if self.has_pairs else units

    def collate(self, units: list[Unit]) -> Pack:
        pack = super().collate(units)
        if not self.has_pairs:
            return pack
        segments = np.zeros_like(pack.inputs["input_ids"])
        for start, unit in zip(pack.starts, units, strict=True):
            segments.flat[start + int(unit.facts[0]) : start + len(unit.sequences[0].input_ids)] = 1
        return replace(pack, inputs=pack.inputs | {"token_type_ids": segments})

    def losses(self, pack: Pack) -> tuple[Tensor, Tensor]:
        if not self.has_pairs:
            return super().losses(pack)
        starts, verdicts = self.on_device(pack.starts), []
        with (
            # The pooler reads each row's first token, and a pack holds many rows in one.
            self.model.base_model.pooler.register_forward_pre_hook(lambda _, args: args[0].flatten(0, 1)[starts, None]),
            self.model.register_forward_hook(lambda _, __, output: verdicts.append(output.seq_relationship_logits)),
        ):
            loss, scores = super().losses(pack)
        _, is_foreign, weights = self.on_device(np.array([unit.facts for unit in pack.units], np.float32)).T
        pair_losses = nn.functional.cross_entropy(verdicts[0].float(), is_foreign.long(), reduction="none") * weights
        return loss + pair_losses.sum(), scores + torch.stack([pair_losses.detach(), 0 * weights], dim=1)
