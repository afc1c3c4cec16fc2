"""Answers prompts in batches, through the model's own `generate`. An answer depends on its own prompt alone."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import GenerationConfig

from zerotune import ranks
from zerotune.data.packs import padded
from zerotune.models.chatglm.attention import CACHE
from zerotune.models.prefix import prefix_of
from zerotune.models.structure import context_length, length_thresholds

# What a model's generation config says of its tokens. The rest is a taste in decoding, which nobody has asked for,
# and some of it counts padding.
TOKEN_SETTINGS = (
    *("bos_token_id", "decoder_start_token_id", "forced_bos_token_id", "forced_eos_token_id"),
    *("bad_words_ids", "suppress_tokens", "begin_suppress_tokens"),
)


@dataclass(frozen=True)
class Generator:
    model: Any
    stop_ids: list[int]
    max_new_tokens: int
    temperature: float = 0.0
    in_lockstep: bool = False  # Under ZeRO-3, a rank that is done goes on with the others.

    def room_after(self, prompt_length: int) -> int:
        """How many tokens an answer may have."""
        taken, context = self._taken(prompt_length), context_length(self.model.config)
        return min(self.max_new_tokens, context - taken) if context else self.max_new_tokens

    def batches(self, prompts: Sequence[Any], most_rows: Callable[[int], int]) -> list[list[int]]:
        """Places in `prompts`. Similar lengths need little padding; the longest come first, to fail early.

        All ranks call this.
        """
        batches: list[list[int]] = []
        longest = 0
        for index in sorted(range(len(prompts)), key=lambda index: -len(prompts[index])):
            length = len(prompts[index])
            if not batches or len(batches[-1]) >= most_rows(longest) or not self._may_pad(length, longest):
                batches.append([])
                longest = length
            batches[-1].append(index)
        return batches

    def _taken(self, prompt_length: int) -> int:
        """The decoder's positions before the answer."""
        if self.model.config.is_encoder_decoder:
            return 1
        prefix = prefix_of(self.model)
        return prompt_length + (prefix.length if prefix else 0)

    def _may_pad(self, length: int, longest: int) -> bool:
        """Whether a prompt gets its own answer in a batch with a longer one."""
        if length == longest:
            return True
        # The longest row decides when a batch ends, and how rotary scaling treats all of it.
        end = self._taken(longest) + self.room_after(longest)
        is_scaled = any(end > threshold for threshold in length_thresholds(self.model.config).values())
        return self.room_after(length) == self.room_after(longest) and not is_scaled and self._takes_padding

    @functools.cached_property
    def _takes_padding(self) -> bool:
        """Some recurrent models read padding as text, and some decoders count it as positions."""
        if self.model.config.is_encoder_decoder:
            return True
        short, long = list(range(5, 9)), list(range(5, 21))
        alone, beside = (
            self._generate(prompts, max_new_tokens=1, output_logits=True).logits[0][0].log_softmax(-1)
            for prompts in ([short], [short, long])
        )
        tolerance = 1e-3 if self.model.dtype == torch.float32 else 0.25
        # As a mean over the tokens that the model may write. Ranks must make the same batches.
        return all(ranks.gather(bool((alone.exp() * (alone - beside).abs()).nansum() < tolerance)))

    def __call__(self, prompts: Sequence[Any], seeds: Sequence[int] = ()) -> list[list[int]]:
        """The answers to one of `batches`, without their stop tokens. Sampling needs a seed for each."""
        longest = max(map(len, prompts))
        samplers = [_Sampler(self.temperature, seeds, self.model.device)] if self.temperature else []
        output = self._generate(prompts, max_new_tokens=max(1, self.room_after(longest)), logits_processor=samplers)
        stops, answers = all_stop_ids(self.model, self.stop_ids), output.sequences[:, self._taken(longest) :].tolist()
        return [list(itertools.takewhile(lambda token: token not in stops, answer)) for answer in answers]

    @torch.no_grad()
    def _generate(self, prompts: Sequence[Any], **settings: Any) -> Any:
        stops = all_stop_ids(self.model, self.stop_ids)
        side = 1 if self.model.config.is_encoder_decoder else -1  # A decoder goes on from its last column.
        ids, mask = (part[:, ::side] for part in padded([np.asarray(prompt)[::side] for prompt in prompts], stops[0]))
        if prefix := prefix_of(self.model):  # `generate` wants a token for each cached position, and skips those.
            ids, mask = (
                np.pad(ids, ((0, 0), (prefix.length, 0))),
                np.pad(mask, ((0, 0), (prefix.length, 0)), constant_values=1),
            )
            settings[CACHE] = prefix.as_cache(self.model.config, len(prompts))
        with (
            _plain_decoding(self.model),
            # Given the prompts' last columns as a view, torch would copy the head's weight once for each row.
            self.model.get_output_embeddings().register_forward_pre_hook(lambda _, args: args[0].contiguous()),
        ):
            return self.model.generate(
                input_ids=torch.tensor(ids.copy(), device=self.model.device),
                attention_mask=torch.tensor(mask.copy(), device=self.model.device),
                eos_token_id=stops,
                pad_token_id=stops[0],
                use_cache=True,
                return_dict_in_generate=True,
                synced_gpus=self.in_lockstep,
                **settings,
            )


class _Sampler:
    """Adds Gumbel noise, under which the likeliest token is a draw from the softmax. Each row has its own stream."""

    def __init__(self, temperature: float, seeds: Sequence[int], device: torch.device) -> None:
        self.temperature = temperature
        self.streams = [torch.Generator(device).manual_seed(seed) for seed in seeds]

    def __call__(self, _: Tensor, scores: Tensor) -> Tensor:
        uniform = torch.empty_like(scores)
        for row, stream in zip(uniform, self.streams, strict=True):
            row.uniform_(generator=stream)
        return scores - self.temperature * uniform.log_().neg_().log_()


@contextmanager
def _plain_decoding(model: Any) -> Iterator[None]:
    """`generate` fills whatever a call leaves unset from the model's own generation config."""
    own = model.generation_config
    model.generation_config = GenerationConfig(**{name: getattr(own, name, None) for name in TOKEN_SETTINGS})
    try:
        yield
    finally:
        model.generation_config = own


def all_stop_ids(model: Any, stop_ids: list[int]) -> list[int]:
    """The template's, and those that the model came with."""
    own = model.generation_config.eos_token_id
    return [token for token in dict.fromkeys(stop_ids + (own if isinstance(own, list) else [own])) if token is not None]
