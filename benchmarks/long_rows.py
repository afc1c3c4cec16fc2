"""Peak memory for one step on one long row, with both trainers recomputing everything. Takes the peer's length."""

import json
import random
import sys
import tempfile
from pathlib import Path

from compare import workload
from peers import Peer, trl
from trainers import flags, measure, run_zerotune

LEANEST = {
    "per_device_train_batch_size": 1,
    "activation_checkpointing": True,
    "dtype": "bfloat16",
    "max_length": "none",
}
FACTORS = (1, 2, 4)  # zerotune also gets rows this much longer.


def main() -> None:
    print("| Row tokens | zerotune, GB | TRL, GB |\n| --- | --- | --- |")
    for factor in FACTORS:
        length = factor * int(sys.argv[1])
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "long.jsonl")
            path.write_text(json.dumps({"input_ids": random.choices(range(10, 9999), k=length)}))
            argv = flags(train_path=path, max_len=length, global_batch_size=1, gradient_checkpointing=True)
            work = workload(argv, 1, Path(folder))
            peer = ""
            if factor == 1:  # The allocator's tuning trades memory for speed, so TRL goes without it here.
                peer = f"{measure(Peer(trl).command(work, 1, LEANEST), {}, work, 1).peak_gigabytes:.2f}"
            print(f"| {length} | {run_zerotune(work, 1).peak_gigabytes:.2f} | {peer} |", flush=True)


if __name__ == "__main__":
    main()
