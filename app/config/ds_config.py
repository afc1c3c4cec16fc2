"""Builds the config that DeepSpeed is given."""

from collections.abc import Callable
from typing import Any

from zerotune.config.ds_file import AUTO, DsFile
from zerotune.config.options import EngineOptions

# These reach DeepSpeed as objects, or come from the flags.
REPLACED_KEYS = {"optimizer", "scheduler", "train_batch_size", "steps_per_print"}
BUCKET_ELEMENTS = 50_000_000
LIVE_ELEMENTS = 1_000_000_000  # that ZeRO-3 may keep whole between their uses


def ds_config(
    file: DsFile, engine: EngineOptions, max_grad_norm: float, trainable: int, on_gpu: bool, say: Callable[[str], None]
) -> dict[str, Any]:
    """`engine` has its stage and precision chosen; `trainable` counts parameters."""
    stage = engine.zero_stage or 0
    defaults: dict[str, Any] = {
        "zero_optimization": {
            "reduce_bucket_size": min(max(1, trainable), BUCKET_ELEMENTS),
            "overlap_comm": on_gpu and stage >= 2,
        },
        "timers": {"throughput": {"enabled": False}},  # It waits for the GPU before every pack.
        # Halve the scale at the first overflow: the step is tried again at once.
        "fp16": {"initial_scale_power": 16, "hysteresis": 1, "loss_scale_window": 200, "min_loss_scale": 1},
    }
    if stage == 3:
        defaults["zero_optimization"] |= {
            "stage3_prefetch_bucket_size": BUCKET_ELEMENTS,
            "stage3_max_live_parameters": LIVE_ELEMENTS,
            "stage3_param_persistence_threshold": 100_000,
        }
    stated = _without_auto({key: value for key, value in file.content.items() if key not in REPLACED_KEYS})
    required = {
        # A step has as many backward passes as it has packs, and scales its own loss.
        "managed_gradient_accumulation": False,
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": 1,
        "gradient_clipping": max_grad_norm,
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
        "zero_optimization": {"stage": stage},
        "bf16": {"enabled": engine.precision == "bf16", "check_grad_overflow": True},
        "fp16": {"enabled": engine.precision == "fp16"},
    }
    config = _merged(_merged(defaults, stated), required)

    zero = config["zero_optimization"]
    for key, least_stage in (("offload_optimizer", 1), ("offload_param", 3)):
        section = {"pin_memory": on_gpu} | (zero.pop(key, None) or {})
        if not file.offloads:
            section["device"] = "cpu"
        if engine.offload and stage >= least_stage and section.get("device", "none") != "none":
            zero[key] = section
    if stage < 2 and zero["overlap_comm"]:
        say(f"overlap_comm in {file.name} is switched off: stage {stage} reduces gradients only once a step.")
        zero["overlap_comm"] = False
    return config


def _without_auto(section: dict[str, Any]) -> dict[str, Any]:
    return {
        key: _without_auto(value) if isinstance(value, dict) else value
        for key, value in section.items()
        if value != AUTO
    }


def _merged(lower: dict[str, Any], upper: dict[str, Any]) -> dict[str, Any]:
    merged = lower | upper
    for key in lower.keys() & upper.keys():
        if isinstance(lower[key], dict) and isinstance(upper[key], dict):
            merged[key] = _merged(lower[key], upper[key])
    return merged
