"""A command's output folder, which the same command can fill again after a kill."""

import contextlib
import fcntl
import json
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from zerotune import durable
from zerotune.errors import UserError

FILESYSTEM_ENTRIES = {"lost+found"}  # A freshly made filesystem is empty but for this.
MOVING = ".moving.json"


@contextlib.contextmanager
def filling(folder: Path, last: tuple[str, ...]) -> Iterator[Path]:
    """Yields where to write. A new `folder` appears whole or not at all.

    One that exists may be a mount point, which nothing can replace. It gets its entries one by one, and at the end
    those named in `last`, without which it does not load.
    """
    if folder.is_file():
        raise UserError(f"--output_dir {folder} is a file. Choose a new or empty folder.")
    is_new = not folder.exists()
    aside = (folder.parent if is_new else folder) / f"{durable.ASIDE}{folder.name}"
    aside.mkdir(parents=True, exist_ok=True)
    with _alone_in(aside, folder):
        try:
            _undo_unfinished(aside, folder)
            if not is_new and {entry.name for entry in folder.iterdir()} - {aside.name} - FILESYSTEM_ENTRIES:
                raise UserError(f"--output_dir {folder} is not empty: it holds other work. Choose a new or empty one.")
            yield aside
            if is_new:
                durable.publish(aside, folder)
            else:
                _move_entries(aside, folder, last)
        finally:
            if aside.exists():
                _undo_unfinished(aside, folder)
                aside.rmdir()


@contextlib.contextmanager
def _alone_in(aside: Path, folder: Path) -> Iterator[None]:
    descriptor = os.open(aside, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UserError(f"Another command is writing to --output_dir {folder}. Choose another.") from None
        except OSError:  # NFS cannot lock a folder.
            pass
        yield
    finally:
        os.close(descriptor)


def _move_entries(aside: Path, folder: Path, last: tuple[str, ...]) -> None:
    durable.flush_tree(aside)
    names = sorted((entry.name for entry in aside.iterdir()), key=last.__contains__)
    durable.write_bytes(aside / MOVING, json.dumps(names).encode())
    for name in names:
        (aside / name).rename(folder / name)
    (aside / MOVING).unlink()
    durable.flush(folder)


def _undo_unfinished(aside: Path, folder: Path) -> None:
    moved = json.loads((aside / MOVING).read_bytes()) if (aside / MOVING).exists() else []
    for path in [*(folder / Path(name).name for name in moved), *aside.iterdir()]:
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)
