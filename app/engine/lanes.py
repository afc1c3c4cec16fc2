"""Runs packs side by side on a CPU, each on its own part of the cores.

Cores that share one pack wait for each other at each of its thousands of operations, and for Python in between.
"""

import copy
import itertools
import threading
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import torch
from torch import Tensor

from zerotune.data.examples import Ids
from zerotune.data.packs import Pack
from zerotune.engine.selfcheck import sample_loss
from zerotune.models.fused.dropout import seeded_apart
from zerotune.objectives.base import Objective

Result = TypeVar("Result")


class Lanes:
    """Results come in the packs' order, and do not depend on which lane took which."""

    def __init__(self, objective: Objective, count: int) -> None:
        self.objective, self.count = objective, count
        self.threads = torch.get_num_threads()
        self.own = threading.local()
        self.pool = ThreadPoolExecutor(count, "lane", initializer=torch.get_num_threads)

    def score(self, packs: list[Pack]) -> Iterator[Tensor]:
        return self._map(lambda twin, pack: twin(pack)[1], [(pack,) for pack in packs], training=False)

    def differentiate(self, packs: list[Pack], seeds: list[int]) -> Iterator[tuple[Tensor, Tensor]]:
        """What the objective returns for each pack. The loss's backward pass only hands its gradients over."""
        trained = [parameter for parameter in self.objective.parameters() if parameter.requires_grad]

        def both_ways(twin: Objective, pack: Pack, seed: int) -> tuple[Tensor, Tensor]:
            with seeded_apart(seed):
                loss, scores = twin(pack)
            gradients = torch.autograd.grad(loss, trained, allow_unused=True)
            return _Differentiated.apply(loss.detach(), gradients, *trained), scores.detach()

        return self._map(both_ways, list(zip(packs, seeds, strict=True)), training=True)

    def _map(self, work: Callable[..., Result], jobs: list[tuple[Any, ...]], training: bool) -> Iterator[Result]:
        def run(job: tuple[Any, ...]) -> Result:
            with torch.set_grad_enabled(training):
                return work(self._twin(training), *job)

        # Each thread has its own count, and starts from the last that was set.
        torch.set_num_threads(self.threads // self.count)
        try:
            submitted = (self.pool.submit(run, job) for job in jobs)
            running = deque(itertools.islice(submitted, self.count + 1))  # Each finished one holds a gradient.
            while running:
                yield running.popleft().result()
                running.extend(itertools.islice(submitted, 1))
        finally:
            torch.set_num_threads(self.threads)

    def _twin(self, training: bool) -> Objective:
        """This lane's own modules around the shared weights: a forward pass may change hooks and buffers."""
        if not hasattr(self.own, "twin"):
            scales = (getattr(module, "quant_state", None) for module in self.objective.modules())  # of 4-bit weights
            shared = [*self.objective.parameters(), *scales, self.objective.stand_ins]
            self.own.twin = copy.deepcopy(self.objective, {id(part): part for part in shared})
        return self.own.twin if self.own.twin.training == training else self.own.twin.train(training)


def draws_on_shared_chance(objective: Objective, sample: Ids) -> bool:
    """Whether training takes numbers from torch's one stream, which lanes would get in an order of chance."""
    before = torch.get_rng_state()
    with seeded_apart(0):
        sample_loss(objective, sample)
    return not torch.get_rng_state().equal(before)


class _Differentiated(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, loss: Tensor, gradients: tuple[Tensor | None, ...], *_: Tensor) -> Tensor:
        ctx.gradients = gradients
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, outer: Tensor) -> tuple[Tensor | None, ...]:
        factor = outer.item()  # As a tensor, it would be rounded to the gradients' type.
        gradients, ctx.gradients = list(ctx.gradients), None
        for index, gradient in enumerate(gradients):  # Two may share their memory, so not in place.
            gradients[index] = None if gradient is None else gradient * factor
        return None, None, *gradients
