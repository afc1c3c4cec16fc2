"""Who this process is among the ranks, and how ranks agree. Importing this is cheap."""

import contextlib
import functools
import os
import signal
import socket
import sys
import threading
from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar

import psutil

from zerotune.errors import ReportedError

T = TypeVar("T")

# One rank may read data or write weights for long while the others wait.
PATIENCE = timedelta(days=1)
LOST_PEER = "ends, because another rank has. If none reports an error, the system killed one, often for memory."


class AgreedError(ReportedError):
    """An error that all ranks know of."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


def rank() -> int:
    return int(os.environ.get("RANK", 0))


def count() -> int:
    return int(os.environ.get("WORLD_SIZE", 1))


def local_rank() -> int:
    return int(os.environ.get("LOCAL_RANK", 0))


def say(text: str) -> None:
    """Tells the user something, once. Standard output stays free for results."""
    if rank() == 0:
        with contextlib.suppress(OSError):  # A closed terminal or a full log must not keep a run from saving.
            print(text, file=sys.stderr, flush=True)


@functools.cache
def connect() -> Any:
    """Starts torch's default group on the device's backend, and returns a host-side group for agreeing."""
    import torch.distributed as dist
    from deepspeed.accelerator import get_accelerator

    for name, value in (("RANK", rank()), ("WORLD_SIZE", count()), ("LOCAL_RANK", local_rank())):
        os.environ[name] = str(value)
    if count() > 1 and (interface := _interface_to_master()):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
    accelerator = get_accelerator()
    accelerator.set_device(local_rank() % max(1, accelerator.device_count()))  # Too many ranks are reported later.
    # A lone rank needs no port, so it cannot collide with another job.
    store = dist.HashStore() if count() == 1 else None
    dist.init_process_group(accelerator.communication_backend_name(), store=store, rank=rank(), world_size=count())
    if count() > 1:
        _lifeline()
    return new_host_group()


@functools.cache
def _lifeline() -> tuple[Any, threading.Thread]:
    """Ends this rank when the next one's socket closes. A rank that waits inside NCCL would not notice for minutes."""
    import torch
    import torch.distributed as dist

    def wait_for_goodbye() -> None:
        try:
            dist.recv(torch.zeros(1), (rank() + 1) % count(), group)
        except RuntimeError:
            with contextlib.suppress(OSError):
                print(f"zerotune: Rank {rank()} {LOST_PEER}", file=sys.stderr, flush=True)
            os._exit(1)

    group = dist.new_group(backend="gloo", timeout=timedelta(days=3650))
    thread = threading.Thread(target=wait_for_goodbye, daemon=True)
    thread.start()
    return group, thread


def _interface_to_master() -> str | None:
    """Gloo tells other hosts the address of this one's name. Many systems make that a loopback address: a hang."""
    with contextlib.suppress(OSError):
        if not socket.gethostbyname(socket.gethostname()).startswith("127."):
            return None
    with contextlib.suppress(OSError), socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.connect((os.environ.get("MASTER_ADDR", "localhost"), 1))  # Picks a route, and sends nothing.
        for name, entries in psutil.net_if_addrs().items():
            if probe.getsockname()[0] in (entry.address for entry in entries):
                return name
    return None


def new_host_group() -> Any:
    """Each thread that agrees on things needs a group of its own."""
    import torch.distributed as dist

    return dist.new_group(backend="gloo", timeout=PATIENCE)


def gather(value: T, group: Any = None) -> list[T]:
    """Every rank's value. If a rank has come here through `agree_on`, all raise its error."""
    if count() == 1:
        return [value]
    import torch
    import torch.distributed as dist

    group = group or connect()
    values: list[Any] = [None] * count()
    # Most calls, one in every step, find that no rank has anything to tell.
    tellers = torch.tensor([int(value is not None)])
    dist.all_reduce(tellers, group=group)
    if tellers:
        dist.all_gather_object(values, value, group=group)
    for other in values:
        if isinstance(other, dict) and "agreed_error" in other:
            raise AgreedError(*other["agreed_error"])
    return values


def first(value: T | None, group: Any = None) -> T | None:
    """The value of the lowest rank that has one."""
    return next((other for other in gather(value, group) if other is not None), None)


def from_first(action: Callable[[], T]) -> T:
    """What `action` gives on rank 0, where alone it runs. Nodes may see a shared folder differently for a while."""
    return gather([action()] if rank() == 0 else [])[0][0]


def check_in() -> None:
    """Waits for all ranks. Call it between work that may fail on one rank and the next collective."""
    gather(None)


def agree_on(error: ReportedError) -> ReportedError:
    """Hands this rank's error to the others at their next `gather`, and returns the one that all report."""
    if not isinstance(error, AgreedError):
        try:
            gather({"agreed_error": (str(error), error.status)})
        except AgreedError as agreed:
            return agreed
    return error


def disconnect() -> None:
    """Leaves together: a launcher kills the remaining ranks as soon as one exits with an error."""
    if connect.cache_info().currsize:
        import torch
        import torch.distributed as dist

        if count() > 1:
            signal.signal(signal.SIGTERM, signal.SIG_IGN)  # A slower rank keeps its exit status, which would be 143.
            group, thread = _lifeline()
            dist.send(torch.zeros(1), (rank() - 1) % count(), group)
            thread.join()
            _lifeline.cache_clear()
        dist.barrier(group=connect())
        dist.destroy_process_group()
        connect.cache_clear()
