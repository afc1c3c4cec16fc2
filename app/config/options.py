"""Every option, with its type, default, limits and help line. None means "work it out"."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from zerotune.config.data_options import DATA_ALTERNATIVES, BatchOptions, DataOptions, Mode
from zerotune.config.declaration import Duration, option

Precision = Literal["bf16", "fp16", "fp32"]
ScheduleType = Literal["constant", "linear", "cosine", "cosine_with_restarts", "polynomial", "warmup_decay"]

Metric = Literal["exact_match", "bleu", "chrf", "rouge", "f1"]

DEFAULT_LEARNING_RATES = {
    "lora": 2e-4,
    "freeze": 5e-5,
    "all": 2e-5,
    "ptuning": 1e-2,
    "prefix_projection": 2e-4,
    "from_scratch": 3e-4,
}


@dataclass(frozen=True)
class ModelOptions:
    """Model"""

    model_name_or_path: str = option("", "A hub name, a folder, or an output of zerotune.", required=True)
    base_model: str | None = option(None, "Where an adapter's base is now, if it has moved.")
    trust_remote_code: bool = option(False, "Run code that comes with the model.")


@dataclass(frozen=True)
class ScratchOptions:
    """Training from scratch"""

    from_scratch: bool = option(False, "Build the model with random weights; model_name_or_path names its config.")
    tokenizer_name: str | None = option(None, "The new model's tokenizer. Default: the one beside its config.")
    vocab_file: Path | None = option(None, "A WordPiece vocabulary, a token a line, as the new model's tokenizer.")


@dataclass(frozen=True)
class ObjectiveOptions:
    """Objectives"""

    dpo_beta: float = option(0.1, "How tightly preference tuning holds the model to its reference.", above=0)
    mask_probability: float = option(0.15, "The share of tokens that a masked model predicts.", above=0, below=1)
    disable_nsp: bool = option(False, "Train a masked model without next-sentence prediction.")


@dataclass(frozen=True)
class TuningOptions:
    """Tuning"""

    train_type: Literal["lora", "freeze", "ptuning", "all"] = option(
        "lora", "Train an adapter, some layers, a prefix in every layer, or all weights."
    )
    lora_dim: int = option(16, "The adapter's rank.", at_least=1)
    lora_alpha: float = option(32.0, "The adapter's output is scaled by lora_alpha / lora_dim.", above=0)
    lora_dropout: float = option(0.0, "Dropout on the adapter's input.", at_least=0, below=1)
    lora_module_name: str | None = option(
        None, "Comma list of modules to adapt. Default: all linear layers but the head.", commas=True
    )
    freeze_module_name: str | None = option(
        None, "Comma list of name parts that stay trainable under freeze. Default: the top two layers.", commas=True
    )
    pre_seq_len: int = option(16, "The length of the ptuning prefix.", at_least=1)
    prefix_projection: bool = option(False, "Compute the ptuning prefix through two layers while training.")
    load_in_4bit: bool = option(False, "Keep the base of a LoRA in 4 bits. Needs bitsandbytes.")


@dataclass(frozen=True)
class OptimizerOptions:
    """Optimizer (AdamW)"""

    learning_rate: float = option(
        None,
        "The peak learning rate. Default: "
        + ", ".join(f"{rate:.0e} for {method}" for method, rate in DEFAULT_LEARNING_RATES.items())
        + ".",
        at_least=0,
    )
    weight_decay: float = option(0.0, "Decoupled weight decay, not on biases and norms.", at_least=0)
    adam_beta1: float = option(0.9, "Decay of the gradient's running mean.", at_least=0, below=1)
    adam_beta2: float = option(0.999, "Decay of the squared gradient's running mean.", at_least=0, below=1)
    adam_epsilon: float = option(1e-8, "Added to Adam's denominator.", above=0)
    max_grad_norm: float = option(1.0, "Clip the gradient to this norm; 0 does not clip.", at_least=0)
    layer_decay: float = option(
        1.0, "Scale the learning rate by this for each layer below the top.", above=0, at_most=1
    )


@dataclass(frozen=True)
class ScheduleOptions:
    """Learning-rate schedule"""

    lr_scheduler_type: ScheduleType = option("cosine", "The schedule after warm-up.")
    warmup_ratio: float | None = option(None, "The share of steps that warm up. Default: 0.03.", at_least=0, at_most=1)
    warmup_steps: int | None = option(None, "The steps that warm up; beats warmup_ratio.", at_least=0)
    warmup_type: Literal["linear", "log"] = option("linear", "The warm-up's shape; log is DeepSpeed's.")
    warmup_lr_init: float = option(0.0, "The learning rate at which warm-up starts.", at_least=0)
    lr_end: float | None = option(None, "The final learning rate. Default: 0, or 1e-7 if polynomial.", at_least=0)
    num_cycles: float | None = option(None, "Cycles of a cosine. Default: 0.5, or 1 with restarts.", above=0)
    power: float = option(1.0, "The exponent of polynomial and warmup_decay.", above=0)
    decay_steps: int | None = option(None, "The step at which decay ends. Default: the run's steps.", at_least=1)
    use_cosine: bool = option(False, "Make warmup_decay follow a cosine.")


@dataclass(frozen=True)
class EngineOptions:
    """Engine"""

    zero_stage: int | None = option(None, "ZeRO stage 0 to 3. Default: the fastest that fits.", at_least=0, at_most=3)
    offload: bool = option(False, "Keep the optimizer, and at stage 3 the weights too, in host memory.")
    ds_file: str | None = option(None, "A DeepSpeed config file, or the name of a preset.")
    precision: Literal["auto", "bf16", "fp16", "fp32"] = option("auto", "auto picks what the hardware does fast.")
    gradient_checkpointing: bool | None = option(
        None, "Recompute activations in all layers, or in none. Default: only as needed to fit."
    )
    recompute_granularity: Literal["full", "full_attn", "core_attn"] = option(
        "full", "What a layer recomputes: all of it, its attention module, or only scores, softmax and weighted sum."
    )
    attention_softmax_fp32: bool = option(True, "Off lets unfused attention take its softmax in 16 bits.")
    pack_tokens: int | None = option(None, "Tokens per forward pass. Default: from the memory at hand.", at_least=1)


@dataclass(frozen=True)
class OutputOptions:
    """Output"""

    output_dir: Path | None = option(None, "Where the run writes. Required for training.")
    show_loss_step: int = option(10, "Print a line every this many steps.", at_least=1)
    save_dtype: Precision | None = option(None, "The type of saved weights. Default: the training precision.")
    save_model_step: int | None = option(None, "Save every this many steps, besides at each epoch's end.", at_least=1)
    save_total_limit: int | None = option(
        None,
        "Keep only the newest this many saves, and the best. Default: those of save_model_step, and of five epochs.",
        at_least=1,
    )
    time_limit: Duration | None = option(
        None, "Save and stop within this time: seconds, or 90m, 4h, 2d, or [D-]HH:MM:SS."
    )
    log_summaries: bool = option(False, "Add norms of weights and gradients to TensorBoard, in total and per layer.")


@dataclass(frozen=True)
class EvaluationOptions:
    """Evaluation"""

    eval_steps: int | None = option(None, "Evaluate every this many steps. Default: each epoch.", at_least=1)
    eval_iters: int | None = option(None, "Batches read from each evaluation set. Default: all.", at_least=1)
    test_iters: int | None = option(None, "Batches read from each test set. Default: all.", at_least=1)
    eval_metrics: tuple[Metric, ...] = option((), "Scores of generated answers.", commas=True)
    max_new_tokens: int | None = option(
        None, "Most tokens in a generated answer. Default: half as many again as the longest reference.", at_least=1
    )
    best_metric: str | None = option(
        None, "Keep and mark the best save by this score: a mean over the sets, or one set's as SET/SCORE."
    )
    early_stopping_patience: int | None = option(
        None, "Finish after this many evaluations in a row without a better best_metric, or loss.", at_least=1
    )


@dataclass(frozen=True)
class RunOptions:
    model: ModelOptions
    scratch: ScratchOptions
    objectives: ObjectiveOptions
    tuning: TuningOptions
    data: DataOptions
    batch: BatchOptions
    optimizer: OptimizerOptions
    schedule: ScheduleOptions
    engine: EngineOptions
    output: OutputOptions
    evaluation: EvaluationOptions


@dataclass(frozen=True)
class InspectOptions:
    """Inspection"""

    rows: int | None = option(None, "How many rows to show. Default: 3, or all with --json.", at_least=1)
    json: bool = option(False, "Print a JSON line per sequence, with input_ids and labels.")


@dataclass(frozen=True)
class PlanOptions:
    """Planning"""

    gpus: int | None = option(None, "Plan for this many GPUs. Default: this machine.", at_least=1)
    gpu_memory: float | None = option(None, "Each GPU's memory, in GB as its maker counts them.", above=0)
    json: bool = option(False, "Print one JSON object.")


@dataclass(frozen=True)
class EvalOptions:
    """Scoring"""

    reference_model: str | None = option(None, "Where the model that preference tuning began with is, if it has moved.")
    json: bool = option(False, "Print a JSON line per set.")


@dataclass(frozen=True)
class ExportOptions:
    """Export"""

    output_dir: Path = option(None, "A new folder for the model.", required=True)
    save_dtype: Precision | None = option(None, "Default: the base's type if that has 16 bits, else bf16.")
    layout: Literal["native", "original"] = option(
        "native", "For ChatGLM: what plain transformers loads, or the published names and files."
    )


@dataclass(frozen=True)
class GenerateOptions:
    """Generation"""

    prompt: str | None = option(None, "The text to answer. With neither this nor input_path, a chat starts.")
    input_path: Path | None = option(None, "A file of rows to answer. Prints each as a JSON line with its prediction.")
    prompt_format: str | None = option(None, "With input_path: builds the prompt from columns, as in training.")
    ignore_columns: tuple[str, ...] = option((), "With input_path: columns to leave out of the prompt.", commas=True)
    prompt_key: str | None = option(None, "The column that holds the prompt, if it has no usual name.")
    encoding: str = option("utf-8", "The text encoding of input_path.")
    batch_size: int = option(32, "Rows that are answered at once.", at_least=1)
    system_prompt: str | None = option(None, "Default: the system prompt that training used.")
    mode: Mode = option("auto", "How the prompt becomes tokens. auto: as in training.")
    max_new_tokens: int = option(256, "Most tokens in an answer.", at_least=1)
    temperature: float = option(0.0, "Sample at this temperature; 0 takes the likeliest token.", at_least=0)
    seed: int = option(1234, "Seeds the sampling.", at_least=0, below=2**63)
    precision: Literal["auto", "bf16", "fp16", "fp32"] = option("auto", "auto picks what the hardware does fast.")


ALTERNATIVES = (*DATA_ALTERNATIVES, ({"warmup_ratio"}, {"warmup_steps"}))
