"""Failures that are reported in one message, without a traceback."""

import difflib
from collections.abc import Iterable


class ReportedError(Exception):
    """The run cannot go on, and the message says why."""

    status = 1


class UserError(ReportedError):
    """A mistake in options or files. The message names the place, the cause and the remedy."""

    status = 2


def suggestion(word: str, known: Iterable[str], prefix: str = "") -> str:
    """A sentence that offers the known word nearest to a mistyped one, or nothing."""
    nearest = difflib.get_close_matches(word, list(known), n=1, cutoff=0.7)
    return f" Did you mean {prefix}{nearest[0]}?" if nearest else ""
