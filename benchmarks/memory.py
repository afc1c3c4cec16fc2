"""The peak memory that `zerotune plan` predicts against that of a real run, for several shapes with random weights."""

import json
import random
import subprocess
import tempfile
from pathlib import Path

import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from trainers import COMMANDS, flags
from transformers import AutoConfig, AutoModelForCausalLM

GATED = {"num_attention_heads": 16, "num_key_value_heads": 4}
SHAPES = {
    "llama, deep": GATED
    | {"hidden_size": 512, "intermediate_size": 1536, "num_hidden_layers": 24, "vocab_size": 32000},
    "qwen2, wide": GATED
    | {"hidden_size": 2048, "intermediate_size": 5632, "num_hidden_layers": 4, "vocab_size": 16000},
    "gpt2": {"n_embd": 768, "n_layer": 12, "n_head": 12},
}
ROW_TOKENS, ROWS = 500, 4


def compare(model: Path, rows: Path, **options: object) -> str:
    with tempfile.TemporaryDirectory() as output:
        argv = flags(
            model_name_or_path=model, train_path=rows, output_dir=output, global_batch_size=ROWS, max_steps=3, **options
        )
        plan = subprocess.run([COMMANDS / "zerotune", "plan", "--json", *argv], capture_output=True, check=True)
        subprocess.run([COMMANDS / "zerotune", "train", *argv], capture_output=True, check=True)
        measured = EventAccumulator(f"{output}/tensorboard").Reload().Scalars("speed/peak_memory_gb")[-1].value
    predicted = json.loads(plan.stdout)["choice"]["device_bytes"] / 2**30
    return f"{predicted:.2f} | {measured:.2f} | {predicted / measured - 1:+.0%}"


def main() -> None:
    print("| Shape | Tuning | Recomputed | Predicted GB | Measured GB | Error |\n" + "| --- " * 6 + "|")
    for name, sizes in SHAPES.items():
        with tempfile.TemporaryDirectory() as folder:
            model, rows = Path(folder, "model"), Path(folder, "rows.jsonl")
            config = AutoConfig.for_model(name.partition(",")[0], **sizes)
            AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(model)
            lines = (json.dumps({"input_ids": random.choices(range(9999), k=ROW_TOKENS)}) for _ in range(3 * ROWS))
            rows.write_text("\n".join(lines))
            for method, recompute in (("lora", False), ("lora", True), ("all", False)):
                figures = compare(model, rows, train_type=method, gradient_checkpointing=recompute)
                print(f"| {name} | {method} | {'yes' if recompute else 'no'} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
