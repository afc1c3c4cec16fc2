"""Hands the model to DeepSpeed."""

import contextlib
import copy
import io
from typing import Any

import deepspeed
from deepspeed.runtime.config import DeepSpeedConfig

from zerotune import ranks
from zerotune.config.options import OptimizerOptions
from zerotune.engine.optimizer import Scheduler, adamw
from zerotune.errors import UserError
from zerotune.models.loading import DTYPES
from zerotune.objectives.causal import CausalObjective
from zerotune.schedules import Schedule


def connect() -> None:
    ranks.connect()
    # On a CPU DeepSpeed would spend half a minute compiling an all-reduce that only inference uses.
    deepspeed.ops.__compatible_ops__ = {"deepspeed_shm_comm": False}
    deepspeed.init_distributed(verbose=False)


def check_config(config: dict[str, Any], file: str | None) -> None:
    try:
        DeepSpeedConfig(copy.deepcopy(config))
    except Exception as error:  # DeepSpeed raises assertions and pydantic errors, among others.
        cause = " ".join(str(error).partition("[type=")[0].split())
        raise UserError(f"DeepSpeed refuses the settings of --ds_file {file}: {cause}") from None


def start_engine(
    objective: CausalObjective, config: dict[str, Any], options: OptimizerOptions, schedule: Schedule
) -> Any:
    stage = config["zero_optimization"]["stage"]
    dtype = DTYPES["bf16" if config["bf16"]["enabled"] else "fp16" if config["fp16"]["enabled"] else "fp32"]
    for parameter in objective.parameters():  # PEFT makes adapters in fp32, and under ZeRO-3 nothing casts them.
        if parameter.requires_grad and not hasattr(parameter, "ds_id"):
            parameter.data = parameter.data.to(dtype)
    optimizer = adamw(objective.model, options, needs_guard=stage == 0 and dtype == DTYPES["fp32"])
    with contextlib.redirect_stdout(io.StringIO()):
        engine, *_ = deepspeed.initialize(
            model=objective,
            optimizer=optimizer,
            lr_scheduler=Scheduler(optimizer, schedule),
            config=copy.deepcopy(config),
        )
    if hasattr(engine.optimizer, "fp32_groups"):
        _undo_trial_step(engine.optimizer)
    if hasattr(engine.optimizer, "loss_scaler"):  # The loop stops a run that keeps overflowing, and says why.
        engine.optimizer.loss_scaler.raise_error_at_min_scale = False
    if stage == 3:
        for module, parameter in objective.borrowed_parameters():
            deepspeed.zero.register_external_parameter(module, parameter)
    return engine


def _undo_trial_step(wrapper: Any) -> None:
    """At stage 0 in 16 bits, DeepSpeed steps once on zero gradients. That advances Adam's clock and decays weights."""
    wrapper.optimizer.state.clear()
    for group, masters in zip(wrapper.fp16_groups, wrapper.fp32_groups, strict=True):
        for parameter, master in zip(group, masters, strict=True):
            master.data.copy_(parameter.data)
