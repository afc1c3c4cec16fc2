"""Failures that are reported in one message, without a traceback."""

import difflib
import errno
import os
from collections.abc import Iterable
from pathlib import Path


class ReportedError(Exception):
    """The run cannot go on, and the message says why."""

    status = 1


class UserError(ReportedError):
    """A mistake in options or files. The message names the place, the cause and the remedy."""

    status = 2


# What a machine can run out of, at any call.
EXHAUSTED = (errno.ENOSPC, errno.EDQUOT, errno.EMFILE, errno.ENFILE)


def cause_and_remedy(error: Exception, path: Path) -> str:
    """For a failure to write at `path`. It ends in an order, without a full stop."""
    cause = getattr(error, "strerror", None) or str(error).partition("\n")[0]
    number = getattr(error, "errno", None)
    if number in (errno.EMFILE, errno.ENFILE):
        return f"{cause}. Raise the limit with ulimit -n, or put many sources into one folder"
    if number in (errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOTDIR, errno.EEXIST):
        return f"{cause}. Make sure that it is a place that you may write to"
    disk = os.statvfs(next(place for place in (path, *path.absolute().parents) if os.path.exists(place)))  # noqa: PTH110
    # Cleaning up after the failure has given a few back.
    if disk.f_files and disk.f_favail < 64 and disk.f_bavail > disk.f_blocks / 2:
        return f"{cause}. Its filesystem has space, but no inodes left (see df -i). Delete some files"
    return f"{cause}. Make room"


def suggestion(word: str, known: Iterable[str], prefix: str = "") -> str:
    """A sentence that offers the known word nearest to a mistyped one, or nothing."""
    nearest = difflib.get_close_matches(word, list(known), n=1, cutoff=0.7)
    return f" Did you mean {prefix}{nearest[0]}?" if nearest else ""
