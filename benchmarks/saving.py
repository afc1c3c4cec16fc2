"""How long a save pauses training, and how long a restart takes to its first step, early and late in a run."""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from trainers import COMMANDS, flags


def step_ends(argv: list[str]) -> dict[int, float]:
    """Seconds from the command to the end of each step."""
    started = time.perf_counter()
    with subprocess.Popen([COMMANDS / "zerotune", "train", *argv], stderr=subprocess.PIPE, text=True) as job:
        lines = (line for line in job.stderr or () if line.startswith("step "))
        return {int(line[5 : line.index("/")]): time.perf_counter() - started for line in lines}


def main() -> None:
    """Takes the step numbers to look at, such as 2,1000, and then zerotune's flags."""
    print("| Steps done | Restart to first step, s | Pause for a save, s | A step, s |\n" + "| --- " * 4 + "|")
    with tempfile.TemporaryDirectory() as output:
        argv = [*sys.argv[2:], *flags(output_dir=output, show_loss_step=1, save_total_limit=2)]
        for done in map(int, sys.argv[1].split(",")):
            step_ends([*argv, *flags(max_steps=done)])
            ends = step_ends([*argv, *flags(max_steps=done + 3, save_model_step=done + 2)])
            last = json.loads(Path(output, "metrics.jsonl").read_text().splitlines()[-1])
            pause = ends[done + 3] - ends[done + 2] - last["seconds"]
            print(f"| {done:,} | {ends[done + 1]:.1f} | {pause:.3f} | {last['seconds']:.2f} |", flush=True)


if __name__ == "__main__":
    main()
