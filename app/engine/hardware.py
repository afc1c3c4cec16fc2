"""What the machine offers, and how to make the most of its cores and allocator."""

import ctypes
import os
import platform
import socket
from dataclasses import dataclass

import psutil
import torch
from deepspeed.accelerator import get_accelerator

from zerotune import ranks
from zerotune.errors import UserError

M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4


@dataclass(frozen=True)
class Hardware:
    """The least that any rank has, so that all make the same choices."""

    name: str
    device: torch.device
    memory: int  # bytes for one rank: total, not free, so that choices repeat
    has_fast_bf16: bool
    has_fp16: bool

    @classmethod
    def survey(cls) -> "Hardware":
        accelerator = get_accelerator()
        device = torch.device(accelerator.device_name(ranks.local_rank()))
        neighbours = ranks.gather(socket.gethostname()).count(socket.gethostname())
        if device.type == "cpu":
            name, memory = "CPU", accelerator.total_memory() // neighbours
            fast_bf16 = torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
        elif device.type == "cuda":
            name, memory = torch.cuda.get_device_name(device), accelerator.total_memory(device.index)
            fast_bf16 = torch.cuda.is_bf16_supported(including_emulation=False)
        else:
            name, memory = device.type, accelerator.total_memory(device.index)
            fast_bf16 = accelerator.is_bf16_supported()
        everyone = ranks.gather((memory, bool(fast_bf16), bool(accelerator.is_fp16_supported())))
        return cls(name, device, *(min(column) for column in zip(*everyone, strict=True)))

    @property
    def is_gpu(self) -> bool:
        return self.device.type != "cpu"

    def precision(self, asked: str) -> str:
        if asked == "auto":
            return "bf16" if self.has_fast_bf16 else "fp16" if self.is_gpu and self.has_fp16 else "fp32"
        if asked == "fp16" and not self.has_fp16:
            raise UserError(f"This {self.name} cannot compute in fp16. Use --precision auto, bf16 or fp32.")
        return asked


def share_cores() -> None:
    """Launchers leave every rank with all the cores, and ranks that fight over them run many times slower."""
    process = psutil.Process()
    cores = process.cpu_affinity() if hasattr(process, "cpu_affinity") else list(range(os.cpu_count() or 1))
    rivals = ranks.gather((socket.gethostname(), cores)).count((socket.gethostname(), cores))
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(1, min(torch.get_num_threads(), len(cores)) // rivals))


def keep_freed_memory() -> None:
    """By default glibc hands large tensors back to the system, and each new one faults its pages in again."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_MAX, 0)
        libc.mallopt(M_TRIM_THRESHOLD, 2**31 - 1)
