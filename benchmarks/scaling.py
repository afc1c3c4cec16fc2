"""Speed by the size of a step, its share of the matrix-product rate, and the cost of planning for many ranks."""

import json
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from dataclasses import replace
from pathlib import Path

import batches
import torch
from trainers import COMMANDS, flags

from zerotune.data.packs import Layout
from zerotune.models.loading import DTYPES

STEPS_BY_ROWS = {8: 9, 64: 2, 512: 1}
RANKS, ROWS_PER_RANK = 1024, 16


def matrix_rate(device: torch.device, dtype: torch.dtype) -> float:
    """Operations a second: the best of several large products."""
    size = 2048 if device.type == "cpu" else 8192
    matrix, seconds = torch.randn(size, size, device=device, dtype=dtype), []
    for _ in range(30):
        started = time.perf_counter()
        (matrix @ matrix)[0, 0].item()
        seconds.append(time.perf_counter() - started)
    return 2 * size**3 / min(seconds)


def main() -> None:
    """Takes zerotune's flags."""
    job = batches.plan([*sys.argv[1:], *flags(global_batch_size=ROWS_PER_RANK)])
    rate = matrix_rate(job.memory.hardware.device, DTYPES[job.options.engine.precision])
    print(
        f"Matrix products: {rate / 1e9:,.0f} GFLOP/s\n\n| Rows a step | Real tokens/s | Share of that rate |\n"
        + "| --- " * 3
        + "|"
    )
    for rows, steps in STEPS_BY_ROWS.items():
        with tempfile.TemporaryDirectory() as output:
            argv = [*sys.argv[1:], *flags(output_dir=output, global_batch_size=rows, max_steps=steps)]
            subprocess.run([COMMANDS / "zerotune", "train", *argv], capture_output=True, check=True)
            lines = list(map(json.loads, Path(output, "metrics.jsonl").read_text().splitlines()))[steps > 1 :]
        tokens, computed, labels, seconds = (
            sum(line[name] for line in lines) for name in ("tokens", "computed_tokens", "label_tokens", "seconds")
        )
        share = job.memory.shape.operations(computed, labels) / seconds / rate
        print(f"| {rows} | {tokens / seconds:.0f} | {share:.0%} |", flush=True)

    assert job.data.steps
    units = [unit for step in range(1, RANKS + 1) for unit in job.sketch.units(job.data.steps[step], step)]
    packer = replace(
        job.memory.packer(job.sketch, job.memory.choose()), layout=Layout.TREE, ranks=RANKS, in_lockstep=True
    )
    seconds = statistics.median(timeit.repeat(lambda: packer.share(units, 0), number=1, repeat=5))
    print(f"\nDividing {len(units):,} rows among {RANKS:,} ranks: {seconds:.2f} s")


if __name__ == "__main__":
    main()
