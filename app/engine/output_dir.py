"""A run's folder: whether it may be used, who holds it, and the records that say what runs there."""

import errno
import fcntl
import json
import os
import time
from pathlib import Path
from typing import Any

import yaml

from zerotune import durable, ranks
from zerotune.config.parsing import DERIVED_KEY
from zerotune.config.values import Values
from zerotune.errors import ReportedError, UserError, cause_and_remedy
from zerotune.run_folder import DS_CONFIG_FILE, PREDICTIONS, RUN_FILE, STATUS_FILE, save_folders

CONFIG_FILE = "config.yaml"
CONFIG_HEADER = "# Written by zerotune. `zerotune train --config` on this file repeats the run.\n"
LOCK_FILE = ".zerotune.lock"
# A batch job's log may be there before the job starts.
LOG_SUFFIXES = {".log", ".out", ".err"}
LOCK_PATIENCE = 3  # seconds, for a job that is just dying


def claim(folder: Path) -> None:
    """All ranks call this. Rank 0 holds the folder until its process ends, however it ends."""
    proof = None
    if ranks.rank() == 0:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            _refuse_other_work(folder)
            _lock(folder)
            durable.sweep(folder)
            proof = durable.aside_of(folder / "proof")
            proof.touch()
        except OSError as error:
            raise UserError(
                f"Cannot use --output_dir {folder}: {cause_and_remedy(error, folder)}, or choose another."
            ) from None
    proof = ranks.first(proof)
    assert proof
    is_shared = all(ranks.gather(proof.exists()))
    if ranks.rank() == 0:
        proof.unlink()
    if not is_shared:
        raise UserError(f"Not every node sees --output_dir {folder}, and each saves there. Use a shared filesystem.")


def _refuse_other_work(folder: Path) -> None:
    entries = {entry.name for entry in folder.iterdir() if entry.suffix not in LOG_SUFFIXES}
    others = {name for name in entries - {LOCK_FILE, STATUS_FILE, PREDICTIONS} if not name.startswith(durable.ASIDE)}
    if (RUN_FILE in entries or save_folders(folder)) and (LOCK_FILE in entries or STATUS_FILE in entries):
        return
    if others or entries == {STATUS_FILE}:
        raise UserError(
            f"--output_dir {folder} already holds other work ({', '.join(sorted(others or entries)[:4])}). "
            "Choose a new or empty folder."
        )


def _lock(folder: Path) -> None:
    # Unlike flock's, this lock does not pass to forked workers, which might outlive the job.
    descriptor = os.open(folder / LOCK_FILE, os.O_RDWR | os.O_CREAT, 0o666)
    deadline = time.monotonic() + LOCK_PATIENCE
    while True:
        try:
            return fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno not in (errno.EACCES, errno.EAGAIN):
                raise UserError(
                    f"The filesystem of --output_dir {folder} has no locks, which keep two jobs apart. Choose another."
                ) from None
            if time.monotonic() > deadline:
                raise UserError(
                    f"Another job is writing to --output_dir {folder}. Wait for it, or choose another."
                ) from None
        time.sleep(0.1)


def is_held(folder: Path) -> bool:
    """Whether another process trains there now."""
    try:
        with (folder / LOCK_FILE).open("rb") as file:
            fcntl.lockf(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return error.errno in (errno.EACCES, errno.EAGAIN)
    return False


def write_json(path: Path, content: dict[str, Any]) -> None:
    write_text(path, json.dumps(content, indent=2, ensure_ascii=False) + "\n")


def write_text(path: Path, text: str) -> None:
    write_bytes(path, text.encode(errors="backslashreplace"))


def write_bytes(path: Path, content: bytes) -> None:
    try:
        durable.write_bytes(path, content)
    except OSError as error:
        raise write_failure(path, error) from None


def write_failure(path: Path, error: Exception) -> ReportedError:
    return ReportedError(
        f"Cannot write {path}: {cause_and_remedy(error, path)}, then run the same command: "
        "it resumes from the last save."
    )


def write_config(folder: Path, options: Values, derived: Values, ds_config: dict[str, Any]) -> None:
    text = yaml.safe_dump(options | {DERIVED_KEY: derived}, sort_keys=False, allow_unicode=True)
    write_text(folder / CONFIG_FILE, CONFIG_HEADER + text)
    write_json(folder / DS_CONFIG_FILE, ds_config)


def write_status(folder: Path, state: str, message: str, **facts: Any) -> None:
    """`state` is running, stopped, finished or failed."""
    write_json(folder / STATUS_FILE, {"state": state, "message": message, "requeue": False} | facts)
