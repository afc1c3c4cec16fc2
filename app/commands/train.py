"""`zerotune train`: plan, load, check, train, save."""

from dataclasses import asdict
from typing import Any

import numpy as np

from zerotune import ranks
from zerotune.commands.planning import Plan, make_plan
from zerotune.config.ds_file import run_options
from zerotune.config.values import Values, flatten
from zerotune.data.balance import Packer
from zerotune.engine import output_dir, setup
from zerotune.engine.hardware import Hardware, keep_freed_memory, share_cores
from zerotune.engine.loop import train
from zerotune.engine.progress import follow
from zerotune.engine.saving import save_model
from zerotune.engine.selfcheck import SAMPLE_TOKENS, choose_route
from zerotune.errors import UserError
from zerotune.models.loading import load_base
from zerotune.models.recompute import recompute_top_blocks
from zerotune.models.structure import count_parameters, most_pack_tokens
from zerotune.models.tuning import transformers_model, tune
from zerotune.objectives.causal import CausalObjective


def run(given: Values) -> None:
    options, file = run_options(given, ranks.say)
    if (folder := options.output.output_dir) is None:
        raise UserError("--output_dir is required. Name a new folder for the run.")
    if ranks.rank() == 0:
        output_dir.claim(folder)
    ranks.check_in()
    setup.connect()
    share_cores()
    plan = make_plan(options, file, given, Hardware.survey())
    setup.check_config(plan.ds_config, file.name)
    ranks.check_in()
    options = plan.options

    model = _load(plan)
    objective = CausalObjective(transformers_model(model))
    engine = setup.start_engine(objective, plan.ds_config, options.optimizer, plan.schedule)
    sample = plan.steps[1].examples[0][0].input_ids[-SAMPLE_TOKENS:]
    refusals = choose_route(engine, sample, plan.memory.longest_row)
    pack_tokens, recomputed = plan.memory.packing(keeps_logits=not objective.route.chunked_head)
    pack_tokens = min(pack_tokens, most_pack_tokens(plan.source.config) or pack_tokens)
    recompute_top_blocks(objective.model, recomputed)
    keep_freed_memory()

    derived = asdict(plan.length) | {"pack_tokens": pack_tokens, "recomputed_layers": recomputed}
    derived |= {"ranks": ranks.count(), "route": str(objective.route)}
    if ranks.rank() == 0:
        output_dir.write_records(folder, flatten(options), derived, plan.ds_config)
    ranks.check_in()
    ranks.say(_summary(plan, objective, derived, refusals))

    in_lockstep = engine.zero_optimization_partition_gradients()
    packer = Packer(objective.route.layout, pack_tokens, plan.memory.shape.costs, ranks.count(), in_lockstep)
    reports = train(engine, plan.steps, packer, plan.length.total_steps)
    follow(reports, folder, plan.length.total_steps, options.output.show_loss_step)
    final = folder / output_dir.FINAL
    save_model(engine, model, final, str(options.output.save_dtype), plan.template, options.data.system_prompt)
    ranks.say(f"Saved {final}")


def _load(plan: Plan) -> Any:
    options = plan.options
    model = load_base(plan.source, options.engine.precision, plan.ds_config if options.engine.zero_stage == 3 else None)
    ranks.check_in()
    special_ids = []
    if plan.template:
        specials = [*plan.template.tokenizer.added_tokens_decoder, *plan.template.stop_ids]
        special_ids = np.intersect1d(specials, np.concatenate([s.seen_ids for s in plan.steps.sources])).tolist()
    return tune(model, plan.source, options.tuning, options.batch.seed, special_ids)


def _summary(plan: Plan, objective: CausalObjective, derived: Values, refusals: list[str]) -> str:
    options, length = plan.options, plan.length
    trainable, total = count_parameters(objective, trainable_only=True), count_parameters(objective)
    lines = [
        ("model", options.model.model_name_or_path),
        (
            "tuning",
            f"{options.tuning.train_type}: {trainable:,} of {total:,} parameters train ({trainable / total:.2%})",
        ),
        *(("data", str(source.tally)) for source in plan.steps.sources),
        ("tokens", f"in mode {options.data.mode}, max_len {options.data.max_len}"),
        (
            "steps",
            f"{length.total_steps:,} of {options.batch.global_batch_size} rows, {length.steps_per_epoch:,} an epoch",
        ),
        (
            "schedule",
            f"{options.schedule.lr_scheduler_type} from {plan.schedule.peak:g}, "
            f"after {length.warmup_steps} warm-up steps, to step {length.decay_steps}",
        ),
        (
            "engine",
            f"{ranks.count()} x {plan.memory.hardware.name}, {options.engine.precision}, "
            f"ZeRO stage {options.engine.zero_stage}{' with offload' * options.engine.offload}, "
            f"{derived['pack_tokens']} tokens a pack, {derived['recomputed_layers']} layers recomputed",
        ),
        ("path", derived["route"]),
        *(("fallback", refusal) for refusal in refusals),
    ]
    return "\n".join(f"{label:9}{text}" for label, text in lines)
