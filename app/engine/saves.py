"""The saves in a run's folder: their names, whether they are whole, and which are kept."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from zerotune import durable, ranks
from zerotune.engine.output_dir import read_json
from zerotune.errors import UserError

RESUME = "resume"
STATE_FILE = "state.json"
RESUME_FORMAT = 1
RESUMABLE_SAVES = 2
BEST = "best"


@dataclass(frozen=True, order=True)
class Save:
    step: int
    path: Path

    @classmethod
    def at(cls, folder: Path, epoch: int, step: int) -> "Save":
        return cls(step, folder / f"epoch-{epoch}-step-{step}")

    def state(self) -> dict[str, Any]:
        state = read_json(self.path / RESUME / STATE_FILE)
        if state.get("format", RESUME_FORMAT) > RESUME_FORMAT:
            raise UserError(f"{self.path} was written by a newer zerotune. Upgrade to resume from it.")
        return state

    def damage(self) -> str | None:
        if not (state := self.state()):
            return f"{RESUME}/{STATE_FILE} is missing or cut short"
        found = file_sizes(self.path)
        return next(
            (f"{name} is missing or cut short" for name, size in state["files"].items() if found.get(name) != size),
            None,
        )


def file_sizes(folder: Path) -> dict[str, int]:
    return {path.relative_to(folder).as_posix(): path.stat().st_size for path in folder.rglob("*") if path.is_file()}


def saves_in(folder: Path) -> list[Save]:
    """The newest first."""
    matches = ((re.fullmatch(r"epoch-\d+-step-(\d+)", path.name), path) for path in folder.iterdir())
    return sorted((Save(int(match[1]), path) for match, path in matches if match), reverse=True)


def newest_whole(folder: Path) -> Save | None:
    for save in saves_in(folder):
        if (save.path / RESUME).is_dir():
            if not (damage := save.damage()):
                return save
            ranks.say(f"{save.path} is damaged: {damage}. Going back to the save before it, or to the start.")
    return None


def prune(folder: Path, step: int, limit: int | None, best: str | None) -> None:
    """After the save of `step` is whole. Later saves are left from before damage, and are replaced in their turn."""
    if best and not ((folder / BEST).is_symlink() and (folder / BEST).readlink().name == best):
        link = durable.aside_of(folder / BEST)
        link.symlink_to(best)
        link.rename(folder / BEST)
    kept = resumable = 0
    for save in (save for save in saves_in(folder) if save.step <= step):
        has_state = (save.path / RESUME).is_dir()
        is_needed = has_state and resumable < RESUMABLE_SAVES
        is_spare = has_state and save.state().get("is_spare", False)
        if ((is_spare and not is_needed) or (limit and kept >= limit)) and save.path.name != best:
            durable.remove(save.path, within=folder)
            continue
        if has_state and not is_needed:
            durable.remove(save.path / RESUME, within=folder)
        if not (is_needed and save.damage()):
            kept, resumable = kept + (not is_spare), resumable + is_needed
