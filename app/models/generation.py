"""Answers prompts in batches, through the model's own `generate`."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from zerotune.data.packs import padded
from zerotune.models.chatglm.attention import CACHE
from zerotune.models.prefix import prefix_of
from zerotune.models.structure import context_length


@dataclass(frozen=True)
class Generator:
    model: Any
    stop_ids: list[int]
    max_new_tokens: int
    temperature: float = 0.0
    in_lockstep: bool = False  # Under ZeRO-3, a rank that is done goes on with the others.

    def room_after(self, prompt_length: int) -> int:
        """How many tokens an answer may have."""
        prefix, config = prefix_of(self.model), self.model.config
        taken = 1 if config.is_encoder_decoder else prompt_length + (prefix.length if prefix else 0)
        return min(self.max_new_tokens, (context_length(config) or taken + self.max_new_tokens) - taken)

    @torch.no_grad()
    def __call__(self, prompts: Sequence[Any]) -> list[list[int]]:
        """The answers, without their stop tokens."""
        stops = all_stop_ids(self.model, self.stop_ids)
        side = 1 if self.model.config.is_encoder_decoder else -1  # A decoder goes on from its last column.
        ids, mask = (part[:, ::side] for part in padded([np.asarray(prompt)[::side] for prompt in prompts], stops[0]))
        settings: dict[str, Any] = (
            {"do_sample": True, "temperature": self.temperature} if self.temperature else {"do_sample": False}
        )
        settings["max_new_tokens"] = max(1, self.room_after(ids.shape[1]))
        if prefix := prefix_of(self.model):  # `generate` wants a token for each cached position, and skips those.
            ids, mask = (
                np.pad(ids, ((0, 0), (prefix.length, 0))),
                np.pad(mask, ((0, 0), (prefix.length, 0)), constant_values=1),
            )
            settings[CACHE] = prefix.as_cache(self.model.config, len(prompts))
        # Given the prompts' last columns as a view, torch would copy the head's weight once for each row.
        with self.model.get_output_embeddings().register_forward_pre_hook(lambda _, args: args[0].contiguous()):
            output = self.model.generate(
                input_ids=torch.tensor(ids.copy(), device=self.model.device),
                attention_mask=torch.tensor(mask.copy(), device=self.model.device),
                eos_token_id=stops,
                pad_token_id=stops[0],
                num_beams=1,
                repetition_penalty=1.0,  # It would count padding, and so depend on the batch.
                use_cache=True,
                synced_gpus=self.in_lockstep,
                **settings,
            )
        answers = output[:, 1 if side == 1 else ids.shape[1] :].tolist()
        return [list(itertools.takewhile(lambda token: token not in stops, answer)) for answer in answers]


def all_stop_ids(model: Any, stop_ids: list[int]) -> list[int]:
    """The template's, and those that the model came with."""
    own = model.generation_config.eos_token_id
    return [token for token in dict.fromkeys(stop_ids + (own if isinstance(own, list) else [own])) if token is not None]


def batches_by_length(prompts: Sequence[Any], most_rows: Callable[[int], int]) -> list[list[int]]:
    """Places in `prompts`. Similar lengths need little padding; the longest come first, to fail early."""
    batches: list[list[int]] = []
    for index in sorted(range(len(prompts)), key=lambda index: -len(prompts[index])):
        if not batches or len(batches[-1]) >= most_rows(len(prompts[batches[-1][0]])):
            batches.append([])
        batches[-1].append(index)
    return batches
