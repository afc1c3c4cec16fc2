"""Finds the fastest route on which this model, on this device, gives the gradient of its own forward."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from zerotune import ranks
from zerotune.data.examples import Ids
from zerotune.data.packs import Layout, Pack
from zerotune.errors import ReportedError
from zerotune.models.head import LogitTransform
from zerotune.models.loading import gathered
from zerotune.models.structure import (
    balances_experts,
    blocks_of,
    drops_attention,
    length_thresholds,
    most_pack_tokens,
    size_of,
)
from zerotune.objectives.base import PROBE_TOKENS, Objective, Route

TOLERANCES = {torch.float32: 1e-3, torch.float16: 0.05, torch.bfloat16: 0.25}
FLEX_STRETCH = 20
COMPARED_PARAMETERS = 1 << 27


class Disagreement(Exception):
    pass


def choose_route(objective: Objective, sample: Ids, longest_row: int, release_shards: Callable[[], None]) -> list[str]:
    """Puts the objective on its route, and returns why each faster one was refused. `sample` is real text."""
    config = objective.model.config
    if balances_experts(config):
        return ["its expert-balancing loss depends on which rows share a pass"]
    refusals = [
        f"rows of over {length} tokens meet its {feature}"
        for feature, length in length_thresholds(config).items()
        if longest_row > length
    ]
    layouts = [] if refusals else [(layout, False) for layout in objective.layouts]
    if longest_row > (most_pack_tokens(config) or longest_row):
        layouts = [(Layout.PADDED, False)] if layouts else []
    if (Layout.TREE, False) in layouts and objective.device.type == "cuda" and not drops_attention(config):
        layouts.insert(0, (Layout.TREE, True))
    # FlexAttention treats whole blocks of 128 tokens apart, so its check needs rows as long as that.
    stretch = min(FLEX_STRETCH, max(1, 2 * longest_row // PROBE_TOKENS)) if (Layout.TREE, True) in layouts else 1

    with _perturbed(objective):
        check = _Check(objective, np.resize(sample, stretch * PROBE_TOKENS), release_shards)
        transform = check.attempt("the head on labels only", check.fit_head, refusals)
        route = Route(*(layouts or [(Layout.SINGLE, False)])[0], transform, fused=True)
        if not check.attempt("", lambda: check.verify(route), []):
            route = check.climb(route, layouts, refusals)
    objective.take(route)
    return refusals


@torch.no_grad()
def sample_loss(objective: Objective, sample: Ids) -> float:
    """Of one short row, on the route that the objective is on."""
    return objective(objective.collate(objective.probe(np.resize(sample, PROBE_TOKENS))[:1]))[0].item()


@contextmanager
def _perturbed(objective: Objective) -> Iterator[None]:
    """Dropout off, and adapters moved: a fresh adapter is zero, and would hide a route that bypasses it."""
    adapters = [p for name, p in objective.named_parameters() if "lora_B" in name or "lora_embedding_A" in name]
    generator = torch.Generator().manual_seed(0)
    with gathered(adapters, writing=True), torch.no_grad():
        originals = [parameter.clone() for parameter in adapters]
        for parameter in adapters:
            parameter.add_(0.01 * torch.randn(parameter.shape, generator=generator).to(parameter))
    objective.eval()
    yield
    objective.train()
    with gathered(adapters, writing=True), torch.no_grad():
        for parameter, original in zip(adapters, originals, strict=True):
            parameter.copy_(original)


class _Check:
    def __init__(self, objective: Objective, sample: Ids, release_shards: Callable[[], None]) -> None:
        self.objective, self.release_shards = objective, release_shards
        self.tolerance = TOLERANCES[objective.model.dtype]
        self.parameters = _compared_parameters(objective.model)
        first, self.decoy, second = objective.probe(sample)
        self.rows = [first, second]
        self.objective.take(Route())
        results = [self._run(objective.collate([row])) for row in self.rows]
        self.loss = sum(loss for loss, _, _ in results)
        self.gradients = [first.add_(second) for first, second in zip(results[0][1], results[1][1], strict=True)]
        if not all(ranks.gather(bool(np.isfinite(self.loss)))):
            raise ReportedError(
                "The model's loss is not finite even before training. Its weights are damaged, "
                "or it overflows in this precision: try --precision bf16 or fp32."
            )

    def attempt(self, what: str, action: Any, refusals: list[str]) -> Any:
        """The action's result if it works on every rank."""
        result = failure = None
        try:
            result = action()
        except Disagreement as error:
            failure = str(error)
        except Exception as error:  # Model code can fail in any way on inputs that it does not expect.
            failure = f"{type(error).__name__}: {str(error).partition(chr(10))[0][:160]}"
            self.release_shards()
        failure = next(filter(None, ranks.gather(failure)), None)
        if failure:
            refusals.append(f"not {what}: {failure}")
        return None if failure else result

    def climb(self, wanted: Route, layouts: list[tuple[Layout, bool]], refusals: list[str]) -> Route:
        """Starts from the model's own forward, and keeps each shortcut that agrees with it."""
        route = Route()

        def improved(what: str, **change: Any) -> Route:
            faster = replace(route, **change)
            return faster != route and self.attempt(what, lambda: self.verify(faster), refusals) or route

        route = improved("the head on labels only", chunked_head=wanted.chunked_head)
        route = improved("fused layers", fused=wanted.fused)
        for layout, flex in layouts:
            if route.layout is Layout.SINGLE:
                route = improved("FlexAttention" if flex else layout.value, layout=layout, flex=flex)
        return route

    @torch.no_grad()
    def fit_head(self) -> LogitTransform:
        responses = []

        def probe(_: nn.Module, __: Any, logits: Tensor) -> Tensor:
            return LogitTransform.probe(logits.shape[-1]).to(logits.device).repeat(*logits.shape[:-1], 1)

        model = self.objective.model
        late_bias = getattr(model, "final_logits_bias", [0])[0]
        with (
            model.get_output_embeddings().register_forward_hook(probe),
            model.register_forward_hook(
                lambda _, __, output: responses.append((output[0][0, 0] - late_bias).float().cpu())
            ),
        ):
            self.objective(self.objective.collate(self.rows[:1]))
        return LogitTransform.fit(responses[0])

    def verify(self, route: Route) -> Route:
        self.objective.take(route)
        together = [self.rows[0], self.decoy, self.rows[1]]
        groups = [[row] for row in self.rows] if route.layout is Layout.SINGLE else [together]
        packs = [self.objective.collate(group) for group in groups]
        results = [self._run(pack) for pack in packs]
        loss = sum(loss for loss, _, _ in results)
        if route.layout is Layout.TREE:
            self._verify_tree(packs[0], loss, results[0][2])
        if not abs(loss - self.loss) <= self.tolerance / 10 * (abs(self.loss) + 1):
            raise Disagreement(f"the loss is {loss:.6g} in place of {self.loss:.6g}")
        if not self.gradients:
            return route
        norms = torch.stack([gradient.norm() for gradient in self.gradients])
        found = (sum(parts) for parts in zip(*(gradients for _, gradients, _ in results), strict=True))
        errors = torch.stack([(ours - theirs).norm() for ours, theirs in zip(found, self.gradients, strict=True)])
        # Each tensor on its own, but with slack for those whose gradient is only noise.
        worst = (errors / (norms + norms.mean() + 1e-30)).max().item()
        if not worst <= self.tolerance:
            raise Disagreement(f"a gradient differs by {worst:.2%}")
        return route

    def _verify_tree(self, pack: Pack, loss: float, embedding_gradient: list[Tensor]) -> None:
        """Two tests that rounding cannot blur, as it blurs the comparison in 16 bits."""
        assert pack.tree
        with torch.no_grad():
            moved = self.objective(
                replace(pack, inputs=pack.inputs | {"position_ids": pack.inputs["position_ids"] // 2})
            )[0].item()
        is_needed = (pack.tree.seen_from[:, None] <= pack.label_at) & (pack.label_at < pack.tree.seen_until[:, None])
        if embedding_gradient[0].flatten(0, 1).cpu()[np.flatnonzero(~is_needed.any(axis=1)).tolist()].any():
            raise Disagreement("rows would see each other")
        if moved == loss:
            raise Disagreement("the model takes no positions")

    def _run(self, pack: Pack) -> tuple[float, list[Tensor], list[Tensor]]:
        """The loss, and its gradients by the compared parameters and by the embedded tokens."""
        nudges: list[Tensor] = []

        def nudge(_: nn.Module, __: Any, embedded: Tensor) -> Tensor:
            nudges.append(torch.zeros_like(embedded, requires_grad=True))
            return embedded + nudges[-1]

        with self.objective.model.get_input_embeddings().register_forward_hook(nudge):
            loss, _ = self.objective(pack)
        # `grad` leaves DeepSpeed's buffers as they are.
        sources = [*self.parameters, *nudges[:1]]
        found = torch.autograd.grad(loss, sources, allow_unused=True) if sources else ()
        self.release_shards()
        gradients = [loss.new_zeros(()) if gradient is None else gradient.float() for gradient in found]
        return loss.item(), gradients[: len(self.parameters)], gradients[len(self.parameters) :]


def _compared_parameters(model: nn.Module) -> list[nn.Parameter]:
    """As many trained parameters as is cheap, the outer blocks' first."""
    blocks = blocks_of(model)
    chosen: list[nn.Parameter] = []
    room = COMPARED_PARAMETERS
    for parameter in dict.fromkeys([*blocks[0].parameters(), *blocks[-1].parameters(), *model.parameters()]):
        if parameter.requires_grad and (size_of(parameter) <= room or not chosen):
            chosen.append(parameter)
            room -= size_of(parameter)
    return chosen
