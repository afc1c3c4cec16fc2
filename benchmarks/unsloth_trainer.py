"""Unsloth's model in TRL's trainer, as its guides have it. Takes the flags of `trl_trainer.py`."""

from unsloth import FastLanguageModel  # isort: skip - It must come first, to patch the others.

import os

import torch
import trl
from datasets import load_dataset
from trl_trainer import Task, train_only


def main() -> None:
    task, arguments, settings = trl.TrlParser((Task, trl.SFTConfig, trl.ModelConfig)).parse_args_and_config()
    os.environ["UNSLOTH_CPU_COMPILE"] = str(int(task.compile_layers))
    model, tokenizer = FastLanguageModel.from_pretrained(
        settings.model_name_or_path,
        max_seq_length=arguments.max_length,
        dtype=getattr(torch, settings.dtype or "float32"),
        load_in_4bit=False,
        full_finetuning=task.train_type != "lora",
        use_gradient_checkpointing=False,
        attn_implementation=settings.attn_implementation,
    )
    if task.train_type == "lora":
        model = FastLanguageModel.get_peft_model(
            model, r=settings.lora_r, lora_alpha=settings.lora_alpha, use_gradient_checkpointing=False
        )
    elif task.train_type == "freeze":
        train_only(model, task.trained_names)
    rows = load_dataset(task.dataset_name, split="train")
    trainer = trl.SFTTrainer(model=model, args=arguments, train_dataset=rows, processing_class=tokenizer)
    trainer.train()
    trainer.accelerator.wait_for_everyone()
    os._exit(0)  # Two processes sometimes abort on the usual way out.


if __name__ == "__main__":
    main()
