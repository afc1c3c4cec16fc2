"""ChatGLM-6B's two positions for each token, and the rotation and the mask that follow from them."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import Cache
from transformers.masking_utils import create_causal_mask

from zerotune.models.chatglm.config import ROTARY_BASE, ChatGLM1Config


def two_positions(input_ids: Tensor, position_ids: Tensor, sop_token_id: int) -> Tensor:
    """[batch, 2, length]: each token's position and block position, from its index in its own row.

    A prompt counts positions, in block position 0. From <sop> on, the position stays at that of [gMASK], which ends
    the prompt, and the block position counts from 1.

    Rows may lie one after another. The lowest index starts a prompt; a row that starts later shares the one before.
    """
    position_ids = position_ids.expand_as(input_ids)
    places = torch.arange(input_ids.shape[1], device=input_ids.device)

    def latest(marked: Tensor) -> Tensor:
        return torch.where(marked, places, 0).cummax(dim=1).values

    is_sop = input_ids == sop_token_id
    sops = is_sop.cumsum(dim=1)
    sops_in_row = sops - (sops - is_sop.long()).gather(1, latest(position_ids == position_ids.amin(1, keepdim=True)))
    # Only the first <sop> ends the prompt: the model may well generate another.
    gmask_position = position_ids.gather(1, latest(is_sop & (sops_in_row == 1))) - 1
    position = torch.where(sops_in_row > 0, gmask_position, position_ids)
    return torch.stack([position, position_ids - position], dim=1)


def rotary_angles(positions: Tensor, head_dim: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """cos and sin, each [batch, 1, length, 2, head_dim / 4]."""
    channels = head_dim // 2
    exponents = torch.arange(0, channels, 2, device=positions.device, dtype=torch.float32) / channels
    frequencies = (1 / ROTARY_BASE**exponents).half().float()  # The model was trained with this rounding.
    angles = positions.transpose(1, 2)[:, None, :, :, None] * frequencies
    return angles.cos().to(dtype), angles.sin().to(dtype)


def rotate(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """Turns the first half of each head by position, and the second by block position."""

    def turned(heads: Tensor) -> Tensor:
        real, imaginary = heads.unflatten(-1, (2, 2, -1)).unbind(-2)
        return torch.stack([real * cos - imaginary * sin, imaginary * cos + real * sin], dim=-2).flatten(-3)

    return turned(query), turned(key)


def prompt_mask(
    config: ChatGLM1Config,
    inputs_embeds: Tensor,
    attention_mask: Tensor | None,
    cache: Cache | None,
    positions: Tensor,
) -> Any:
    """A causal mask in which the tokens of a prompt all see each other."""
    cached = int(cache.get_seq_length()) if cache is not None else 0
    indices = positions.sum(dim=1)  # Where they start again, transformers keeps the rows apart.
    # transformers lets the tokens of a block see each other. Each prompt is one block, and -1 is none.
    blocks = torch.where(positions[:, 1] == 0, (indices == 0).cumsum(dim=1), -1)
    blocks = nn.functional.pad(blocks, (cached, 0), value=-1)
    return create_causal_mask(config, inputs_embeds, attention_mask, cache, indices, block_sequence_ids=blocks)
