"""What becomes of each key in a user's DeepSpeed file. A key that is not listed here is refused.

Keys are dotted paths. An entry for a section covers the keys in it that have no entry of their own.
"""

from dataclasses import dataclass
from typing import Any


def _within(section: str, names: str) -> list[str]:
    return [f"{section}.{name}" for name in names.split()]


@dataclass(frozen=True)
class Rule:
    reason: str
    allowed: tuple[Any, ...] = (False,)  # values that ask for nothing; False also stands for 0


# Turned into options, which flags beat.
READ = {
    "train_batch_size",
    "train_micro_batch_size_per_gpu",
    "gradient_accumulation_steps",
    "gradient_clipping",
    "bf16.enabled",
    "fp16.enabled",
    "optimizer.type",
    "scheduler.type",
    *_within("optimizer.params", "lr betas eps weight_decay"),
    *_within("scheduler.params", "warmup_min_lr warmup_max_lr warmup_num_steps warmup_type total_num_steps"),
    *_within("scheduler.params", "warmup_min_ratio cos_min_ratio"),
    *_within("zero_optimization", "stage offload_optimizer.device offload_param.device"),
}

# Handed to DeepSpeed. A property test draws every one, and compares the update and a resume with the plain loop.
PASSED = {
    "communication_data_type",
    *_within("fp16", "loss_scale initial_scale_power loss_scale_window hysteresis consecutive_hysteresis"),
    "fp16.min_loss_scale",
    *_within("zero_optimization", "contiguous_gradients reduce_scatter reduce_bucket_size overlap_comm"),
    *_within("zero_optimization", "use_multi_rank_bucket_allreduce allgather_partitions allgather_bucket_size"),
    *_within("zero_optimization", "round_robin_gradients parameter_alignment retain_gpu_grad_partition_until_step"),
    *_within("zero_optimization", "offload_optimizer.pin_memory offload_param.pin_memory sub_group_size"),
    *_within("zero_optimization", "prefetch_bucket_size max_live_parameters max_reuse_distance"),
    *_within("zero_optimization", "param_persistence_threshold model_persistence_threshold"),
    *_within("zero_optimization", "allgather_sequential use_all_reduce_for_fetch_params memory_efficient_linear"),
}

# Left out in silence: they set parts of DeepSpeed that a run never uses.
HARMLESS = {
    # Its log, data loader, checkpoints and own recomputation
    *("steps_per_print", "dump_state", "log_level", "timers", "vocabulary_size", "dataloader_drop_last"),
    *("checkpoint", "datastates_ckpt", "activation_checkpointing"),
    *_within("zero_optimization", "load_from_fp32_weights elastic_checkpoint pipeline_loading_checkpoint"),
    *_within("zero_optimization", "gather_16bit_weights_on_model_save stage3_gather_fp16_weights_on_model_save"),
    *_within("zero_optimization", "log_trace_cache_warnings enable_sanity_checks override_module_apply"),
    # Its choice among implementations of AdamW
    *("zero_allow_untested_optimizer", "zero_force_ds_cpu_optimizer", "optimizer.legacy_fusion"),
    *_within("optimizer.params", "torch_adam fused foreach set_grad_none fp32_optimizer_states"),
    # Settings of features that are off
    *("pipeline", "aio", "disable_allgather", "managed_gradient_accumulation", "data_parallel_size"),
    *("seq_parallel_communication_data_type", "use_data_before_expert_parallelism"),
    *("fp16.auto_cast", "bf16.immediate_grad_update"),
    *_within("zero_optimization", "cpu_offload_use_pin_memory save_muon_momentum_buffer_in_memory legacy_stage1"),
    *_within("zero_optimization.offload_param", "nvme_path buffer_count buffer_size max_in_cpu"),
    *_within("zero_optimization.offload_optimizer", "nvme_path buffer_count pipeline_read pipeline_write"),
    *_within("zero_optimization.offload_optimizer", "fast_init cpuadam_cores_perc"),
    # Sections that do nothing without their switch, which is listed below
    *("tensorboard", "csv_monitor", "wandb", "comet", "flops_profiler", "comms_logger"),
    *("tensor_parallel", "expert_parallel", "compile", "hybrid_engine", "autotuning", "data_efficiency"),
    *("torch_autocast", "amp"),
}

OWN_LOGS = Rule("zerotune writes its own logs, in --output_dir")
WHOLE_MODULES = Rule("ZeRO-3 fetches each module's weights as that module runs", (0, []))
ALL_OFFLOADED = "torch's AdamW steps the whole offloaded optimizer"
MEAN_GRADIENT = "zerotune scales the gradient itself"

# Left out, with a line that says so. They change only speed, logs or rounding.
OVERRIDDEN = {
    **{f"{name}.enabled": OWN_LOGS for name in ("tensorboard", "csv_monitor", "wandb", "comet")},
    "flops_profiler.enabled": OWN_LOGS,
    "comms_logger.enabled": OWN_LOGS,
    "wall_clock_breakdown": OWN_LOGS,
    "memory_breakdown": OWN_LOGS,
    "prescale_gradients": Rule(MEAN_GRADIENT),
    "gradient_predivide_factor": Rule(MEAN_GRADIENT, (1,)),
    "disable_python_gc": Rule("a long run needs Python's garbage collector"),
    "bf16.check_grad_overflow": Rule("a gradient that is not finite must not reach the weights", (True,)),
    "data_types.grad_accum_dtype": Rule("gradients sum in fp32 wherever 16 bits would drift", ("fp32",)),
    "zero_optimization.compute_grad_norm": Rule("the gradient's norm is logged", (True,)),
    "zero_optimization.ignore_unused_parameters": Rule("a pack need not use every weight", (True,)),
    "zero_optimization.zero_hpz_partition_size": Rule("weights are sharded once, over all ranks", (0, 1)),
    "zero_optimization.leaf_module": WHOLE_MODULES,
    "zero_optimization.module_granularity_threshold": WHOLE_MODULES,
    "zero_optimization.offload_optimizer.ratio": Rule(ALL_OFFLOADED, (1,)),
    "zero_optimization.offload_optimizer.super_offload": Rule(ALL_OFFLOADED),
}

SPLITS_MODEL = Rule("zerotune divides a model only with ZeRO", (0, 1))
OTHER_UPDATE = Rule("the update would not be AdamW's on the exact gradient")
NOT_TRUE_ADAMW = Rule(OTHER_UPDATE.reason, (True,))
SET_BY_PRECISION = Rule("--precision sets the type that a run computes in")
OWN_LOOP = Rule("it does not work with zerotune's training loop")

REFUSED = {
    "tensor_parallel.autotp_size": SPLITS_MODEL,
    "tensor_parallel.tp.tp_size": SPLITS_MODEL,
    "expert_parallel.enabled": SPLITS_MODEL,
    "sequence_parallel_size": SPLITS_MODEL,
    "compile.deepcompile": OWN_LOOP,
    "hybrid_engine.enabled": OWN_LOOP,
    "autotuning.enabled": OWN_LOOP,
    "data_efficiency.enabled": OWN_LOOP,
    "deterministic_mode": OWN_LOOP,
    "zero_optimization.reflow": OWN_LOOP,
    "scheduler.params.last_batch_iteration": Rule("a schedule starts at its first step", (-1,)),
    "gradient_allreduce_op": Rule(OTHER_UPDATE.reason, ("mean",)),
    "optimizer.params.adam_w_mode": NOT_TRUE_ADAMW,
    "optimizer.params.bias_correction": NOT_TRUE_ADAMW,
    **dict.fromkeys(_within("optimizer.params", "amsgrad maximize max_grad_norm"), OTHER_UPDATE),
    **dict.fromkeys(("quantization", "weight_quantization", "hifloat8", "zero_optimization.zenflow"), OTHER_UPDATE),
    **dict.fromkeys(_within("zero_optimization", "zero_quantized_weights zero_quantized_gradients"), OTHER_UPDATE),
    "zero_optimization.zero_quantized_nontrainable_weights": OTHER_UPDATE,
    **dict.fromkeys(
        ("fp16.fp16_master_weights_and_grads", "bf16.bf16_master_weights_and_grads", "bf16.bf16_optimizer_states"),
        Rule("the optimizer and its saves are in fp32"),
    ),
    "torch_autocast.enabled": SET_BY_PRECISION,
    "amp.enabled": SET_BY_PRECISION,
    **dict.fromkeys(_within("data_types", "param_dtype buffer_dtype keep_in_fp32_modules"), SET_BY_PRECISION),
}

KNOWN = READ | PASSED | HARMLESS | OVERRIDDEN.keys() | REFUSED.keys()

# DeepSpeed's second names. It takes each of these keys with or without `stage3_`.
OTHER_SPELLINGS = {"bfloat16": "bf16"} | {
    f"zero_optimization.stage3_{name}": f"zero_optimization.{name}"
    for name in (
        *("prefetch_bucket_size", "max_live_parameters", "max_reuse_distance", "module_granularity_threshold"),
        *("param_persistence_threshold", "model_persistence_threshold", "gather_16bit_weights_on_model_save"),
        *("allgather_sequential", "use_all_reduce_for_fetch_params"),
    )
}
# Its older way to say that a device is "cpu".
OFFLOAD_SWITCHES = {
    "zero_optimization.cpu_offload": "zero_optimization.offload_optimizer.device",
    "zero_optimization.cpu_offload_param": "zero_optimization.offload_param.device",
}


def entry_for(key: str) -> str | None:
    """The key itself if it is listed, or else the innermost listed section around it."""
    while key and key not in KNOWN:
        key = key.rpartition(".")[0]
    return key or None


def is_section(key: str) -> bool:
    return any(known.startswith(f"{key}.") for known in KNOWN)
