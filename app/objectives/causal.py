"""Next-token prediction: a pack in, its summed loss out."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from zerotune.data.packs import Layout, Pack
from zerotune.data.rows import UNLABELLED
from zerotune.models.attention import PACKED, PackAttention
from zerotune.models.fused import fused_forwards
from zerotune.models.head import LogitTransform, summed_loss
from zerotune.models.structure import balances_experts


@dataclass(frozen=True)
class Route:
    """Which shortcuts a forward pass takes. The default takes none: it is the model's own forward."""

    layout: Layout = Layout.SINGLE
    flex: bool = False
    chunked_head: LogitTransform | None = None
    fused: bool = False

    def __str__(self) -> str:
        parts = [self.layout.value, "head on labels only" if self.chunked_head else "the model's own head"]
        return ", ".join(parts + ["FlexAttention"] * self.flex + ["fused layers"] * self.fused)


class CausalObjective(nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model
        self.own_attention = model.config._attn_implementation
        self.fused_forwards = fused_forwards(model)
        self.route = Route()

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    def take(self, route: Route) -> None:
        """Holds until it is called again, so that a recomputed layer runs as it did the first time."""
        self.route = route
        self.model.set_attn_implementation(PACKED if route.layout is Layout.TREE else self.own_attention)
        for module, forward in self.fused_forwards.items():
            vars(module).pop("forward", None)
            if route.fused:
                module.forward = forward

    def borrowed_parameters(self) -> list[tuple[nn.Module, nn.Parameter]]:
        """Parameters that a module reads without calling their owner. ZeRO-3 has to be told of them."""
        head = self.model.get_output_embeddings()
        borrowers = [(module, module) for module in self.fused_forwards] + ([(self, head)] if head else [])
        return [(module, parameter) for module, owner in borrowers for parameter in owner.parameters()]

    def forward(self, pack: Pack) -> Tensor:
        label_at, targets, weights = map(self._on_device, (pack.label_at, pack.targets, pack.weights))
        inputs: dict[str, Any] = {
            "input_ids": self._on_device(pack.input_ids),
            "attention_mask": self._on_device(pack.is_token).long(),
            "use_cache": False,
        }
        if pack.tree is not None:
            inputs["position_ids"] = self._on_device(pack.tree.positions)[None]
            inputs["pack_attention"] = PackAttention(pack.tree, self.route.flex)

        if self.route.chunked_head:
            head = self.model.get_output_embeddings()
            with _intercepted(head) as seen:
                self.model(**inputs)
            hidden = seen[0].flatten(0, 1).index_select(0, label_at)
            return summed_loss(hidden, head, self.route.chunked_head, targets, weights)
        if balances_experts(self.model.config):  # Only the model knows its whole loss, and only row by row.
            labels = torch.full_like(inputs["input_ids"], UNLABELLED).index_copy(1, label_at + 1, targets[None])
            return self.model(**inputs, labels=labels).loss * weights.sum()
        logits = self.model(**inputs).logits.flatten(0, 1).index_select(0, label_at).float()
        return nn.functional.cross_entropy(logits, targets, reduction="none") @ weights

    def _on_device(self, array: NDArray[Any]) -> Tensor:
        return torch.from_numpy(array).to(self.device, non_blocking=True)


@contextmanager
def _intercepted(head: nn.Module) -> Iterator[list[Tensor]]:
    """Collects what the model hands to its head, and gives the head no tokens in its place."""
    seen = []

    def intercept(_: nn.Module, args: tuple[Tensor]) -> tuple[Tensor]:
        seen.append(args[0])
        return (args[0].detach()[:, :0],)

    with head.register_forward_pre_hook(intercept, prepend=True):
        yield seen
