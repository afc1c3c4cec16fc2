"""From a planned job to a model with weights, on its checked route."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from zerotune import ranks
from zerotune.commands.planning import Job
from zerotune.data.packs import Layout
from zerotune.engine.feed import Feed
from zerotune.engine.lanes import Lanes, draws_on_shared_chance
from zerotune.engine.memory import Setting
from zerotune.engine.selfcheck import choose_route
from zerotune.errors import UserError
from zerotune.models.allocator import keep_freed_memory
from zerotune.models.loading import load_base
from zerotune.models.recompute import recompute_top_blocks
from zerotune.models.structure import most_pack_tokens
from zerotune.models.tuning import transformers_model, tune
from zerotune.objectives.base import Objective
from zerotune.objectives.choice import objective_for


@dataclass(frozen=True)
class Routed:
    feed: Feed
    setting: Setting
    refusals: list[str]


def load(job: Job) -> tuple[Any, Objective]:
    """The model, in PEFT's wrapper if it has one, and its objective."""
    options, template = job.options, job.data.template
    torch.manual_seed(options.batch.seed)
    model = load_base(
        job.source,
        options.engine.precision,
        job.memory.hardware.device,
        options.tuning.load_in_4bit,
        job.ds_config if options.engine.zero_stage == 3 else None,
    )
    ranks.check_in()
    special_ids = []
    if template and job.data.steps and job.source.kind == "causal":
        seen = np.concatenate([source.seen_ids for source in job.data.steps.sources])
        special_ids = np.intersect1d([*template.tokenizer.added_tokens_decoder, *template.stop_ids], seen).tolist()
    torch.manual_seed(options.batch.seed)
    model = tune(model, job.source, options.tuning, special_ids)
    ranks.check_in()
    return model, objective_for(transformers_model(model), job.source.tokenizer, options).train()


def route(job: Job, objective: Objective, engine: Any | None) -> Routed:
    """Runs the self-check, and fits packs and recomputation to its verdict."""
    options, stage = job.options, job.options.engine.zero_stage or 0
    prefix = options.tuning.pre_seq_len if options.tuning.train_type == "ptuning" else 0
    sample = job.sample
    release = engine.optimizer.empty_partition_cache if engine and stage == 3 else lambda: None
    refusals = choose_route(objective, sample, prefix + max(dataset.longest for dataset in job.datasets), release)
    layout = objective.route.layout
    if prefix and layout is not Layout.TREE:
        raise UserError(
            f"ptuning needs the fast path, and this model is off it ({refusals[-1]}). Use --train_type lora."
        )
    if options.data.objective == "dpo" and layout is Layout.SINGLE:
        raise UserError(f"Preference tuning needs two rows in one pass, which this model cannot take ({refusals[-1]}).")

    setting = replace(
        job.memory,
        keeps_logits=not objective.route.chunked_head,
        keeps_all_scores=layout is not Layout.TREE and objective.own_attention == "eager",
        packs_single_rows=layout is Layout.SINGLE,
    ).choose()
    setting = replace(setting, pack_tokens=min(setting.pack_tokens, most_pack_tokens(job.source.config) or 2**31))
    granularity = options.engine.recompute_granularity
    if granularity == "core_attn" and layout is Layout.TREE:
        objective.weighing = replace(objective.weighing, keeps_scores=not setting.recomputed)
    else:  # Off the fast path, the scores cannot be had apart from their module.
        recompute_top_blocks(objective.model, setting.recomputed, only_attention=granularity != "full")
    keep_freed_memory()
    if setting.lanes > 1 and job.data.steps and draws_on_shared_chance(objective, sample):
        setting = replace(setting, lanes=1)
    lanes = Lanes(objective, setting.lanes) if setting.lanes > 1 else None
    return Routed(Feed(objective, job.memory.packer(objective, setting), lanes), setting, refusals)
