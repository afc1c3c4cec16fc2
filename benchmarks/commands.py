"""Wall time of the other commands on a small and a large input. Takes a model and a file of rows."""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from trainers import COMMANDS, flags

SMALL_ROWS, ANSWERED_ROWS, COPIES = 8, 128, 100


def seconds(*argv: object) -> str:
    started = time.perf_counter()
    subprocess.run([COMMANDS / "zerotune", *map(str, argv)], capture_output=True, check=argv[-1] != "--sead")
    return f"{time.perf_counter() - started:.1f} s"


def main() -> None:
    model, rows = sys.argv[1], json.loads(Path(sys.argv[2]).read_bytes())
    print(f"--help: {seconds('train', '--help')}; a mistyped option: {seconds('train', '--sead')}")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        files = {count: folder / f"{count}.jsonl" for count in (SMALL_ROWS, ANSWERED_ROWS, COPIES * len(rows))}
        for count, path in files.items():
            path.write_text("".join(json.dumps(rows[index % len(rows)]) + "\n" for index in range(count)))
        data = flags(model_name_or_path=model, cache_dir=folder / "cache")
        seconds("train", *data, *flags(train_path=files[SMALL_ROWS], output_dir=folder / "run"))
        trained = flags(model_name_or_path=folder / "run")
        print(f"export: {seconds('export', *trained, '--output_dir', folder / 'merged')}")
        for count in (SMALL_ROWS, ANSWERED_ROWS):
            scored = flags(eval_path=files[count], cache_dir=folder / "cache")
            answered = flags(input_path=files[count], max_new_tokens=64)
            print(f"eval, {count} rows: {seconds('eval', *trained, *scored)}")
            print(f"generate, {count} rows of 64 tokens: {seconds('generate', *trained, *answered)}")
        for count in (SMALL_ROWS, COPIES * len(rows)):
            source = [*data, *flags(train_path=files[count], output_dir=folder / str(count))]
            print(f"plan, {count:,} rows: {seconds('plan', *source)}, and from the cache {seconds('plan', *source)}")
            print(f"shard, {count:,} rows from the cache: {seconds('shard', *source)}")


if __name__ == "__main__":
    main()
