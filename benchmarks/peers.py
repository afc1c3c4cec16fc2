"""The commands that give TRL, Unsloth, LLaMA-Factory and ms-swift the job that zerotune has.

A setting holds TRL's flags, which the others follow as far as they have the same knobs, and `processes`.
"""

import json
import socket
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from datasets import Dataset, DatasetDict
from trainers import HERE, TUNED_ALLOCATOR, Measurement, TrainerFailed, Workload, flags, measure
from transformers import AutoTokenizer

from zerotune.config.derived import DEFAULT_WARMUP_RATIO
from zerotune.config.values import comma_list

Setting = dict[str, Any]
# A program in the environment's bin folder with its first words, the module behind it, and their flags.
Command = tuple[list[str], str, Setting]


@dataclass(frozen=True)
class Peer:
    describe: Callable[[Workload, int, Setting], Command]
    venv: Path = Path(sys.prefix)  # Each pins its own libraries.

    def command(self, work: Workload, steps: int, setting: Setting) -> list[str]:
        (program, *words), module, options = self.describe(work, steps, setting)
        if (processes := setting.get("processes", 1)) == 1:
            return [str(self.venv / "bin" / program), *words, *flags(**options)]
        with socket.create_server(("127.0.0.1", 0)) as free:
            launch = flags(nproc_per_node=processes, master_addr="127.0.0.1", master_port=free.getsockname()[1])
        options |= {"ddp_backend": "gloo", "ddp_find_unused_parameters": False}
        start = ["--module", module] if module else words
        return [str(self.venv / "bin/python"), "-m", "torch.distributed.run", *launch, *start, *flags(**options)]

    def run(self, work: Workload, steps: int, setting: Setting) -> Measurement:
        """An empty `setting` leaves the peer at its defaults."""
        environment = TUNED_ALLOCATOR if setting else {}
        return measure(self.command(work, steps, setting), environment, work, steps, setting.get("processes", 1))


def _trainer_options(work: Workload, steps: int, setting: Setting) -> Setting:
    """What makes the job the same as zerotune's, for any trainer that is built on that of transformers."""
    rows_per_pass = setting.get("per_device_train_batch_size", min(8, work.batch_size))
    passes, left_over = divmod(work.batch_size, rows_per_pass * setting.get("processes", 1))
    if left_over:
        raise TrainerFailed("the step's rows cannot be divided so")
    return {
        "per_device_train_batch_size": rows_per_pass,
        "gradient_accumulation_steps": passes,
        "max_steps": steps,
        "learning_rate": work.options.optimizer.learning_rate,
        "lr_scheduler_type": "cosine",
        "warmup_steps": int(DEFAULT_WARMUP_RATIO * steps),
        "bf16": work.options.engine.precision == "bf16",
        "fp16": work.options.engine.precision == "fp16",
        "use_cpu": not work.on_gpu,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }


def _is_plain(work: Workload, *methods: str) -> bool:
    """Whether the job is next-token prediction on a pre-trained model in 16 or 32 bits, by one of `methods`."""
    options = work.options
    is_special = options.scratch.from_scratch or options.tuning.load_in_4bit or options.data.objective != "causal"
    return options.tuning.train_type in methods and not is_special


def _trl_options(work: Workload, steps: int, setting: Setting) -> Setting:
    options = _trainer_options(work, steps, setting) | {
        "model_name_or_path": work.model,
        "dataset_name": work.rows.parent,
        "max_length": 4096,
        "train_sampling_strategy": "sequential",
        "lora_r": 16,
        "lora_alpha": 32,
        "lora_dropout": 0,
    }
    return options | {name: value for name, value in setting.items() if name != "processes"}


def trl(work: Workload, steps: int, setting: Setting) -> Command:
    tuning, options = work.options.tuning, _trl_options(work, steps, setting)
    if _is_plain(work, "lora", "all") and "evaluate" not in setting:
        options |= {"use_peft": tuning.train_type == "lora", "lora_target_modules": "all-linear"}
        return ["trl", "sft", "--num_processes=1"], "trl.scripts.sft", options
    options |= {"objective": work.options.data.objective, "train_type": tuning.train_type}
    options |= {"trained_names": tuning.freeze_module_name, "load_in_4bit": tuning.load_in_4bit}
    options |= {"from_scratch": work.options.scratch.from_scratch}
    return ["python", str(HERE / "trl_trainer.py")], "", options


def unsloth(work: Workload, steps: int, setting: Setting) -> Command:
    if not _is_plain(work, "lora", "all", "freeze"):
        raise TrainerFailed("it is not set up for this job")
    tuning = work.options.tuning
    options = _trl_options(work, steps, setting)
    options["compile_layers"] = options.pop("torch_compile", False)  # It compiles in a way of its own.
    options |= {"train_type": tuning.train_type, "trained_names": tuning.freeze_module_name}
    return ["python", str(HERE / "unsloth_trainer.py")], "", options | {"gradient_checkpointing": False}


def _shared_options(work: Workload, steps: int, setting: Setting) -> Setting:
    options = _trainer_options(work, steps, setting) | {"lora_rank": 16, "lora_alpha": 32, "lora_dropout": 0}
    return options | {"gradient_checkpointing": False, "dataloader_num_workers": 0}


def _rows(work: Workload) -> list[dict[str, list[int]]]:
    return [json.loads(line) for line in work.rows.read_text().splitlines()]


def llamafactory(work: Workload, steps: int, setting: Setting) -> Command:
    if not _is_plain(work, "lora", "all", "freeze"):
        raise TrainerFailed("it is not set up for this job")
    stored, tuning = work.rows.parent.with_name("llamafactory"), work.options.tuning
    if not stored.exists():
        rows = [row | {"attention_mask": [1] * len(row["input_ids"])} for row in _rows(work)]
        DatasetDict(train=Dataset.from_list(rows)).save_to_disk(stored)
    options = _shared_options(work, steps, setting) | {
        "stage": "sft",
        "do_train": True,
        "model_name_or_path": work.model,
        "template": "default",
        "dataset": "unused",
        "tokenized_path": stored,
        "disable_shuffling": True,
        "finetuning_type": tuning.train_type.replace("all", "full"),
        "freeze_trainable_layers": len(comma_list(tuning.freeze_module_name)),  # the top ones
        "disable_gradient_checkpointing": True,
        "flash_attn": "disabled" if setting.get("attn_implementation") == "eager" else "auto",
    }
    return ["llamafactory-cli", "train"], "llamafactory.launcher", options


def swift(work: Workload, steps: int, setting: Setting) -> Command:
    if not _is_plain(work, "lora", "all"):
        raise TrainerFailed("it is not set up for this job")
    stored = work.rows.parent.with_name("swift.jsonl")
    decode = AutoTokenizer.from_pretrained(work.model).decode
    with stored.open("w") as file:
        for row in _rows(work):  # It takes only text. Its empty template adds nothing but the end token.
            split = row["labels"].count(-100)
            if -100 in row["labels"][split:]:
                raise TrainerFailed("it is not set up for rows of several turns")
            parts = {"user": row["input_ids"][:split], "assistant": row["input_ids"][split:-1]}
            messages = [{"role": role, "content": decode(ids)} for role, ids in parts.items()]
            file.write(json.dumps({"messages": messages}) + "\n")
    options = _shared_options(work, steps, setting) | {
        "model": work.model,
        "use_hf": True,
        "model_type": "llama",
        "template": "dummy",
        "dataset": stored,
        "dataset_shuffle": False,
        "train_dataloader_shuffle": False,
        "max_length": 4096,
        "tuner_type": work.options.tuning.train_type.replace("all", "full"),
        "torch_dtype": setting.get("dtype", "float32"),
        "attn_impl": setting.get("attn_implementation", "sdpa"),
    }
    return ["swift", "sft"], "swift.cli.sft", options
