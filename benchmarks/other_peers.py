"""LLaMA-Factory and ms-swift. Each pins its own libraries, so each lives in its own virtual environment."""

import json
from pathlib import Path

from datasets import Dataset, DatasetDict
from trainers import TUNED_ALLOCATOR, Measurement, Workload, flags, measure, trainer_options
from transformers import AutoTokenizer


def _shared_options(work: Workload, steps: int, setting: dict[str, object]) -> dict[str, object]:
    """TRL's best setting, as far as these trainers have the same knobs."""
    options = trainer_options(work, steps, setting) | {"lora_rank": 16, "lora_alpha": 32, "lora_dropout": 0}
    return options | {"gradient_checkpointing": False, "disable_tqdm": True, "dataloader_num_workers": 0}


def _rows(work: Workload) -> list[dict[str, list[int]]]:
    return [json.loads(line) for line in work.rows.read_text().splitlines()]


def run_llamafactory(venv: Path, work: Workload, steps: int, setting: dict[str, object]) -> Measurement:
    stored = work.rows.parent.with_name("llamafactory")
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
        "finetuning_type": "lora" if work.options.tuning.train_type == "lora" else "full",
        "disable_gradient_checkpointing": True,
        "flash_attn": "disabled" if setting.get("attn_implementation") == "eager" else "auto",
    }
    return measure([str(venv / "bin/llamafactory-cli"), "train", *flags(**options)], TUNED_ALLOCATOR, work, steps)


def run_swift(venv: Path, work: Workload, steps: int, setting: dict[str, object]) -> Measurement:
    stored = work.rows.parent.with_name("swift.jsonl")
    decode = AutoTokenizer.from_pretrained(work.model).decode
    with stored.open("w") as file:
        for row in _rows(work):  # It takes only text. Its empty template adds nothing but the end token.
            split = row["labels"].count(-100)
            parts = {"user": row["input_ids"][:split], "assistant": row["input_ids"][split:-1]}
            file.write(
                json.dumps({"messages": [{"role": role, "content": decode(ids)} for role, ids in parts.items()]}) + "\n"
            )
    options = _shared_options(work, steps, setting) | {
        "model": work.model,
        "use_hf": True,
        "model_type": "llama",
        "template": "dummy",
        "dataset": stored,
        "dataset_shuffle": False,
        "train_dataloader_shuffle": False,
        "max_length": 4096,
        "tuner_type": "lora" if work.options.tuning.train_type == "lora" else "full",
        "torch_dtype": setting.get("dtype", "float32"),
        "attn_impl": setting.get("attn_implementation", "sdpa"),
    }
    return measure([str(venv / "bin/swift"), "sft", *flags(**options)], TUNED_ALLOCATOR, work, steps)


OTHER_PEERS = {"llamafactory": run_llamafactory, "swift": run_swift}
