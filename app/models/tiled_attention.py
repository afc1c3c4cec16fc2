"""Tree attention on any device, a tile at a time, so that each tile's scores stay in the cache."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from zerotune.models.fused.dropout import draw_seed, seeded_dropout
from zerotune.models.tiles import Tile


@dataclass(frozen=True)
class Weighing:
    """How scores become the weights of the values."""

    softcap: float | None = None
    dropout: float = 0.0
    softmax_fp32: bool = True
    keeps_scores: bool = True  # for the backward pass, where they are few

    def probabilities(self, tile: Tile, query: Tensor, key: Tensor, sinks: Tensor | None) -> Tensor:
        """With sinks, theirs come in a last column."""
        scores = torch.bmm(query, key.mT)
        if self.softcap:
            scores.div_(self.softcap).tanh_().mul_(self.softcap)
        queries, masked = tile.mask.shape
        scores.view(-1, queries, scores.shape[-1])[..., -masked:].add_(tile.mask)
        if sinks is not None:
            column = sinks.to(scores.dtype).repeat_interleave(queries).view(len(scores), -1, 1)
            scores = torch.cat([scores, column], dim=-1)
        if self.softmax_fp32:
            return scores.softmax(-1)  # torch's kernel works in fp32, and rounds only its result.
        powers = scores.sub_(scores.amax(-1, keepdim=True)).exp_()
        return powers.div_(powers.sum(-1, keepdim=True))

    def dropped(self, weights: Tensor, seed: int) -> Tensor:
        return seeded_dropout(weights, self.dropout, seed) if self.dropout else weights


def attend_in_tiles(
    tiles: list[Tile], query: Tensor, key: Tensor, value: Tensor, scale: float, sinks: Tensor | None, weighing: Weighing
) -> Tensor:
    """Takes [1, heads, tokens, channels] and returns [1, tokens, heads, channels]."""
    seed = draw_seed() if weighing.dropout else 0
    return _Attention.apply(query.squeeze(0), key.squeeze(0) * scale, value.squeeze(0), sinks, tiles, weighing, seed)


class _Attention(torch.autograd.Function):
    """Query heads that share keys lie one below the other, and so share a product."""

    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        sinks: Tensor | None,
        tiles: list[Tile],
        weighing: Weighing,
        seed: int,
    ) -> Tensor:
        heads, tokens, channels = query.shape
        output = query.new_empty(1, tokens, heads, value.shape[-1])
        by_head, kept = output[0].transpose(0, 1), []
        for index, tile in enumerate(tiles):
            q = query[:, tile.queries].reshape(len(key), -1, channels)
            probabilities = weighing.probabilities(tile, q, tile.gather(key), sinks)
            weights = weighing.dropped(probabilities if sinks is None else probabilities[..., :-1], seed + index)
            by_head[:, tile.queries] = torch.bmm(weights, tile.gather(value)).view(heads, len(tile.mask), -1)
            kept += [q, probabilities if tile.is_kept and weighing.keeps_scores and query.requires_grad else None]
        ctx.save_for_backward(key, value, sinks, *kept)
        ctx.tiles, ctx.weighing, ctx.seed = tiles, weighing, seed
        return output

    @staticmethod
    def backward(ctx: Any, outer: Tensor) -> tuple[Tensor | None, ...]:
        (key, value, sinks, *kept), weighing = ctx.saved_tensors, ctx.weighing
        _, tokens, heads, channels = outer.shape
        by_head = outer[0].transpose(0, 1)
        query_gradient = outer.new_empty(tokens, heads, key.shape[-1]).transpose(0, 1)
        key_gradient, value_gradient = torch.zeros_like(key), torch.zeros_like(value)
        sinks_gradient = None if sinks is None else torch.zeros_like(sinks, dtype=torch.float32)
        for index, (tile, q, probabilities) in enumerate(zip(ctx.tiles, kept[::2], kept[1::2], strict=True)):
            k, tile_outer = tile.gather(key), by_head[:, tile.queries].reshape(len(key), -1, channels)
            if probabilities is None:
                probabilities = weighing.probabilities(tile, q, k, sinks)
            weights = weighing.dropped(probabilities if sinks is None else probabilities[..., :-1], ctx.seed + index)
            tile.add_back(value_gradient, torch.bmm(weights.mT, tile_outer))

            inner = weighing.dropped(torch.bmm(tile_outer, tile.gather(value).mT), ctx.seed + index)
            inner = inner if sinks is None else torch.nn.functional.pad(inner, (0, 1))
            inner = torch.ops.aten._softmax_backward_data(inner, probabilities, -1, inner.dtype)
            if sinks_gradient is not None:
                sinks_gradient += inner[..., -1].reshape(heads, -1).sum(1, dtype=torch.float32)
                inner = inner[..., :-1]
            if weighing.softcap:
                inner = inner * (1 - torch.bmm(q, k.mT).div_(weighing.softcap).tanh_().square_())
            query_gradient[:, tile.queries] = torch.bmm(inner, k).view(heads, len(tile.mask), -1)
            tile.add_back(key_gradient, torch.bmm(inner.mT, q))
        return query_gradient, key_gradient, value_gradient, sinks_gradient, None, None, None
