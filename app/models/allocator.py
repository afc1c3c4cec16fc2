"""How the process holds memory on Linux: little while weights load, and all that it has touched while it computes."""

import ctypes
import mmap
import os
import platform
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD, M_MMAP_MAX, M_ARENA_MAX = -1, -3, -4, -8
MADV_PAGEOUT = 21
HAS_GLIBC = platform.libc_ver()[0] == "glibc"


def keep_freed_memory() -> None:
    """By default glibc hands large tensors back to the system, and each new one faults its pages in again."""
    if HAS_GLIBC:
        ctypes.CDLL(None).mallopt(M_MMAP_MAX, 0)
        ctypes.CDLL(None).mallopt(M_TRIM_THRESHOLD, 2**31 - 1)
        ctypes.CDLL(None).mallopt(M_ARENA_MAX, 1)  # A thread's own heaps are handed back whatever the threshold.


@contextmanager
def frugal_loading() -> Iterator[None]:
    """Each weight that passes through would otherwise leave its pages behind: the file's, and a hole in the heap."""
    if not HAS_GLIBC:
        yield
        return
    ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 1 << 17)
    os.environ["HF_DEACTIVATE_ASYNC_LOAD"] = "1"  # A mode holds for one thread.
    with _ForgetCopiedPages():
        yield


class _ForgetCopiedPages(TorchFunctionMode):
    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        sources = args[1:2] if func is Tensor.copy_ else args[0] if func in (torch.stack, torch.cat) else ()
        if func is Tensor.to and result is not args[0]:
            sources = args[:1]
        for source in sources:
            # Memory that torch does not own cannot be resized.
            if isinstance(source, Tensor) and source.is_cpu and not source.untyped_storage().resizable():
                offset = source.data_ptr() % mmap.PAGESIZE
                start, length = ctypes.c_void_p(source.data_ptr() - offset), ctypes.c_size_t(source.nbytes + offset)
                ctypes.CDLL(None).madvise(start, length, MADV_PAGEOUT)
        return result
