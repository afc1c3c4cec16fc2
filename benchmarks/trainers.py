"""Runs zerotune or TRL through its real command, and times its steps from outside with one clock."""

import json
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

COMMANDS = Path(sys.executable).parent
LAUNCH_SCRIPT = Path(__file__).parent.parent / "launch" / "train.py"
# What zerotune does to glibc's allocator by itself.
TUNED_ALLOCATOR = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**31 - 1)}
STEP_LINE = re.compile(r"^step \d+/.* loss (\S+)|^\{'loss': '?([^',]+)")


@dataclass(frozen=True)
class Workload:
    """Both trainers read `rows`, a file of token rows, in order."""

    model: str
    rows: Path
    batch_size: int
    train_type: str
    precision: str
    on_gpu: bool

    def tokens_by_step(self) -> list[int]:
        lengths = [len(json.loads(line)["input_ids"]) for line in self.rows.read_text().splitlines()]
        return [sum(lengths[start : start + self.batch_size]) for start in range(0, len(lengths), self.batch_size)]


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
    options = flags(
        model_name_or_path=work.model,
        train_path=work.rows,
        train_type=work.train_type,
        precision=work.precision,
        global_batch_size=work.batch_size,
        max_steps=steps,
        shuffle=False,
        show_loss_step=1,
    )
    return _measure(
        [str(COMMANDS / "deepspeed"), "--num_accelerators=1", str(LAUNCH_SCRIPT), *options], {}, work, steps
    )


def run_trl(work: Workload, steps: int, setting: dict[str, object]) -> Measurement:
    """An empty `setting` leaves TRL at its defaults, but for what makes the job the same as zerotune's."""
    rows_per_pass = int(str(setting.get("per_device_train_batch_size", min(8, work.batch_size))))
    options: dict[str, object] = {
        "model_name_or_path": work.model,
        "dataset_name": work.rows.parent,
        "max_length": 4096,
        "per_device_train_batch_size": rows_per_pass,
        "gradient_accumulation_steps": work.batch_size // rows_per_pass,
        "train_sampling_strategy": "sequential",
        "max_steps": steps,
        "learning_rate": 2e-4 if work.train_type == "lora" else 2e-5,
        "lr_scheduler_type": "cosine",
        "bf16": work.precision == "bf16",
        "fp16": work.precision == "fp16",
        "use_cpu": not work.on_gpu,
        "logging_steps": 1,
        "disable_tqdm": True,
        "save_strategy": "no",
        "report_to": "none",
    }
    if work.train_type == "lora":
        options |= {"use_peft": True, "lora_r": 16, "lora_alpha": 32, "lora_dropout": 0}
        options |= {"lora_target_modules": "all-linear"}
    command = [str(COMMANDS / "trl"), "sft", "--num_processes=1", *flags(**options | setting)]
    return _measure(command, TUNED_ALLOCATOR if setting else {}, work, steps)


def _measure(command: list[str], environment: dict[str, str], work: Workload, steps: int) -> Measurement:
    import torch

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
            if match := STEP_LINE.match(line):
                ends.append(time.perf_counter())
                losses.append(float(match[1] or match[2]))
        if process.wait() or len(ends) != steps:
            raise TrainerFailed("".join(lines[-25:]))
    speed = sum(work.tokens_by_step()[1:steps]) / (ends[-1] - ends[0])
    return Measurement(speed, peak[0] / 1e9, ends[0] - started, losses)


def _gpu_bytes() -> int:
    import torch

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
