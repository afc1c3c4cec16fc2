"""What the machine offers, and how to make the most of its cores and allocator."""

import math
import os
import re
import resource
import socket
import sys
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch

from zerotune import ranks
from zerotune.errors import UserError

# Dense 16-bit teraflops from the maker's data sheets, by a part of the device's name. The first match counts.
PEAK_TERAFLOPS = {
    "B200": 2250, "H100 PCIe": 756, "H100 NVL": 835, "H200 NVL": 835, "H100": 989, "H200": 989, "A100": 312,
    "A800": 312, "L40S": 362, "A40": 150, "V100": 125, "A10": 125, "L4": 121, "T4": 65,
}  # fmt: skip


@dataclass(frozen=True)
class Hardware:
    """The least that any rank has, so that all make the same choices."""

    name: str
    device: torch.device
    memory: int  # bytes for one rank: total, not free, so that choices repeat
    has_fast_bf16: bool
    ranks: int
    neighbours: int  # ranks on one host, at most
    threads: int = 1  # divides the count of every rank

    @classmethod
    def survey(cls) -> "Hardware":
        neighbours = max(Counter(ranks.gather(socket.gethostname())).values())
        if _uses_gpus():
            device = torch.device("cuda", ranks.local_rank() % torch.cuda.device_count())
            properties = torch.cuda.get_device_properties(device)
            name, memory = properties.name, properties.total_memory
            own = (socket.gethostname(), os.environ.get("CUDA_VISIBLE_DEVICES"), device.index)
            if len(set(ranks.gather(own))) < ranks.count():
                raise UserError("There are more ranks than GPUs. Start one rank for each GPU.")
            fast_bf16 = torch.cuda.is_bf16_supported(including_emulation=False)
        else:
            device, name, memory = torch.device("cpu"), "CPU", host_memory() // neighbours
            fast_bf16 = torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
        memories, abilities, threads = zip(*ranks.gather((memory, fast_bf16, torch.get_num_threads())), strict=True)
        return cls(name, device, min(memories), all(abilities), ranks.count(), neighbours, math.gcd(*threads))

    @classmethod
    def imagined(cls, gpus: int, gigabytes: float) -> "Hardware":
        return cls(f"GPU of {gigabytes:g} GB", torch.device("cuda"), int(gigabytes * 2**30), True, gpus, min(gpus, 8))

    @property
    def has_fp16(self) -> bool:
        if self.is_gpu:
            return True
        from deepspeed.accelerator import get_accelerator  # slow to import

        return bool(get_accelerator().is_fp16_supported())

    @property
    def peak_rate(self) -> float | None:
        return next(
            (1e12 * rate for part, rate in PEAK_TERAFLOPS.items() if re.search(rf"\b{part}\b", self.name)), None
        )

    def peak_memory(self) -> int:
        if self.is_gpu:
            return torch.cuda.max_memory_reserved(self.device)
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)

    @property
    def is_gpu(self) -> bool:
        return self.device.type != "cpu"

    def precision(self, asked: str) -> str:
        if asked == "auto":
            return "bf16" if self.has_fast_bf16 else "fp16" if self.is_gpu else "fp32"
        if asked == "fp16" and not self.has_fp16:
            raise UserError(f"This {self.name} cannot compute in fp16. Use --precision auto, bf16 or fp32.")
        return asked


def _uses_gpus() -> bool:
    if os.environ.get("DS_ACCELERATOR") == "cpu" or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return False
    if not torch.cuda.is_available() and any(Path("/dev").glob("nvidia[0-9]*")):
        raise UserError(
            f"This machine has an NVIDIA GPU that torch {torch.__version__} cannot use. Install a build of torch for "
            "the CUDA version that nvidia-smi shows, or set DS_ACCELERATOR=cpu to run on the CPU."
        )
    return torch.cuda.is_available()


def host_memory(free: bool = False) -> int:
    """A container or a Slurm job may be held to less than the machine has."""
    memory = psutil.virtual_memory()
    amounts = [memory.available if free else memory.total]
    membership = Path("/proc/self/cgroup")
    for v1, group in re.findall(r"^\d+:(memory)?:/(.*)", membership.read_text() if membership.exists() else "", re.M):
        for folder in (Path("/sys/fs/cgroup", v1, part) for part in (group, *Path(group).parents)):
            file = folder / ("memory.limit_in_bytes" if v1 else "memory.max")
            if file.exists() and (limit := file.read_text().strip()).isdecimal():
                used = re.search(r"^(?:anon|total_rss) (\d+)", (folder / "memory.stat").read_text(), re.M)
                amounts.append(int(limit) - (int(used[1]) if free and used else 0))
    return min(amounts)


def share_cores() -> None:
    """Launchers leave every rank with all the cores, and ranks that fight over them run many times slower."""
    process = psutil.Process()
    cores = process.cpu_affinity() if hasattr(process, "cpu_affinity") else list(range(os.cpu_count() or 1))
    rivals = ranks.gather((socket.gethostname(), cores)).count((socket.gethostname(), cores))
    if "TORCHELASTIC_RUN_ID" in os.environ and os.environ.get("OMP_NUM_THREADS") == "1":  # torchrun's, not the user's
        torch.set_num_threads(max(1, min(psutil.cpu_count(logical=False) or 1, len(cores)) // rivals))
    elif "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(1, min(torch.get_num_threads(), len(cores)) // rivals))
