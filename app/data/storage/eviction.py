"""Bounds the token cache's size, and tells every process which stores are in use."""

import collections
import contextlib
import fcntl
import functools
import os
import re
from pathlib import Path

# One file serves all stores, so that a run needs no descriptor for each: a store's key picks the byte to lock.
IN_USE_FILE = "in-use.lock"
# A store, its writer's lock and leftovers, or the note of a large file's digest. Nothing else is ever removed.
OWN_FILE = re.compile(r"(?:\.partial-\w+-)?([0-9a-f]{40})\.(?:tokens|lock|digest)")

_used_here: set[tuple[Path, str]] = set()  # A process does not run into its own locks.


@functools.cache
def _lock_file(folder: Path) -> int:
    """Never closed: closing any descriptor of a file drops all of this process's locks on it."""
    try:
        return os.open(folder / IN_USE_FILE, os.O_RDWR | os.O_CREAT, 0o666)
    except OSError:  # A cache that is only readable is still protected from those who may write to it.
        return os.open(folder / IN_USE_FILE, os.O_RDONLY)


def _lock(folder: Path, key: str, kind: int) -> None:
    fcntl.lockf(_lock_file(folder), kind, 1, int(key[:15], 16))


def mark_in_use(store: Path) -> None:
    """Until this process ends, however it ends. The store need not exist yet."""
    _used_here.add((store.parent, store.stem))
    with contextlib.suppress(OSError):
        store.parent.mkdir(parents=True, exist_ok=True)
        _lock(store.parent, store.stem, fcntl.LOCK_SH)
        os.utime(store)


def evict(folder: Path, most_bytes: float) -> None:
    """Removes the stores that were used longest ago. Without file locks, none is known to be unused."""
    entries: dict[str, dict[Path, os.stat_result]] = collections.defaultdict(dict)
    for path in folder.iterdir():
        if match := OWN_FILE.fullmatch(path.name):
            with contextlib.suppress(FileNotFoundError):
                entries[match[1]][path] = path.stat()
    size = sum(status.st_size for files in entries.values() for status in files.values())
    for key in sorted(entries, key=lambda key: max(status.st_mtime for status in entries[key].values())):
        if size <= most_bytes:
            return
        if (folder, key) in _used_here:
            continue
        with contextlib.suppress(OSError):
            _lock(folder, key, fcntl.LOCK_EX | fcntl.LOCK_NB)
            try:
                for path, status in entries[key].items():
                    path.unlink(missing_ok=True)
                    size -= status.st_size
            finally:
                _lock(folder, key, fcntl.LOCK_UN)
