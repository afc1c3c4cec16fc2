"""zerotune against its peers on the same batches, model and precision. See docs/speed.md."""

import argparse
import json
import operator
import statistics
import tempfile
from pathlib import Path

import batches
import peers
import torch
from peers import Peer, Setting
from trainers import WARM_UP_STEPS, Measurement, TrainerFailed, Workload, run_zerotune

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SEARCH_STEPS = WARM_UP_STEPS + 1
OTHER_PEERS = {"unsloth": peers.unsloth, "llamafactory": peers.llamafactory, "swift": peers.swift}


def choices(work: Workload, peer: str) -> list[Setting]:
    """Changes that may speed a peer up. Each is tried on top of the best setting so far."""
    sizes = (4, work.batch_size) if work.on_gpu else (2, 4, 8, 16, 32, 64)
    row_tokens = work.tokens_by_step[0] / work.batch_size
    useful = [size for size in sizes if work.batch_size % size == 0 and (work.on_gpu or 256 < size * row_tokens < 2048)]
    changes: list[Setting] = [{"processes": 2}] * (not work.on_gpu and torch.get_num_threads() > 1)
    changes += [{"attn_implementation": "eager"}, *({"per_device_train_batch_size": size} for size in useful)]
    if peer not in ("trl", "unsloth"):
        return changes
    changes.append({"pad_to_multiple_of": 32})  # Fewer distinct shapes let the matrix library reuse its kernels.
    if work.options.engine.precision == "bf16":
        changes.append({"bf16": False})  # 16-bit weights need no autocast.
    if work.on_gpu:
        flat = {"padding_free": True, "max_length": "none", "per_device_train_batch_size": work.batch_size}
        changes += [flat | {"attn_implementation": name} for name in ("flex_attention", "flash_attention_2")]
        changes += [{"use_liger_kernel": True}]
    if work.on_gpu or peer == "unsloth":
        changes.append({"torch_compile": True})
    return changes


def find_best_setting(name: str, peer: Peer, work: Workload) -> Setting | None:
    setting: Setting = {"activation_checkpointing": False, "per_device_train_batch_size": 1}
    if work.options.engine.precision == "bf16":
        setting["dtype"] = "bfloat16"
    if work.options.data.objective == "dpo":
        setting["precompute_ref_log_probs"] = True  # As with zerotune, the reference's pass is then outside the steps.
    fastest = 0.0
    for change in [{}, *choices(work, name)]:
        try:
            speed = peer.run(work, SEARCH_STEPS, setting | change).tokens_per_second
        except TrainerFailed as failure:
            print(f"{name} with {setting | change} does not run here: {failure}", flush=True)
            continue
        print(f"{name} with {setting | change}: {speed:.0f} tokens/s", flush=True)
        if speed > fastest:
            setting, fastest = setting | change, speed
    return setting if fastest else None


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
    parser.add_argument("--steps", type=int, default=5, help=f"the first {WARM_UP_STEPS} are not timed")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument(
        "--settings",
        type=json.loads,
        help='which peers to run, and how: {"trl": {...}}. By default all, at the best setting that a search finds. '
        "null asks for that search, and {} for the peer's defaults.",
    )
    for name in OTHER_PEERS:
        parser.add_argument(f"--{name}", type=Path, metavar="VENV", help="a virtual environment that holds this peer")
    arguments, argv = parser.parse_known_args()
    known = {"trl": Peer(peers.trl)}
    known |= {name: Peer(describe, venv) for name, describe in OTHER_PEERS.items() if (venv := vars(arguments)[name])}

    with tempfile.TemporaryDirectory() as folder:
        work, steps = workload(argv, arguments.steps, Path(folder)), arguments.steps
        settings = {
            name: find_best_setting(name, known[name], work) if setting is None else setting
            for name, setting in (arguments.settings or dict.fromkeys(known)).items()
        }
        settings = {name: setting for name, setting in settings.items() if setting is not None}
        results: dict[str, list[Measurement]] = {name: [] for name in ("zerotune", *settings)}
        for _ in range(arguments.repeats):
            results["zerotune"].append(run_zerotune(work, steps))
            for name, setting in settings.items():
                results[name].append(known[name].run(work, steps, setting))
    print(f"\n{' '.join(argv)}, {work.options.engine.precision}; --settings '{json.dumps(settings)}'\n")
    if arguments.repeats:
        print_table(results)


if __name__ == "__main__":
    main()
