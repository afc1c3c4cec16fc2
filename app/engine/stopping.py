"""Reasons to save and stop. Ranks agree on them between steps. Importing this is cheap."""

import signal
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from zerotune import ranks, slurm

STOP_FILE = "STOP"
LAUNCHERS = {"deepspeed", "ds", "deepspeed.launcher.launch", "torchrun", "torch.distributed.run"}
# For a step or save that is slower than any before, and for exiting: this share of the time limit, within bounds.
MARGIN_SHARE, LEAST_MARGIN, MOST_MARGIN = 0.05, 3, 120
# After the ranks have ended, the batch script reads the status, perhaps in a new container, and requeues.
REQUEUE_SECONDS = 15


class Stop(NamedTuple):
    reason: str
    asks_for_more_time: bool  # Nobody wanted the run to end, so a batch job should requeue itself.


class Stopped(Exception):
    def __init__(self, stop: Stop) -> None:
        self.stop = stop


@dataclass
class _Process:
    started: float = field(default_factory=time.monotonic)
    launchers: list[psutil.Process] = field(default_factory=list)
    received: signal.Signals | None = None


_process = _Process()


def note_start() -> None:
    """Before the slow imports: the time limit counts from here, and a launcher may be gone soon."""
    _process.started = time.monotonic()
    signal.signal(signal.SIGUSR1, _note_signal)
    # Only launchers: a shell that ends does not stop what it started with nohup.
    for parent in psutil.Process().parents():
        try:
            if not LAUNCHERS & {Path(word).name for word in parent.cmdline()[:4]}:
                break
        except psutil.Error:
            break
        _process.launchers.append(parent)


def _note_signal(number: int, _: Any) -> None:
    _process.received = signal.Signals(number)
    if number == signal.SIGINT:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        ranks.say("Saving after this step. Press Ctrl-C again to end at once.")


def _is_gone(process: psutil.Process) -> bool:
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


class Stopper:
    """From its creation on, signals that would kill the process wait for `check`."""

    def __init__(self, folder: Path, time_limit: float | None) -> None:
        self.stop_file = folder / STOP_FILE
        self.deadlines: dict[str, float] = {}
        if time_limit:
            self.deadlines["--time_limit"] = _process.started + time_limit
        if ranks.rank() == 0 and (left := slurm.seconds_left()) is not None:
            self.deadlines["Slurm's time limit"] = time.monotonic() + left - REQUEUE_SECONDS
        self.checked = time.monotonic()
        self.gaps: list[float] = []
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            if signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, _note_signal)

    def check(self, save_seconds: float) -> None:
        """All ranks call this between pieces of work, and all raise `Stopped` if one has a reason."""
        now = time.monotonic()
        self.gaps, self.checked = [*self.gaps[-50:], now - self.checked], now
        if stop := ranks.first(self._own_reason(now + 1.5 * (max(self.gaps) + save_seconds))):
            raise Stopped(stop)

    def skip_gap(self) -> None:
        """The time since the last check went into a save, which `check` allows for apart."""
        self.checked = time.monotonic()

    def _own_reason(self, saved_after_next_piece: float) -> Stop | None:
        if ranks.rank() == 0 and self.stop_file.exists():
            self.stop_file.unlink(missing_ok=True)
            return Stop(f"the file {STOP_FILE} asked for it", False)
        if _process.received:
            return Stop(f"it received {_process.received.name}", _process.received == signal.SIGUSR1)
        if any(map(_is_gone, _process.launchers)):
            return Stop("its launcher is gone", False)
        for name, deadline in self.deadlines.items():
            margin = min(MOST_MARGIN, max(LEAST_MARGIN, MARGIN_SHARE * (deadline - _process.started)))
            if saved_after_next_piece + margin > deadline:
                return Stop(f"{name} is near", True)
        return None
