"""Tree attention as one FlexAttention kernel per pack, for GPUs."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.fx.experimental import _config as symbolic_config
from torch.nn import functional
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from zerotune.data.packs import Tree

BLOCK = 128


@functools.cache
def compiled_flex_attention() -> Callable[..., Any]:
    # Packs differ in length; one dynamic kernel serves them all.
    symbolic_config.use_duck_shape = False  # or sizes that happen to be equal at first are taken to be so for good
    # Layers differ in which inputs need gradients. Past this limit, torch would fall back to whole score matrices.
    torch._dynamo.config.recompile_limit = max(64, torch._dynamo.config.recompile_limit)
    return torch.compile(flex_attention, dynamic=True)


class FlexPlan:
    def __init__(self, tree: Tree, window: int | None, device: torch.device) -> None:
        # Whole blocks, and at least two, so that no pack needs a kernel of its own. Filler sees only itself.
        size = len(tree.positions)
        self.filler = max(2, -(-size // BLOCK)) * BLOCK - size
        positions = np.pad(tree.positions, (0, self.filler))
        seen_from = np.concatenate([tree.seen_from, np.arange(size, size + self.filler)])
        seen_until = np.concatenate([tree.seen_until, np.arange(size, size + self.filler) + 1])
        # A key is in the window of queries below this position.
        horizon = positions + (window or len(positions))

        def by_block(values: NDArray[np.int64]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
            return values.reshape(-1, BLOCK).min(axis=1), values.reshape(-1, BLOCK).max(axis=1)

        # Queries go down and keys across.
        starts = np.arange(0, len(positions), BLOCK)[:, None]
        (least_until, most_until), (least_horizon, most_horizon) = by_block(seen_until), by_block(horizon)
        least_position, most_position = (bound[:, None] for bound in by_block(positions))
        least_from, most_from = by_block(seen_from)
        some = (least_from < starts + BLOCK) & (starts < most_until) & (least_position < most_horizon)
        full = (most_from <= starts) & (starts + BLOCK <= least_until) & (most_position < least_horizon)

        def on_device(values: NDArray[Any]) -> Tensor:
            return torch.from_numpy(values.astype(np.int32)).to(device, non_blocking=True)

        def listed(blocks: NDArray[np.bool_]) -> tuple[Tensor, Tensor]:
            first = np.argsort(~blocks, axis=1, kind="stable")
            return on_device(blocks.sum(axis=1))[None, None], on_device(first)[None, None]

        from_of, until_of, position_of, horizon_of = map(on_device, (seen_from, seen_until, positions, horizon))

        def is_visible(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            return (from_of[key] <= query) & (query < until_of[key]) & (position_of[query] < horizon_of[key])

        self.block_mask = BlockMask.from_kv_blocks(*listed(some & ~full), *listed(full), BLOCK, is_visible)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float, softcap: float | None) -> Tensor:
        """Keys beyond the queries' count come first."""
        size = key.shape[2]
        output = compiled_flex_attention()(
            *(
                functional.pad(part, (0, 0, size - part.shape[2], self.filler)).contiguous()
                for part in (query, key, value)
            ),
            score_mod=_capped(softcap) if softcap else None,
            block_mask=self.block_mask,
            scale=scale,
            enable_gqa=True,
        )
        return output[:, :, size - query.shape[2] : size].transpose(1, 2).contiguous()


@functools.cache
def _capped(cap: float) -> Callable[..., Tensor]:
    return lambda score, *_: torch.tanh(score / cap) * cap
