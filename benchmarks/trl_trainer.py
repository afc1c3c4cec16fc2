"""TRL's and transformers' trainers on what the `trl sft` command cannot do. Takes its flags, and those of `Task`."""

import json
import time
from dataclasses import dataclass
from typing import Any

import peft
import torch
import transformers
import trl
from datasets import load_dataset


@dataclass
class Task:
    objective: str = "causal"
    train_type: str = "lora"
    trained_names: str = ""
    from_scratch: bool = False
    evaluate: bool = False
    compile_layers: bool = False
    dataset_name: str = ""


class TokenisedDPOTrainer(trl.DPOTrainer):
    def _prepare_dataset(self, dataset: Any, *_: Any, **__: Any) -> Any:
        return dataset


def train_only(model: Any, name_parts: str) -> None:
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(any(part in name for part in name_parts.split(",")))


def build_model(task: Task, settings: Any) -> Any:
    head = {"seq2seq": "Seq2SeqLM", "masked": "PreTraining"}.get(task.objective, "CausalLM")
    auto, name = getattr(transformers, f"AutoModelFor{head}"), settings.model_name_or_path
    loading = {
        "dtype": getattr(torch, settings.dtype or "float32"),
        "attn_implementation": settings.attn_implementation,
    }
    if task.from_scratch:
        return auto.from_config(transformers.AutoConfig.from_pretrained(name), **loading)
    if settings.load_in_4bit:
        loading["quantization_config"] = transformers.BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=loading["dtype"]
        )
    model = auto.from_pretrained(name, **loading)
    if task.train_type == "freeze":
        train_only(model, task.trained_names)
    elif task.train_type == "ptuning":
        return peft.get_peft_model(model, peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=16))
    elif task.train_type == "lora":
        kind = {"seq2seq": "SEQ_2_SEQ_LM", "masked": None}.get(task.objective, "CAUSAL_LM")
        return peft.get_peft_model(
            model, peft.LoraConfig(task_type=kind, r=16, lora_alpha=32, target_modules="all-linear")
        )
    return model


def main() -> None:
    objective = transformers.HfArgumentParser(Task).parse_known_args()[0].objective
    config = trl.DPOConfig if objective == "dpo" else trl.SFTConfig
    task, arguments, settings = trl.TrlParser((Task, config, trl.ModelConfig)).parse_args_and_config()
    model, tokenizer = (
        build_model(task, settings),
        transformers.AutoTokenizer.from_pretrained(settings.model_name_or_path),
    )
    rows = load_dataset(task.dataset_name, split="train")
    common = {"model": model, "args": arguments, "train_dataset": rows, "processing_class": tokenizer}
    if objective == "dpo":
        trainer = TokenisedDPOTrainer(**common)
    elif objective == "causal" and task.train_type != "ptuning":
        trainer = trl.SFTTrainer(**common, eval_dataset=rows)
    else:
        collator = transformers.DataCollatorForSeq2Seq(tokenizer, pad_to_multiple_of=arguments.pad_to_multiple_of)
        trainer = transformers.Trainer(**common, data_collator=collator)
        trainer.model_accepts_loss_kwargs = False  # These models take the step's label count, and ignore it.
    if task.evaluate:
        started = time.perf_counter()
        result = {"loss": trainer.evaluate()["eval_loss"], "seconds": time.perf_counter() - started}
        if trainer.is_world_process_zero():
            print(json.dumps(result))
    else:
        trainer.train()


if __name__ == "__main__":
    main()
