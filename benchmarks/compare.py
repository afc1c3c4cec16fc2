"""zerotune against TRL on the same batches, model and precision. See docs/speed.md."""

import argparse
import json
import operator
import statistics
import tempfile
from pathlib import Path

import batches
from other_peers import OTHER_PEERS
from trainers import Measurement, TrainerFailed, Workload, run_trl, run_zerotune

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SEARCH_STEPS = 2


def choices(work: Workload) -> list[dict[str, object]]:
    """Changes that may speed TRL up. Each is tried on top of the best setting so far."""
    # Fewer distinct shapes let the matrix library reuse its kernels.
    changes: list[dict[str, object]] = [{"attn_implementation": "eager"}, {"pad_to_multiple_of": 32}]
    if work.options.engine.precision == "bf16":
        changes.append({"bf16": False})  # 16-bit weights need no autocast.
    sizes = (4, work.batch_size) if work.on_gpu else (2, 4, 8, 16, 32, 64)
    row_tokens = work.tokens_by_step[0] / work.batch_size
    useful = [size for size in sizes if work.batch_size % size == 0 and (work.on_gpu or 256 < size * row_tokens < 2048)]
    changes = [{"per_device_train_batch_size": size} for size in useful] + changes
    if work.on_gpu:
        flat = {"padding_free": True, "max_length": "none", "per_device_train_batch_size": work.batch_size}
        changes += [flat | {"attn_implementation": name} for name in ("flex_attention", "flash_attention_2")]
        changes += [{"use_liger_kernel": True}, {"torch_compile": True}]
    return changes


def find_best_setting(work: Workload) -> dict[str, object]:
    best: dict[str, object] = {"activation_checkpointing": False, "per_device_train_batch_size": 1}
    if work.options.engine.precision == "bf16":
        best["dtype"] = "bfloat16"
    if work.options.data.objective == "dpo":
        best["precompute_ref_log_probs"] = True  # As with zerotune, the reference's pass is then outside the steps.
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


def workload(argv: list[str], steps: int, folder: Path) -> Workload:
    argv = ["--model_name_or_path", DEFAULT_MODEL] * ("--model_name_or_path" not in argv) + argv
    job = batches.plan(argv)
    assert job.data.steps
    model, rows = job.source.base, folder / "rows/train.jsonl"
    if job.source.is_new:
        model = str(folder / "model")
        job.source.config.save_pretrained(model)
        job.source.tokenizer.save_pretrained(model)
    rows.parent.mkdir()
    tokens = batches.write_steps(job, [job.data.steps[step] for step in range(1, steps + 1)], rows)
    return Workload(argv, job.options, model, rows, tokens, job.memory.hardware.is_gpu)


def print_table(results: dict[str, list[Measurement]]) -> None:
    ours = statistics.median(run.tokens_per_second for run in results["zerotune"])
    print("| Trainer | Real tokens/s | Runs | zerotune is | Peak GB | First step, s | Losses | Largest gap |")
    print("| --- " * 8 + "|")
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
            f"{max(map(abs, map(operator.sub, runs[0].losses, results['zerotune'][0].losses))):.3f}",
        ]
        print(f"| {' | '.join(cells)} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags are zerotune's.", allow_abbrev=False)
    parser.add_argument("--steps", type=int, default=4, help="the first is not timed")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--trl_setting", type=json.loads, help="JSON of TRL flags, in place of searching for the best")
    parser.add_argument("--skip_defaults", action="store_true", help="leave out the slow run of TRL's defaults")
    for name in OTHER_PEERS:
        parser.add_argument(f"--{name}", type=Path, metavar="VENV", help="a virtual environment that holds this peer")
    arguments, argv = parser.parse_known_args()

    with tempfile.TemporaryDirectory() as folder:
        work, steps = workload(argv, arguments.steps, Path(folder)), arguments.steps
        setting = arguments.trl_setting or find_best_setting(work)
        others = {name: venv for name in OTHER_PEERS if (venv := getattr(arguments, name))}
        results: dict[str, list[Measurement]] = {name: [] for name in ("zerotune", "TRL, best", *others)}
        for _ in range(arguments.repeats):
            results["zerotune"].append(run_zerotune(work, steps))
            results["TRL, best"].append(run_trl(work, steps, setting))
            for name, venv in others.items():
                results[name].append(OTHER_PEERS[name](venv, work, steps, setting))
        if not arguments.skip_defaults:
            try:
                results["TRL, defaults"] = [run_trl(work, steps, {})]
            except TrainerFailed as failure:
                print(f"TRL at its defaults does not run here: {str(failure).splitlines()[-1]}")
    print(f"\n{' '.join(argv)}, {work.options.engine.precision}; TRL's best: {json.dumps(setting)}\n")
    print_table(results)


if __name__ == "__main__":
    main()
