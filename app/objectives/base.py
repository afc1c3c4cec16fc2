"""What every objective shares: the route through the model, and the loss of a pack's labels."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from zerotune.config.options import RunOptions
from zerotune.data.examples import Ids, Sequence
from zerotune.data.packs import Layout, Pack, Reading, Unit, collate
from zerotune.data.rows import UNLABELLED
from zerotune.data.steps import Step
from zerotune.models.attention import PACKED, PackAttention
from zerotune.models.chatglm.attention import CACHE
from zerotune.models.fused import StandIns
from zerotune.models.head import LogitTransform, Scored, Weights, score_hidden, score_logits
from zerotune.models.prefix import prefix_of
from zerotune.models.structure import first_position
from zerotune.models.tiled_attention import Weighing

PROBE_TOKENS = 48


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


class Objective(nn.Module):
    """Turns a step's examples into units, and a pack of units into their summed loss."""

    reading = Reading()
    layouts: tuple[Layout, ...] = (Layout.TREE, Layout.PADDED)  # the shortcuts worth trying, fastest first
    counts_tokens = True  # The mean loss is one over tokens, so it has a perplexity.

    def __init__(self, model: Any, tokenizer: Any, options: RunOptions) -> None:
        super().__init__()
        self.model = model
        self.own_attention = model.config._attn_implementation
        self.weighing = Weighing(softmax_fp32=options.engine.attention_softmax_fp32)
        self.stand_ins = StandIns(model)
        self.route = Route()

    def units(self, step: Step, seed: int) -> list[Unit]:
        pairs = zip(step.examples, step.sources.tolist(), strict=True)
        return [Unit([sequence], source) for example, source in pairs for sequence in example]

    def weight(self, unit: Unit) -> int:
        """What a unit adds to the count that the summed loss is divided by."""
        return len(self.reading.label_places(unit.sequences[0]))

    def collate(self, units: list[Unit]) -> Pack:
        return collate(units, self.route.layout, self.reading)

    def forward(self, pack: Pack, known: tuple[Tensor, Tensor] | None = None) -> tuple[Tensor, Tensor]:
        """DeepSpeed takes only a loss that has come through here, so one that is known passes through."""
        return known or self.losses(pack)

    def losses(self, pack: Pack) -> tuple[Tensor, Tensor]:
        """The summed loss, and for each unit its loss and its right answers."""
        scored = self.score(pack, self.on_device(pack.counts))
        return scored.total, self.by_sequence(pack, torch.stack([scored.losses, scored.correct], dim=1))

    def probe(self, sample: Ids) -> list[Unit]:
        """Two branches from one trunk. Between them lies a third without labels, which nothing may depend on."""
        parts = sample.reshape(PROBE_TOKENS, -1)

        def branch(start: int, stop: int, labelled_from: int) -> Unit:
            ids = parts[np.r_[:8, start:stop]].flatten()
            return Unit(
                [Sequence(ids, np.where(np.arange(len(ids)) < labelled_from * parts.shape[1], UNLABELLED, ids))]
            )

        return [branch(8, 18, labelled_from=6), branch(18, 34, PROBE_TOKENS), branch(34, 48, labelled_from=8)]

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    def take(self, route: Route) -> None:
        """Holds until it is called again, so that a recomputed layer runs as it did the first time."""
        self.route = route
        self.model.set_attn_implementation(PACKED if route.layout is Layout.TREE else self.own_attention)
        self.stand_ins.use(route.fused)

    @contextmanager
    def own_attention_for_a_while(self) -> Iterator[None]:
        current = self.model.config._attn_implementation
        self.model.set_attn_implementation(self.own_attention)
        try:
            yield
        finally:
            self.model.set_attn_implementation(current)

    def borrowed_parameters(self) -> list[tuple[nn.Module, nn.Parameter]]:
        """Parameters that a module reads without calling their owner. ZeRO-3 has to be told of them."""
        head = self.model.get_output_embeddings()
        borrowers = [
            (self, head),
            *((module, child) for module in self.stand_ins.forwards for child in module.children()),
        ]
        return [(module, parameter) for module, owner in borrowers for parameter in owner.parameters()]

    def score(self, pack: Pack, weights: Weights) -> Scored:
        inputs, label_at, targets = self.inputs(pack), self.on_device(pack.label_at), self.on_device(pack.targets)
        if not self.route.chunked_head:
            return score_logits(self.model(**inputs)[0].flatten(0, 1).index_select(0, label_at), targets, weights)
        with _intercepted(self.model.get_output_embeddings()) as seen:
            self.model(**inputs)
        hidden = seen[0].flatten(0, 1).index_select(0, label_at)
        return score_hidden(hidden, self.model, self.route.chunked_head, targets, weights)

    def inputs(self, pack: Pack) -> dict[str, Any]:
        inputs: dict[str, Any] = {name: self.on_device(array) for name, array in pack.inputs.items()}
        if self.reading.ahead:
            inputs["use_cache"] = False
        prefix = prefix_of(self.model)
        if pack.tree is not None:
            trunk = prefix.by_layer() if prefix else None
            inputs["pack_attention"] = PackAttention(pack.tree, self.route.flex, self.weighing, trunk)
            inputs["position_ids"] = inputs["position_ids"] + (
                prefix.length if prefix else first_position(self.model.config)
            )
        elif prefix:
            rows, length = inputs["input_ids"].shape
            inputs[CACHE] = prefix.as_cache(self.model.config, rows)
            inputs["attention_mask"] = nn.functional.pad(inputs["attention_mask"], (prefix.length, 0), value=1)
            inputs["position_ids"] = prefix.length + torch.arange(length, device=self.device).expand(rows, -1)
        return inputs

    def by_sequence(self, pack: Pack, by_label: Tensor) -> Tensor:
        totals = by_label.new_zeros(len(pack.starts), *by_label.shape[1:])
        return totals.index_add_(0, self.on_device(pack.sequence_of), by_label[self.on_device(pack.label_of)])

    def on_device(self, array: NDArray[Any]) -> Tensor:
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
