"""Data preparation against TRL's, on the same file, tokenizer and cores: time, memory, cached start, cost of a step."""

import argparse
import itertools
import json
import multiprocessing
import os
import random
import statistics
import string
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import psutil

MAX_LEN = 2048
TIMED_STEPS = 300
SMALL_ROWS = 1000
SAMPLE_SECONDS = 0.5
NEW_WORDS = 0.05  # Mere repeats would flatter zerotune, which remembers words.

Work = Callable[[], dict[str, float]]


class Setting(NamedTuple):
    model: str
    rows: Path
    cache: Path
    cores: int


def write_rows(seed_file: Path, count: int, path: Path) -> None:
    """Repeats instruction rows, in the shape of which both label only the answer. Made-up words vary them."""
    text = seed_file.read_text(encoding="utf-8")
    seeds = json.loads(text) if text.lstrip().startswith("[") else list(map(json.loads, text.strip().split("\n")))
    chance = random.Random(0)

    def varied(text: str) -> str:
        words = text.split(" ")
        for place in chance.sample(range(len(words)), int(NEW_WORDS * len(words) + chance.random())):
            words[place] = "".join(chance.choices(string.ascii_lowercase, k=6))
        return " ".join(words)

    with path.open("w", encoding="utf-8") as file:
        for seed in itertools.islice(itertools.cycle(seeds), count):
            prompt = "\n".join(filter(None, (seed["instruction"], seed.get("input"))))
            row = {
                "prompt": [{"role": "user", "content": varied(prompt)}],
                "completion": [{"role": "assistant", "content": varied(seed["output"])}],
            }
            file.write(json.dumps(row, ensure_ascii=False) + "\n")


def zerotune(setting: Setting) -> Work:
    from zerotune.commands.preparation import prepare_data
    from zerotune.config.ds_file import run_options
    from zerotune.models.source import ModelSource

    given = {"model_name_or_path": setting.model, "train_path": (str(setting.rows),), "max_len": MAX_LEN}
    options, _ = run_options(given | {"cache_dir": setting.cache, "num_workers": setting.cores}, print)
    source = ModelSource.for_run(options)

    def work() -> dict[str, float]:
        start = time.perf_counter()
        steps = prepare_data(source, options, ranks=1).steps
        assert steps
        seconds, step_seconds = time.perf_counter() - start, []
        for step in range(1, TIMED_STEPS + 1):
            start = time.perf_counter()
            steps[step]
            step_seconds.append(time.perf_counter() - start)
        tokens = int(steps.sources[0].lengths.sum())
        return {"seconds": seconds, "step": statistics.mean(step_seconds), "tokens": tokens}

    return work


def trl(setting: Setting) -> Work:
    import datasets
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
    from trl import SFTConfig, SFTTrainer

    datasets.disable_progress_bars()
    tokenizer = AutoTokenizer.from_pretrained(setting.model)
    config = AutoConfig.for_model("llama", vocab_size=len(tokenizer), hidden_size=32, num_hidden_layers=1)
    model = AutoModelForCausalLM.from_config(config)  # The trainer wants one, and preparation does not use it.
    arguments = SFTConfig(
        str(setting.cache), max_length=MAX_LEN, dataset_num_proc=setting.cores, use_cpu=True, bf16=False, report_to=[]
    )

    sample = datasets.Dataset.from_list([{"text": "a"}] * setting.cores)
    SFTTrainer(model, arguments, train_dataset=sample, processing_class=tokenizer)  # Its late imports are not timed.

    def work() -> dict[str, float]:
        start = time.perf_counter()
        rows = datasets.load_dataset("json", data_files=str(setting.rows), split="train", cache_dir=str(setting.cache))
        prepared = SFTTrainer(model, arguments, train_dataset=rows, processing_class=tokenizer).train_dataset
        seconds = time.perf_counter() - start
        chunks = prepared.data.column("input_ids").chunks
        return {"seconds": seconds, "tokens": sum(len(chunk.flatten()) for chunk in chunks)}

    return work


def _be_measured(load: Callable[[Setting], Work], setting: Setting, pipe: Any) -> None:
    multiprocessing.set_start_method("fork", force=True)  # as in a process that a user starts
    work = load(setting)
    pipe.send("imported")
    pipe.recv()
    pipe.send(work())
    pipe.recv()


def _memory(process: psutil.Process) -> int:
    """Of the process and its workers, with shared pages counted once."""
    total = 0
    for member in (process, *process.children(recursive=True)):
        try:
            total += member.memory_full_info().pss
        except psutil.Error:
            continue
    return total


def measure(load: Callable[[Setting], Work], setting: Setting) -> dict[str, float]:
    """Time and peak memory in a new process, from when the libraries and the tokenizer are loaded."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    child = context.Process(target=_be_measured, args=(load, setting, theirs))
    child.start()
    theirs.close()
    ours.recv()
    process = psutil.Process(child.pid)
    peak = baseline = _memory(process)
    ours.send("go")
    while not ours.poll(SAMPLE_SECONDS):
        peak = max(peak, _memory(process))
    result, peak = ours.recv(), max(peak, _memory(process))
    ours.send("measured")
    child.join()
    return result | {"megabytes": (peak - baseline) / 1e6}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="Instruction rows in JSON or JSON Lines, repeated to each size.")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rows", type=int, nargs="+", default=[100_000, 1_000_000])
    parser.add_argument("--cores", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--scratch", type=Path, help="A million rows need about 12 GB here, most of it for TRL.")
    arguments = parser.parse_args()

    print("| Rows | zerotune, s | TRL, s | zerotune is | zerotune, MB | TRL, MB | Cached start, s | A step, ms |")
    print("| --- " * 8 + "|")
    for count in dict.fromkeys([SMALL_ROWS, *arguments.rows]):
        with tempfile.TemporaryDirectory(dir=arguments.scratch) as scratch:
            setting = Setting(arguments.model, Path(scratch, "rows.jsonl"), Path(scratch, "cache"), arguments.cores)
            write_rows(arguments.data, count, setting.rows)
            first, cached, theirs = (measure(load, setting) for load in (zerotune, zerotune, trl))
        print(
            f"| {count:,} | {first['seconds']:.1f} | {theirs['seconds']:.1f} "
            f"| {theirs['seconds'] / first['seconds']:.2f}x | {first['megabytes']:.0f} | {theirs['megabytes']:.0f} "
            f"| {cached['seconds']:.2f} | {1000 * cached['step']:.2f} |",
            flush=True,
        )
    # TRL also keeps what the template writes after the last stop token.
    print(f"\nTokens at {count:,} rows: zerotune {first['tokens']:,}, TRL {theirs['tokens']:,}.")


if __name__ == "__main__":
    main()
