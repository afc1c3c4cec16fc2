"""Takes saves. Training pauses for a copy in host memory, and goes on while a thread writes it."""

import json
import shutil
import time
from collections.abc import Callable
from concurrent import futures
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from zerotune import checksums, durable, ranks
from zerotune.config.options import OutputOptions
from zerotune.engine import optimizer_state, saves
from zerotune.engine.fragments import fragments, verify_fragments, whole_master
from zerotune.engine.hardware import host_memory
from zerotune.engine.memory import MASTER_BYTES
from zerotune.engine.output_dir import write_failure, write_status
from zerotune.engine.saves import RESUME, Save
from zerotune.errors import ReportedError
from zerotune.models.integrity import CHECKSUMS_FILE, is_weights_file, write_checksums
from zerotune.models.loading import DTYPES, gathered
from zerotune.models.structure import count_parameters, size_of
from zerotune.models.writing import is_finite, saved_tensors, write_model
from zerotune.run_folder import FINAL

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
        self.is_verified = False

    def save(self, save: Save, state: dict[str, Any], logs: list[Path], goes_on: bool) -> None:
        """All ranks call this. `logs` are flushed with the save. Unless training `goes_on`, it is whole on return."""
        self.wait()
        started = self.last_started = time.monotonic()
        aside = ranks.first(durable.aside_of(save.path) if ranks.rank() == 0 else None)
        assert aside
        weights, pieces = (
            self._collect_weights(save.step),
            optimizer_state.own_pieces(self.engine, fragments(self.engine)),
        )
        if not self.is_verified:  # After steps, so that even weights that start as zeros can be told apart.
            verify_fragments(self.engine)
            self.is_verified = True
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
                saves.prune(self.folder, save.step, self.limit, state["progress"])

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
        """`final` is the last save without its resume state. It is a copy, so that writing to it cannot harm that."""
        final = self.folder / FINAL
        aside = durable.aside_of(final)
        try:
            for path in save.path.rglob("*"):
                name = path.relative_to(save.path)
                if path.is_file() and name.parts[0] != RESUME:
                    (aside / name).parent.mkdir(parents=True, exist_ok=True)
                    shutil.copyfile(path, aside / name)
            # Only the weights': people edit a result's config and template.
            listed = save.state()["checksums"].items()
            write_checksums(
                aside,
                {name: checksum for name, checksum in listed if (aside / name).is_file() and is_weights_file(name)},
            )
            durable.publish(aside, final)
        except OSError as error:
            raise write_failure(final, error) from None
        finally:
            shutil.rmtree(aside, ignore_errors=True)

    def _collect_weights(self, step: int) -> dict[str, Tensor]:
        """On rank 0's host. In another type than training's, trained ones come from the optimizer's fp32 copy."""
        own, held = {fragment.parameter: fragment for fragment in fragments(self.engine)}, saved_tensors(self.model)
        copies: dict[Tensor, Tensor] = {}  # Tied weights stay one tensor.
        for tensor in dict.fromkeys(held.values()):
            whole = None
            if isinstance(tensor, nn.Parameter) and tensor.requires_grad and tensor.dtype != self.dtype:
                whole = whole_master(tensor, own.get(tensor), self.engine.device)
            with gathered([tensor] if whole is None else []):
                if ranks.rank() == 0:
                    dtype = (
                        self.dtype if isinstance(tensor, nn.Parameter) and tensor.is_floating_point() else tensor.dtype
                    )
                    copies[tensor] = (tensor if whole is None else whole).detach().to("cpu", dtype, copy=True)
        checked = (copy for tensor, copy in copies.items() if tensor.requires_grad or copy.dtype == torch.float16)
        if all(ranks.gather(all(map(is_finite, checked)))):
            return {name: copies[tensor] for name, tensor in held.items() if tensor in copies}
        if self.dtype != torch.float16:
            raise ReportedError(
                f"Training has diverged: after step {step} some weights are not finite, so they were not saved. "
                "Lower --learning_rate."
            )
        ranks.say("Some weights overflow fp16, so all are saved as bf16.")
        self.dtype = torch.bfloat16
        copies.clear()
        return self._collect_weights(step)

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
        written: dict[str, str] = {}  # each file's checksum

        def write_own_part() -> None:
            (aside / RESUME).mkdir(parents=True, exist_ok=True)
            for name, checksum in optimizer_state.write_pieces(pieces, aside / RESUME).items():
                written[f"{RESUME}/{name}"] = checksum
            if ranks.rank() == 0:
                write_model(self.model, weights, self.companions, aside)
                own = checksums.of_files(aside, {*aside.glob("*.*"), *(aside / name for name in self.companions)})
                write_checksums(aside, dict(sorted(own.items())))
                written.update(own | checksums.of_files(aside, [aside / CHECKSUMS_FILE]))

        def commit() -> None:
            shares = ranks.gather(written, self.group)
            if ranks.rank() == 0:
                facts = {
                    "files": saves.file_sizes(aside),
                    "checksums": {name: checksum for share in shares for name, checksum in share.items()},
                    "save_seconds": time.monotonic() - started,
                }
                _write_state(aside, state | facts, logs)
                durable.publish(aside, save.path)
                write_status(self.folder, "running", "", step=save.step)
                saves.prune(self.folder, save.step, self.limit, state["progress"])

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
    durable.write_bytes(folder / RESUME / saves.STATE_FILE, json.dumps(checksums.sealed(state), indent=2).encode())
