"""Files and folders that are whole or absent, whenever the process or the machine dies."""

import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

ASIDE = ".partial-"


def aside_of(path: Path) -> Path:
    """A hidden name beside `path` that no other writer has."""
    return path.with_name(f"{ASIDE}{uuid.uuid4().hex[:8]}-{path.name}")


def flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def writing(path: Path) -> Iterator[BinaryIO]:
    aside = aside_of(path)
    try:
        with aside.open("wb") as file:
            yield file
        flush(aside)
        aside.rename(path)
    finally:
        aside.unlink(missing_ok=True)


def write_bytes(path: Path, content: bytes) -> None:
    with writing(path) as file:
        file.write(content)


def flush_tree(folder: Path) -> None:
    for path in folder.rglob("*"):
        if path.is_file():  # The safetensors library makes its files private, whatever the umask.
            path.chmod(folder.stat().st_mode & 0o666)
        flush(path)
    flush(folder)


def publish(aside: Path, folder: Path) -> None:
    """Flushes `aside` and gives it the name `folder`, in place of whatever had it."""
    flush_tree(aside)
    replaced = folder.rename(aside_of(folder)) if folder.exists() else None
    aside.rename(folder)
    flush(folder.parent)
    if replaced:
        shutil.rmtree(replaced, ignore_errors=True)


def remove(path: Path, within: Path) -> None:
    """Renames first, so that half a folder never stands under its name. `sweep(within)` clears what is left."""
    shutil.rmtree(path.rename(aside_of(within / path.name)), ignore_errors=True)


def sweep(folder: Path) -> None:
    for path in folder.glob(f"{ASIDE}*"):
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path, ignore_errors=True)
        else:
            path.unlink()
