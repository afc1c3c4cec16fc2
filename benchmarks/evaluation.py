"""`zerotune eval` against TRL's evaluation, on the same rows. Takes --train_path and zerotune's other flags."""

import argparse
import json
import os
import statistics
import subprocess
import tempfile
from pathlib import Path

import torch
from compare import workload
from peers import Peer, trl
from trainers import COMMANDS, TUNED_ALLOCATOR, flags


def last_line(command: list[str], environment: dict[str, str]) -> dict[str, float]:
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, check=True)
    return json.loads(done.stdout.splitlines()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--steps", type=int, default=4, help="how many batches of rows")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument(
        "--trl_setting", type=json.loads, nargs="+", required=True, help="JSON of TRL flags; the best counts"
    )
    arguments, argv = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as folder:
        work = workload(argv, arguments.steps, Path(folder))
        model = work.model
        if work.options.tuning.train_type == "lora":  # A fresh adapter, as TRL's is.
            model = f"{folder}/adapter"
            fresh = flags(output_dir=model, max_steps=1, global_batch_size=1, learning_rate=0)
            subprocess.run([COMMANDS / "zerotune", "train", *work.argv, *fresh], capture_output=True, check=True)
        ours = [str(COMMANDS / "zerotune"), "eval", "--json", *flags(model_name_or_path=model, eval_path=work.rows)]
        commands = {"zerotune": (ours, {})}
        for setting in arguments.trl_setting:
            command = Peer(trl).command(work, 1, setting | {"evaluate": True, "output_dir": folder})
            threads = {"OMP_NUM_THREADS": str(torch.get_num_threads() // setting.get("processes", 1))}
            commands[f"TRL {json.dumps(setting)}"] = (command, TUNED_ALLOCATOR | threads)
        rounds = [{name: last_line(*command) for name, command in commands.items()} for _ in range(arguments.repeats)]
    for name in commands:
        seconds = statistics.median(results[name]["seconds"] for results in rounds)
        print(f"{sum(work.tokens_by_step) / seconds:6.0f} tokens/s  loss {rounds[0][name]['loss']:.3f}  {name}")


if __name__ == "__main__":
    main()
