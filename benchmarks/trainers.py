"""Runs zerotune or a peer through its real command, and times its steps from outside with one clock."""

import math
import os
import re
import subprocess
import sys
import tempfile
import threading
import time
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch

from zerotune.config.derived import DEFAULT_WARMUP_RATIO
from zerotune.config.options import RunOptions

COMMANDS = Path(sys.executable).parent
HERE = Path(__file__).parent
# What zerotune does to glibc's allocator by itself.
TUNED_ALLOCATOR = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**31 - 1)}
STEP_LINE = re.compile(r"^step \d+/.* loss (\S+)|\{'loss': '?([^',]+)")


@dataclass(frozen=True)
class Workload:
    """zerotune is given `argv`. Its peers read `rows`, the same batches as tokens, in order."""

    argv: list[str]
    options: RunOptions
    model: str
    rows: Path
    tokens_by_step: list[int]
    on_gpu: bool

    @property
    def batch_size(self) -> int:
        return self.options.batch.global_batch_size or 1


@dataclass(frozen=True)
class Measurement:
    tokens_per_second: float  # without the first step, which warms up
    peak_gigabytes: float
    seconds_to_first_step: float
    losses: list[float]


class TrainerFailed(Exception):
    pass


def flags(**options: object) -> list[str]:
    return [word for name, value in options.items() for word in (f"--{name}", str(value))]


def run_zerotune(work: Workload, steps: int) -> Measurement:
    launcher = [str(COMMANDS / "deepspeed"), "--num_accelerators=1", str(HERE.parent / "launch/train.py")]
    return measure([*launcher, *work.argv, *flags(max_steps=steps, show_loss_step=1)], {}, work, steps)


def trainer_options(work: Workload, steps: int, setting: dict[str, object]) -> dict[str, object]:
    """What makes the job the same as zerotune's, for any trainer that is built on that of transformers."""
    rows_per_pass = int(str(setting.get("per_device_train_batch_size", min(8, work.batch_size))))
    return {
        "per_device_train_batch_size": rows_per_pass,
        "gradient_accumulation_steps": work.batch_size // rows_per_pass,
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
    }


def trl_command(work: Workload, steps: int, setting: dict[str, object]) -> list[str]:
    """An empty `setting` leaves TRL at its defaults."""
    tuning, objective, is_new = work.options.tuning, work.options.data.objective, work.options.scratch.from_scratch
    options = trainer_options(work, steps, setting) | {
        "model_name_or_path": work.model,
        "dataset_name": work.rows.parent,
        "max_length": 4096,
        "train_sampling_strategy": "sequential",
        "disable_tqdm": True,
    }
    if (
        objective == "causal"
        and tuning.train_type in ("lora", "all")
        and not (is_new or tuning.load_in_4bit or "evaluate" in setting)
    ):
        if tuning.train_type == "lora":
            options |= {
                "use_peft": True,
                "lora_r": 16,
                "lora_alpha": 32,
                "lora_dropout": 0,
                "lora_target_modules": "all-linear",
            }
        return [str(COMMANDS / "trl"), "sft", "--num_processes=1", *flags(**options | setting)]
    options |= {"objective": objective, "train_type": tuning.train_type, "trained_names": tuning.freeze_module_name}
    options |= {"from_scratch": is_new, "load_in_4bit": tuning.load_in_4bit}
    return [sys.executable, str(HERE / "peer.py"), *flags(**options | setting)]


def run_trl(work: Workload, steps: int, setting: dict[str, object]) -> Measurement:
    return measure(trl_command(work, steps, setting), TUNED_ALLOCATOR if setting else {}, work, steps)


def measure(command: list[str], environment: dict[str, str], work: Workload, steps: int) -> Measurement:
    environment = os.environ | environment | {"PYTHONUNBUFFERED": "1", "OMP_NUM_THREADS": str(torch.get_num_threads())}
    ends, losses, lines, peak = [], [], [], [0]
    idle_gpu = _gpu_bytes() if work.on_gpu else 0
    with tempfile.TemporaryDirectory() as output:
        started = time.perf_counter()
        process = subprocess.Popen(
            [*command, "--output_dir", f"{output}/run"],
            env=environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )

        def watch_memory() -> None:
            while process.poll() is None:
                peak[0] = max(peak[0], _gpu_bytes() - idle_gpu if work.on_gpu else _peak_host_bytes(process.pid))
                time.sleep(0.5)

        threading.Thread(target=watch_memory, daemon=True).start()
        for line in process.stdout or ():
            lines.append(line)
            if match := STEP_LINE.search(line):
                ends.append(time.perf_counter())
                losses.append(float(match[1] or match[2]))
        if process.wait() or len(ends) != steps:
            raise TrainerFailed("".join(lines[-25:]))
    speed = sum(work.tokens_by_step[1:steps]) / (ends[-1] - ends[0]) if steps > 1 else math.nan
    return Measurement(speed, peak[0] / 2**30, ends[0] - started, losses)


def _gpu_bytes() -> int:
    free, total = torch.cuda.mem_get_info()
    return total - free


def _peak_host_bytes(pid: int) -> int:
    """The high-water mark of the largest process under `pid`: the trainer, not its launcher."""
    try:
        family = [pid, *(child.pid for child in psutil.Process(pid).children(recursive=True))]
        marks = (re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{member}/status").read_text()) for member in family)
        return 1024 * max((int(mark[1]) for mark in marks if mark), default=0)
    except (psutil.Error, OSError):  # A process has just ended.
        return 0
