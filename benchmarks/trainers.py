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

from zerotune.config.options import RunOptions

COMMANDS = Path(sys.executable).parent
HERE = Path(__file__).parent
# What zerotune does to glibc's allocator by itself.
TUNED_ALLOCATOR = {"MALLOC_MMAP_MAX_": "0", "MALLOC_ARENA_MAX": "1", "MALLOC_TRIM_THRESHOLD_": str(2**31 - 1)}
WARM_UP_STEPS = 2  # The heap grows in these, and DDP regroups its gradients.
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
    tokens_per_second: float  # after the warm-up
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


def measure(
    command: list[str], environment: dict[str, str], work: Workload, steps: int, processes: int = 1
) -> Measurement:
    threads = str(torch.get_num_threads() // processes)
    environment = os.environ | environment | {"PYTHONUNBUFFERED": "1", "OMP_NUM_THREADS": threads}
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
                held = _gpu_bytes() - idle_gpu if work.on_gpu else _peak_host_bytes(process.pid, processes)
                peak[0] = max(peak[0], held)
                time.sleep(0.5)

        threading.Thread(target=watch_memory, daemon=True).start()
        for line in process.stdout or ():
            lines.append(line)
            if match := STEP_LINE.search(line):
                ends.append(time.perf_counter())
                losses.append(float(match[1] or match[2]))
        if process.wait() or len(ends) != steps:
            raise TrainerFailed("".join(lines[-25:]))
    timed = work.tokens_by_step[WARM_UP_STEPS:steps]
    speed = sum(timed) / (ends[-1] - ends[WARM_UP_STEPS - 1]) if timed else math.nan
    return Measurement(speed, peak[0] / 2**30, ends[0] - started, losses)


def _gpu_bytes() -> int:
    free, total = torch.cuda.mem_get_info()
    return total - free


def _peak_host_bytes(pid: int, processes: int) -> int:
    """The high-water marks of the largest processes under `pid`: the trainers, not their launcher."""
    try:
        family = [pid, *(child.pid for child in psutil.Process(pid).children(recursive=True))]
        marks = (re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{member}/status").read_text()) for member in family)
        return 1024 * sum(sorted(int(mark[1]) for mark in marks if mark)[-processes:])
    except (psutil.Error, OSError):  # A process has just ended.
        return 0
