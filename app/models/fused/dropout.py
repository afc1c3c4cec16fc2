"""Dropout that draws its mask in bulk. On a CPU, torch's draws one number at a time, seven times slower."""

import numpy as np
import torch
from torch import Tensor

LEVELS = 1 << 16


def dropout(inputs: Tensor, probability: float) -> Tensor:
    if not inputs.is_cpu:
        return torch.nn.functional.dropout(inputs, probability)
    seed = int(torch.randint(1 << 62, ()))  # From torch's stream, which recomputation rewinds.
    draws = np.random.SFC64(seed).random_raw(inputs.numel() // 4 + 1).view(np.uint16)[: inputs.numel()]
    threshold = min(LEVELS - 1, round(probability * LEVELS))
    is_kept = torch.from_numpy((draws >= threshold).view(np.uint8)).view(inputs.shape)
    return (inputs * is_kept.to(inputs.dtype)).mul_(LEVELS / (LEVELS - threshold))
