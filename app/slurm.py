"""What Slurm knows of this job: its ranks, their meeting place and its deadline."""

import os
import re
import subprocess
import time

import psutil

from zerotune.config.durations import seconds_in
from zerotune.errors import UserError


def adopt_ranks() -> None:
    """Under `srun`, with no other launcher in between, each task is a rank."""
    env = os.environ
    if "RANK" in env or "SLURM_STEP_NUM_TASKS" not in env or _was_typed_in_a_shell():
        return
    if int(env["SLURM_STEP_NUM_TASKS"]) > 1:
        if "MASTER_ADDR" not in env:
            env["MASTER_ADDR"] = _first_node_address(env["SLURM_STEP_NODELIST"])
        env.setdefault("MASTER_PORT", str(10000 + (int(env["SLURM_JOB_ID"]) * 7 + int(env["SLURM_STEP_ID"])) % 20000))
    env.update(RANK=env["SLURM_PROCID"], WORLD_SIZE=env["SLURM_STEP_NUM_TASKS"], LOCAL_RANK=str(_gpu_index()))


def seconds_left() -> float | None:
    env = os.environ
    if "SLURM_JOB_ID" not in env:
        return None
    job = env["SLURM_JOB_ID"]
    if "SLURM_ARRAY_JOB_ID" in env:  # A bare id may mean the whole array.
        job = f"{env['SLURM_ARRAY_JOB_ID']}_{env['SLURM_ARRAY_TASK_ID']}"
    # Ask first: the variable is absent before Slurm 23.02, and stale once a limit is changed.
    left = seconds_in(_ask("squeue", "--noheader", "--format=%L", "--jobs", job))
    end = env.get("SLURM_JOB_END_TIME", "")
    return int(end) - time.time() if left is None and end.isdecimal() else left


def _was_typed_in_a_shell() -> bool:
    """`srun --pty bash` may count several tasks, but a command typed there runs in one. It has a group of its own."""
    return psutil.Process().terminal() is not None and os.getpgrp() != os.getsid(0)


def _gpu_index() -> int:
    """Slurm may bind a task to some of its node's GPUs, and CUDA numbers those from 0."""
    index, visible = int(os.environ["SLURM_LOCALID"]), os.environ.get("CUDA_VISIBLE_DEVICES")
    return index % len(visible.split(",")) if visible else index


def _first_node_address(nodes: str) -> str:
    names = _ask("scontrol", "show", "hostnames", nodes).split()
    if not names:
        raise UserError("Cannot ask scontrol for the job's first node. Set MASTER_ADDR to its address.")
    address = re.search(r"NodeAddr=(\S+)", _ask("scontrol", "show", "node", names[0]))
    return address[1] if address else names[0]


def _ask(*command: str) -> str:
    """Nothing where Slurm's commands are out of reach, as in a container."""
    try:
        return subprocess.run(command, capture_output=True, text=True, timeout=60).stdout
    except (OSError, subprocess.TimeoutExpired):
        return ""
