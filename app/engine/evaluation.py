"""Scores a model on held-out sets, spread over all ranks, on the route that training takes."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from zerotune import ranks
from zerotune.config.derived import DEFAULT_GLOBAL_BATCH_SIZE
from zerotune.config.options import RunOptions
from zerotune.data.dataset import PromptDataset
from zerotune.data.steps import Step, permutation, seed_from
from zerotune.data.templates import Template
from zerotune.engine.feed import Feed, Totals
from zerotune.engine.scores import text_scores
from zerotune.models.generation import Generator

# Rows are packed this many batches at a time, which lets more of them share. Between those, a run can stop.
BATCHES_AT_ONCE = 4
GENERATED_AT_ONCE = 32
# Generation caches keys and values for this many packs' worth of tokens. A CPU's packs are far below what fits.
CPU_CACHED_PACKS, GPU_CACHED_PACKS = 8, 1


@dataclass(frozen=True)
class HeldOut:
    """The rows of one set that are scored: the same at every evaluation, so that scores compare."""

    split: str
    dataset: PromptDataset
    indices: list[int]
    batch_size: int
    seed: int
    questions: list[Any]  # for each of `indices`, if answers are generated

    @classmethod
    def of(
        cls, split: str, dataset: PromptDataset, options: RunOptions, questions: Callable[..., list[Any]]
    ) -> "HeldOut":
        tokens = options.batch.tokens_in_batch
        size = (
            math.ceil(tokens / dataset.lengths.mean())
            if tokens
            else options.batch.global_batch_size or DEFAULT_GLOBAL_BATCH_SIZE
        )
        iters = options.evaluation.eval_iters if split == "eval" else options.evaluation.test_iters
        seed = seed_from(options.batch.seed, split)
        indices = (
            sorted(permutation(len(dataset), seed)[: iters * size].tolist()) if iters else list(range(len(dataset)))
        )
        asked = questions(dataset) if options.evaluation.eval_metrics else []
        return cls(split, dataset, indices, size, seed, [asked[index] for index in indices] if asked else [])

    def chunks(self) -> Iterator[Step]:
        size = BATCHES_AT_ONCE * self.batch_size
        for start in range(0, len(self.indices), size):
            examples = [self.dataset[index] for index in self.indices[start : start + size]]
            yield Step(examples, np.zeros(len(examples), np.int64))


class Result(NamedTuple):
    scores: dict[str, Any]
    predictions: list[dict[str, str]]

    def __str__(self) -> str:
        shown = {name: score for name, score in self.scores.items() if name != "examples"}
        return "  ".join(f"{name} {math.nan if score is None else score:.4f}" for name, score in shown.items())


@contextmanager
def evaluating(objective: torch.nn.Module) -> Iterator[None]:
    objective.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        objective.train()


@dataclass(frozen=True)
class Evaluator:
    feed: Feed
    template: Template | None
    options: RunOptions
    between: Callable[[], None] = ranks.check_in  # All ranks call it between pieces of work.

    def __call__(self, held_out: HeldOut) -> Result:
        with evaluating(self.feed.objective):
            scores = self._losses(held_out)
            predictions = self._predictions(held_out.questions) if held_out.questions else []
        if predictions:
            texts = ([row[column] for row in predictions] for column in ("prediction", "reference"))
            scores |= text_scores(self.options.evaluation.eval_metrics, *texts)
        return Result(scores | {"examples": len(held_out.indices)}, predictions)

    def _losses(self, held_out: HeldOut) -> dict[str, Any]:
        objective = self.feed.objective
        totals, weight = Totals(1, objective.device), 0.0
        for index, chunk in enumerate(held_out.chunks()):
            if index:
                self.between()
            batch = self.feed.for_scoring().batch(chunk, seed_from(held_out.seed, index), sources=1)
            weight += float(batch.weights[0])
            for pack, scores in self.feed.scored(batch.packs, batch.lanes):
                totals.add(pack, scores)
        loss, accuracy = (float(total[0]) / weight for total in totals.over_ranks()[:2])
        perplexity = {"perplexity": math.exp(min(loss, 700))} if objective.counts_tokens else {}
        named = {"loss": loss, **perplexity, "accuracy": accuracy}
        return named if math.isfinite(loss) else dict.fromkeys(named)

    def _predictions(self, questions: list[Any]) -> list[dict[str, str]]:
        assert self.template
        objective, tokenizer = self.feed.objective, self.template.tokenizer
        limit = self.options.evaluation.max_new_tokens
        limit = limit or 8 + 3 * max(map(len, tokenizer([question.answer for question in questions])["input_ids"])) // 2
        in_lockstep = self.options.engine.zero_stage == 3 and ranks.count() > 1
        generate = Generator(objective.model, self.template.stop_ids, limit, in_lockstep=in_lockstep)
        room = self.feed.packer.pack_tokens * (CPU_CACHED_PACKS if objective.device.type == "cpu" else GPU_CACHED_PACKS)
        prompts = [question.prompt for question in questions]
        answers: dict[int, list[int]] = {}
        with objective.own_attention_for_a_while():
            batches = generate.batches(prompts, lambda longest: min(GENERATED_AT_ONCE, room // (longest + limit)))
            for start in range(0, len(batches), ranks.count()):
                self.between()
                if start + ranks.rank() < len(batches):
                    batch = batches[start + ranks.rank()]
                    answers |= zip(batch, generate([questions[index].prompt for index in batch]), strict=True)
                elif in_lockstep:
                    generate([questions[batches[-1][-1]].prompt])
        answers = {index: answer for share in ranks.gather(answers) for index, answer in share.items()}
        return [
            {
                "prompt": tokenizer.decode(question.prompt),
                "prediction": tokenizer.decode(answers[index], skip_special_tokens=True).strip(),
                "reference": question.answer,
            }
            for index, question in enumerate(questions)
        ]
