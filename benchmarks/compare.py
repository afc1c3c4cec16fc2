"""zerotune against TRL on the same batches, model and precision. See docs/speed.md."""

import argparse
import json
import random
import statistics
import subprocess
import tempfile
from pathlib import Path

import torch
from trainers import COMMANDS, Measurement, TrainerFailed, Workload, flags, run_trl, run_zerotune

SEARCH_STEPS = 2


def choices(work: Workload) -> list[dict[str, object]]:
    """Changes that may speed TRL up. Each is tried on top of the best setting so far."""
    # Fewer distinct shapes let the matrix library reuse its kernels.
    changes: list[dict[str, object]] = [{"attn_implementation": "eager"}, {"pad_to_multiple_of": 32}]
    if work.precision == "bf16":
        changes.append({"bf16": False})  # 16-bit weights need no autocast.
    sizes = (4, work.batch_size) if work.on_gpu else (2,)
    changes += [{"per_device_train_batch_size": size} for size in sizes if work.batch_size % size == 0]
    if work.on_gpu:
        flat = {"padding_free": True, "max_length": "none", "per_device_train_batch_size": work.batch_size}
        changes += [flat | {"attn_implementation": name} for name in ("flex_attention", "flash_attention_2")]
        changes += [{"use_liger_kernel": True}, {"torch_compile": True}]
    return changes


def find_best_setting(work: Workload) -> dict[str, object]:
    best: dict[str, object] = {"activation_checkpointing": False, "per_device_train_batch_size": 1}
    if work.precision == "bf16":
        best["dtype"] = "bfloat16"
    fastest = 0.0
    for change in [{}, *choices(work)]:
        try:
            speed = run_trl(work, SEARCH_STEPS, best | change).tokens_per_second
        except TrainerFailed as failure:
            print(f"TRL with {best | change} does not run here: {str(failure).splitlines()[-1]}", flush=True)
            continue
        print(f"TRL with {best | change}: {speed:.0f} tokens/s", flush=True)
        if speed > fastest:
            best, fastest = best | change, speed
    return best


def write_rows(arguments: argparse.Namespace, extra: list[str], path: Path) -> None:
    command = [COMMANDS / "zerotune", "inspect", "--json", *extra]
    command += flags(model_name_or_path=arguments.model, train_path=arguments.data)
    rows = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout.splitlines(keepends=True)
    path.write_text("".join(random.Random(arguments.seed).sample(rows, arguments.steps * arguments.batch_size)))


def print_table(results: dict[str, list[Measurement]]) -> None:
    ours = statistics.median(run.tokens_per_second for run in results["zerotune"])
    print("| Trainer | Real tokens/s | Runs | zerotune is | Peak GB | First step done, s | First and last loss |")
    print("| --- " * 7 + "|")
    for name, runs in results.items():
        speeds = [run.tokens_per_second for run in runs]
        cells = [
            name,
            f"{statistics.median(speeds):.0f}",
            ", ".join(f"{speed:.0f}" for speed in speeds),
            f"{ours / statistics.median(speeds):.2f}x",
            f"{max(run.peak_gigabytes for run in runs):.1f}",
            f"{statistics.median(run.seconds_to_first_step for run in runs):.0f}",
            f"{runs[0].losses[0]:.3f}, {runs[0].losses[-1]:.3f}",
        ]
        print(f"| {' | '.join(cells)} |")


def main() -> None:
    on_gpu = torch.cuda.is_available()
    has_bf16 = torch.cuda.is_bf16_supported(False) if on_gpu else torch.cpu._is_avx512_bf16_supported()
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to `zerotune inspect`.")
    parser.add_argument("data", type=Path, help="any file that zerotune trains on")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--train_type", choices=["lora", "all"], default="lora")
    parser.add_argument("--precision", choices=["bf16", "fp16", "fp32"], default="bf16" if has_bf16 else "fp32")
    parser.add_argument("--batch_size", type=int, default=16)
    parser.add_argument("--steps", type=int, default=4, help="the first is not timed")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--seed", type=int, default=0, help="picks the rows")
    parser.add_argument("--trl_setting", type=json.loads, help="JSON of TRL flags, in place of searching for the best")
    parser.add_argument("--skip_defaults", action="store_true", help="leave out the slow run of TRL's defaults")
    arguments, extra = parser.parse_known_args()

    with tempfile.TemporaryDirectory() as folder:
        rows = Path(folder, "train.jsonl")
        write_rows(arguments, extra, rows)
        work = Workload(arguments.model, rows, arguments.batch_size, arguments.train_type, arguments.precision, on_gpu)
        setting = arguments.trl_setting or find_best_setting(work)
        results: dict[str, list[Measurement]] = {"zerotune": [], "TRL, best": []}
        for _ in range(arguments.repeats):
            results["zerotune"].append(run_zerotune(work, arguments.steps))
            results["TRL, best"].append(run_trl(work, arguments.steps, setting))
        if not arguments.skip_defaults:
            try:
                results["TRL, defaults"] = [run_trl(work, arguments.steps, {})]
            except TrainerFailed as failure:
                print(f"TRL at its defaults does not run here: {str(failure).splitlines()[-1]}")
    print(f"\n{arguments.data.name}, {work.train_type}, {work.precision}; TRL's best: {json.dumps(setting)}\n")
    print_table(results)


if __name__ == "__main__":
    main()
