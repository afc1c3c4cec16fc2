"""Hands the model to DeepSpeed."""

import contextlib
import copy
import io
from typing import Any

import deepspeed
from deepspeed.runtime.config import DeepSpeedConfig

from zerotune import ranks
from zerotune.config.options import OptimizerOptions
from zerotune.engine.fragments import unsharded_masters
from zerotune.engine.optimizer import Scheduler, adamw
from zerotune.errors import UserError
from zerotune.objectives.base import Objective
from zerotune.schedules import Schedule


def connect() -> None:
    ranks.connect()
    if deepspeed.comm.is_initialized():
        return
    # On a CPU DeepSpeed would spend half a minute compiling an all-reduce that only inference uses.
    deepspeed.ops.__compatible_ops__ = {"deepspeed_shm_comm": False}
    deepspeed.init_distributed(verbose=False)


def check_config(config: dict[str, Any], file: str | None) -> None:
    try:
        zero = DeepSpeedConfig(copy.deepcopy(config)).zero_config
    except Exception as error:  # DeepSpeed raises assertions and pydantic errors, among others.
        cause = " ".join(str(error).partition("[type=")[0].split())
        raise UserError(f"DeepSpeed refuses the settings of --ds_file {file}: {cause}") from None
    if zero.allgather_bucket_size < 2 or zero.allgather_bucket_size % 2:  # DeepSpeed finds out only later.
        raise UserError(f"--ds_file {file}: zero_optimization.allgather_bucket_size must be even, and above 0.")


def start_engine(objective: Objective, config: dict[str, Any], options: OptimizerOptions, schedule: Schedule) -> Any:
    stage = config["zero_optimization"]["stage"]
    is_fp32 = not (config["bf16"]["enabled"] or config["fp16"]["enabled"])
    optimizer = adamw(objective.model, options, needs_guard=stage == 0 and is_fp32)
    engine = initialize(objective, config, optimizer=optimizer, lr_scheduler=Scheduler(optimizer, schedule))
    if stage == 0 and ranks.count() == 1:
        engine.enable_backward_allreduce = False
    # At stage 0 in 16 bits, DeepSpeed has stepped once on zero gradients. That moved Adam's clock and decayed weights.
    for parameter, master in unsharded_masters(engine).items():
        optimizer.state.pop(master, None)
        master.data.copy_(parameter.data)
    if hasattr(engine.optimizer, "loss_scaler"):  # The loop stops a run that keeps overflowing, and says why.
        engine.optimizer.loss_scaler.raise_error_at_min_scale = False
    if config["fp16"]["enabled"]:
        _raise_loss_scale_after_the_update(engine.optimizer)
    return engine


def _raise_loss_scale_after_the_update(optimizer: Any) -> None:
    """DeepSpeed doubles the scale before it divides the gradient by it, which halves that step's gradient."""
    update_scale, step = optimizer._update_scale, optimizer.step

    def lower_scale(overflow: bool) -> None:
        if overflow:
            update_scale(True)

    def step_and_raise_scale() -> None:
        step()
        if not optimizer.overflow:
            update_scale(False)

    optimizer._update_scale, optimizer.step = lower_scale, step_and_raise_scale


def initialize(objective: Objective, config: dict[str, Any], **training: Any) -> Any:
    with contextlib.redirect_stdout(io.StringIO()):
        engine, *_ = deepspeed.initialize(model=objective, config=copy.deepcopy(config), **training)
    if config["zero_optimization"]["stage"] == 3:
        for module, parameter in objective.borrowed_parameters():
            deepspeed.zero.register_external_parameter(module, parameter)
    return engine
