"""Builds the config that DeepSpeed is given."""

from collections.abc import Callable
from typing import Any

from zerotune.config.ds_file import DsFile
from zerotune.config.options import EngineOptions

BUCKET_ELEMENTS = 50_000_000
LIVE_ELEMENTS = 1_000_000_000  # that ZeRO-3 may keep whole between their uses
# A sum in 16 bits loses a little with each term, and soon whole terms. Up to this many, the loss is under 0.5%.
MOST_16_BIT_TERMS = 32


def ds_config(
    file: DsFile,
    engine: EngineOptions,
    *,
    max_grad_norm: float,
    trainable: int,
    on_gpu: bool,
    rank_count: int,
    sums_in_fp32: bool,
    say: Callable[[str], None],
) -> dict[str, Any]:
    """`engine` has its stage and precision chosen; `trainable` counts parameters."""
    stage = engine.zero_stage or 0
    defaults: dict[str, Any] = {
        "zero_optimization.reduce_bucket_size": min(max(1, trainable), BUCKET_ELEMENTS),
        "zero_optimization.overlap_comm": on_gpu and stage >= 2,
        # Halve the scale at the first overflow: the step is tried again at once.
        "fp16.initial_scale_power": 16,
        "fp16.hysteresis": 1,
        "fp16.loss_scale_window": 200,
        "fp16.min_loss_scale": 1,
    }
    if stage == 3:
        defaults["zero_optimization.prefetch_bucket_size"] = BUCKET_ELEMENTS
        defaults["zero_optimization.max_live_parameters"] = LIVE_ELEMENTS
        defaults["zero_optimization.param_persistence_threshold"] = 100_000
    if rank_count > MOST_16_BIT_TERMS:
        defaults["communication_data_type"] = "fp32"
    required = {
        # A step has as many backward passes as it has packs, and scales its own loss.
        "managed_gradient_accumulation": False,
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": 1,
        "gradient_clipping": max_grad_norm,
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
        "timers.throughput.enabled": False,  # It waits for the GPU before every pack.
        "zero_optimization.stage": stage,
        # DeepSpeed's list dates from when each expert was a module. Its hook on them reduces at every backward pass,
        # the self-check's too.
        "zero_optimization.leaf_module.classes": [],
        "bf16.enabled": engine.precision == "bf16",
        "bf16.check_grad_overflow": True,
        "fp16.enabled": engine.precision == "fp16",
    }
    if sums_in_fp32 and stage >= 2:  # Lower stages leave the sum to us: see engine/gradient_sums.py.
        required["data_types.grad_accum_dtype"] = "fp32"
    settings = defaults | file.passed | required

    for what, least_stage in (("optimizer", 1), ("param", 3)):
        section = f"zero_optimization.offload_{what}"
        pinned = settings.pop(f"{section}.pin_memory", on_gpu)
        # A file that offloads says what; --offload alone offloads all that the stage can.
        is_wanted = file.get(f"{section}.device") == "cpu" or not file.offloads
        if engine.offload and stage >= least_stage and is_wanted:
            settings |= {f"{section}.device": "cpu", f"{section}.pin_memory": pinned}
    if stage < 2 and settings["zero_optimization.overlap_comm"]:
        say(f"overlap_comm in {file.name} is not followed: stage {stage} reduces gradients only once a step.")
        settings["zero_optimization.overlap_comm"] = False
    if str(settings.get("communication_data_type", "fp32")).lower() not in ("fp32", engine.precision):
        say(f"communication_data_type in {file.name} is not followed: it would round {engine.precision} gradients.")
        settings["communication_data_type"] = "fp32"
    return _nested(settings)


def _nested(settings: dict[str, Any]) -> dict[str, Any]:
    config: dict[str, Any] = {}
    for key, value in settings.items():
        *path, name = key.split(".")
        section = config
        for part in path:
            section = section.setdefault(part, {})
        section[name] = value
    return config
