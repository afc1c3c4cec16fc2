"""A run's folder: whether it may be used, and the records that say what ran there."""

import json
import shutil
from pathlib import Path
from typing import Any

import yaml

from zerotune.config.parsing import DERIVED_KEY
from zerotune.config.values import Values
from zerotune.engine.progress import METRICS_FILE
from zerotune.errors import UserError

CONFIG_FILE = "config.yaml"
CONFIG_HEADER = "# Written by zerotune. `zerotune train --config` on this file repeats the run.\n"
FINAL = "final"
# A batch job's log may be there before the job starts.
LOG_SUFFIXES = {".log", ".out", ".err"}


def claim(folder: Path) -> None:
    """Makes sure that the folder can be written and holds no work."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        entries = {entry.name for entry in folder.iterdir() if entry.suffix not in LOG_SUFFIXES}
        is_ours = CONFIG_FILE in entries and (folder / CONFIG_FILE).read_bytes().startswith(CONFIG_HEADER.encode())
    except OSError as error:
        raise UserError(f"Cannot use --output_dir {folder}: {error.strerror}. Choose another.") from None
    if is_ours and not (METRICS_FILE in entries and (folder / METRICS_FILE).stat().st_size):
        entries -= {CONFIG_FILE, "ds_config.json", METRICS_FILE, "tensorboard"}  # That run took no step.
    if entries:
        raise UserError(
            f"--output_dir {folder} already holds other work ({', '.join(sorted(entries)[:4])}). "
            "Choose a new or empty folder."
        )
    shutil.rmtree(folder / "tensorboard", ignore_errors=True)


def write_records(folder: Path, options: Values, derived: Values, ds_config: dict[str, Any]) -> None:
    text = yaml.safe_dump(options | {DERIVED_KEY: derived}, sort_keys=False, allow_unicode=True)
    try:
        (folder / CONFIG_FILE).write_text(CONFIG_HEADER + text, encoding="utf-8")
        (folder / "ds_config.json").write_text(json.dumps(ds_config, indent=2) + "\n")
    except OSError as error:
        raise UserError(f"Cannot write to --output_dir {folder}: {error.strerror}. Choose another.") from None
