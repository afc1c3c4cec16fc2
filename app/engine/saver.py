"""Takes saves. Training pauses for a copy in host memory, and goes on while a thread writes it."""

import contextlib
import json
import shutil
import time
from collections.abc import Callable
from concurrent import futures
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from deepspeed.utils import safe_get_full_fp32_param
from torch import Tensor, nn

from zerotune import durable, ranks
from zerotune.config.options import OutputOptions
from zerotune.engine import optimizer_state, saves
from zerotune.engine.fragments import unsharded_masters
from zerotune.engine.hardware import host_memory
from zerotune.engine.memory import MASTER_BYTES
from zerotune.engine.output_dir import FINAL, write_failure
from zerotune.engine.saves import RESUME, Save
from zerotune.errors import ReportedError
from zerotune.models.loading import DTYPES, gathered
from zerotune.models.structure import count_parameters, size_of
from zerotune.models.writing import saved_tensors, write_model

# Until a save has been timed: a slow shared filesystem, in bytes a second.
ASSUMED_DISK_SPEED = 200e6
# A kill should cost at most this many seconds, if saving that often takes under a twentieth of the time.
LONGEST_UNSAVED = 1800


class Saver:
    def __init__(
        self,
        engine: Any,
        model: Any,
        companions: dict[Path, bytes],
        options: OutputOptions,
        neighbours: int,
        seconds: float | None,
    ) -> None:
        """`model` may be PEFT's wrapper. `neighbours` are the ranks on this host; `seconds` what the last save took."""
        assert options.output_dir and options.save_dtype
        self.engine, self.model, self.companions, self.neighbours = engine, model, companions, neighbours
        self.folder, self.limit, self.dtype = options.output_dir, options.save_total_limit, DTYPES[options.save_dtype]
        size = MASTER_BYTES * count_parameters(model, trainable_only=True)
        size += self.dtype.itemsize * sum(map(size_of, saved_tensors(model).values()))
        self.seconds = seconds or 1 + size / ASSUMED_DISK_SPEED
        self.last_started = time.monotonic()
        self.group = ranks.new_host_group()
        self.thread = ThreadPoolExecutor(1)
        self.pending: list[Future[None]] = []

    def save(self, save: Save, state: dict[str, Any], logs: list[Path], goes_on: bool) -> None:
        """All ranks call this. `logs` are flushed with the save. Unless training `goes_on`, it is whole on return."""
        self.wait()
        started = self.last_started = time.monotonic()
        aside = ranks.first(durable.aside_of(save.path) if ranks.rank() == 0 else None)
        assert aside
        weights, pieces = self._collect_weights(), optimizer_state.own_pieces(self.engine)
        state = state | {"format": saves.RESUME_FORMAT, "optimizer": optimizer_state.counters(self.engine)}
        size = self.neighbours * sum(tensor.nbytes for _, tensor in pieces.values())
        overlaps = all(ranks.gather(goes_on and size < host_memory(free=True) / 2))
        if overlaps:
            pieces = {name: (start, tensor.to("cpu", copy=True)) for name, (start, tensor) in pieces.items()}
        self.pending.append(self.thread.submit(self._write, save, aside, weights, pieces, state, logs, started))
        if not overlaps:
            self.wait()

    def amend(self, save: Save, state: dict[str, Any], logs: list[Path]) -> None:
        """All ranks call this, to bring the newest save's `state` up to date with an evaluation."""

        def rewrite() -> None:
            if ranks.rank() == 0:
                _write_state(save.path, save.state() | state, logs)
                saves.prune(self.folder, save.step, self.limit, state["progress"]["best_save"])

        self.pending.append(self.thread.submit(self._together, rewrite, save))

    def is_overdue(self) -> bool:
        return time.monotonic() - self.last_started > max(LONGEST_UNSAVED, 20 * self.seconds)

    def poll(self) -> None:
        """Raises the error of a save that has failed."""
        while self.pending and self.pending[0].done():
            self.pending.pop(0).result()

    def wait(self) -> None:
        futures.wait(self.pending)
        self.poll()

    @property
    def seconds_to_stop(self) -> float:
        return self.seconds * (2 if self.pending else 1)

    def publish_final(self, save: Save) -> None:
        """`final` is the last save without its resume state. Where links work, the weights take no more room."""

        def link_or_copy(source: str, target: str) -> None:
            with contextlib.suppress(OSError):
                if source.endswith(".safetensors"):
                    return Path(target).hardlink_to(source)
            shutil.copyfile(source, target)
            return None

        final = self.folder / FINAL
        aside = durable.aside_of(final)
        try:
            shutil.copytree(save.path, aside, ignore=shutil.ignore_patterns(RESUME), copy_function=link_or_copy)
            durable.publish(aside, final)
        except OSError as error:
            shutil.rmtree(aside, ignore_errors=True)
            raise write_failure(final, error) from None

    def _collect_weights(self) -> dict[str, Tensor]:
        """On rank 0's host. In another type than training's, trained ones come from the optimizer's fp32 copy."""
        masters, held = unsharded_masters(self.engine), saved_tensors(self.model)
        copies: dict[Tensor, Tensor] = {}  # Tied weights stay one tensor.
        for tensor in dict.fromkeys(held.values()):
            whole = None
            if tensor.requires_grad and tensor.dtype != self.dtype:
                whole = safe_get_full_fp32_param(tensor) if self.engine.zero_optimization() else masters.get(tensor)
            with gathered([tensor] if whole is None else []):
                if ranks.rank() == 0:
                    dtype = (
                        self.dtype if isinstance(tensor, nn.Parameter) and tensor.is_floating_point() else tensor.dtype
                    )
                    copies[tensor] = (tensor if whole is None else whole).detach().to("cpu", dtype, copy=True)
        overflows = self.dtype == torch.float16 and not all(copy.isfinite().all() for copy in copies.values())
        if any(ranks.gather(overflows)):
            ranks.say("Some weights overflow fp16, so all are saved as bf16.")
            self.dtype = torch.bfloat16
            copies.clear()
            return self._collect_weights()
        return {name: copies[tensor] for name, tensor in held.items() if tensor in copies}

    def _write(
        self,
        save: Save,
        aside: Path,
        weights: dict[str, Tensor],
        pieces: optimizer_state.Pieces,
        state: dict[str, Any],
        logs: list[Path],
        started: float,
    ) -> None:
        def write_own_part() -> None:
            (aside / RESUME).mkdir(parents=True, exist_ok=True)
            optimizer_state.write_pieces(pieces, aside / RESUME)
            if ranks.rank() == 0:
                write_model(self.model, weights, self.companions, aside)

        def commit() -> None:
            if ranks.rank() == 0:
                facts = {"files": saves.file_sizes(aside), "save_seconds": time.monotonic() - started}
                _write_state(aside, state | facts, logs)
                durable.publish(aside, save.path)
                saves.prune(self.folder, save.step, self.limit, state["progress"]["best_save"])

        try:
            self._together(write_own_part, save)
            self._together(commit, save)
        finally:
            shutil.rmtree(aside, ignore_errors=True)
        self.seconds = time.monotonic() - started

    def _together(self, action: Callable[[], None], save: Save) -> None:
        """Waits for every rank's thread, and raises in all if one fails."""
        failure = None
        try:
            action()
        except Exception as error:  # Whatever it is, the other threads must hear of it.
            failure = str(write_failure(save.path, error))
        if failure := ranks.first(failure, self.group):
            raise ReportedError(failure)


def _write_state(folder: Path, state: dict[str, Any], logs: list[Path]) -> None:
    for log in logs:
        durable.flush(log)
    durable.write_bytes(folder / RESUME / saves.STATE_FILE, json.dumps(state, indent=2).encode())
