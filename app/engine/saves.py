"""The saves in a run's folder: when they are taken, whether they are whole, and which are kept."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from zerotune import checksums, durable, ranks
from zerotune.config.derived import RunLength
from zerotune.config.options import OutputOptions
from zerotune.errors import UserError
from zerotune.models.integrity import first_changed
from zerotune.run_folder import BEST, read_json, save_folders

RESUME = "resume"
STATE_FILE = "state.json"
RESUME_FORMAT = 2
FORMAT_1_KEYS = {"run", "progress", "logs", "optimizer", "files"}
RESUMABLE_SAVES = 2
KEPT_EPOCHS = 5  # of a run without --save_total_limit


@dataclass(frozen=True)
class SaveSchedule:
    """A spare save serves only to resume from, and goes when newer ones exist."""

    options: OutputOptions
    length: RunLength

    def is_due(self, step: int) -> bool:
        return step % self.length.steps_per_epoch == 0 or self.is_kept(step)

    def is_kept(self, step: int) -> bool:
        return step == self.length.total_steps or any(step % period == 0 for period in self._periods)

    @property
    def kept_count(self) -> int:
        before_last, (asked, epochs) = self.length.total_steps - 1, self._periods
        count = 1 + before_last // asked + before_last // epochs - before_last // math.lcm(asked, epochs)
        return min(count, self.options.save_total_limit or count)

    @property
    def _periods(self) -> tuple[int, int]:
        total, per_epoch = self.length.total_steps, self.length.steps_per_epoch
        epochs = 1 if self.options.save_total_limit else math.ceil(total / per_epoch / KEPT_EPOCHS)
        return self.options.save_model_step or total, epochs * per_epoch


@dataclass(frozen=True)
class Save:
    step: int
    path: Path

    @classmethod
    def at(cls, folder: Path, epoch: int, step: int) -> "Save":
        return cls(step, folder / f"epoch-{epoch}-step-{step}")

    @property
    def has_state(self) -> bool:
        return (self.path / RESUME).is_dir()

    def state(self) -> dict[str, Any]:
        """Nothing if it is missing or damaged."""
        stored = read_json(self.path / RESUME / STATE_FILE)
        version = stored.get("format")
        if isinstance(version, int) and version > RESUME_FORMAT:
            raise UserError(
                f"{self.path} was written by a newer zerotune. Upgrade to resume from it. "
                "If none has run there, that save is damaged: remove it."
            )
        if version == 1 and checksums.SEAL not in stored:  # It has no checksums, only its files' sizes.
            return stored | {"checksums": {}} if stored.keys() >= FORMAT_1_KEYS else {}
        return checksums.unsealed(stored)

    def damage(self) -> str | None:
        """All ranks call this."""
        if not (state := ranks.from_first(self.state)):
            return f"{RESUME}/{STATE_FILE} is missing or cut short, or has changed"
        sizes = ranks.from_first(lambda: file_sizes(self.path))
        for name, size in state["files"].items():
            if sizes.get(name, -1) < size:
                return f"{name} is missing or cut short"
        name = first_changed(self.path, state["checksums"])
        return f"{name} has changed since it was written" if name else None


def file_sizes(folder: Path) -> dict[str, int]:
    return {path.relative_to(folder).as_posix(): path.stat().st_size for path in folder.rglob("*") if path.is_file()}


def saves_in(folder: Path) -> list[Save]:
    """The newest first."""
    return [Save(step, path) for step, path in save_folders(folder)]


def drop_states_after(folder: Path, step: int) -> None:
    """They were passed over as damaged, and must not count among the saves that a run can resume from."""
    for save in saves_in(folder):
        if save.step > step and save.has_state:
            durable.remove(save.path / RESUME, within=folder)


def prune(folder: Path, step: int, limit: int | None, progress: dict[str, Any]) -> None:
    """After the save of `step` is whole. Later saves are left from before damage, and are replaced in their turn."""
    best = progress["best_save"]
    if best:
        _link_best(folder, best)
    # These keep their resume state too, from which the test sets are scored.
    bests = {best}
    kept = resumable = 0
    for save in saves_in(folder):
        if save.step > step:
            continue
        state = save.state()
        is_needed = bool(state) and resumable < RESUMABLE_SAVES
        is_spare = state.get("is_spare", False)
        is_surplus = (is_spare and not is_needed) or (limit is not None and kept >= limit)
        if is_surplus and save.path.name not in {*bests, *progress["former_bests"]}:
            durable.remove(save.path, within=folder)
            continue
        if is_needed:
            resumable += 1
            bests.add(state["progress"]["best_save"])  # A run that goes back to this save has that best again.
        elif save.has_state and save.path.name not in bests:
            durable.remove(save.path / RESUME, within=folder)
        if not is_spare:
            kept += 1


def _link_best(folder: Path, name: str) -> None:
    link = folder / BEST
    if link.is_symlink() and link.readlink().name == name:
        return
    aside = durable.aside_of(link)
    aside.symlink_to(name)
    if link.is_dir() and not link.is_symlink():  # The run was copied by a tool that follows links.
        durable.remove(link, within=folder)
    aside.rename(link)
