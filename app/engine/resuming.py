"""What a folder's earlier jobs did, and whether this job may go on from there."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from zerotune.engine.output_dir import FINAL, RUN_FILE, STATUS_FILE, read_json
from zerotune.engine.saves import Save, newest_whole, saves_in
from zerotune.errors import UserError

OR_ELSE = "Undo the change to resume it, or choose a new --output_dir."


@dataclass(frozen=True)
class RunRecord:
    """run.json. Its values are plain JSON."""

    identity: dict[str, Any]  # what must not change
    settings: dict[str, Any]  # what may change while the run is unfinished
    first_ranks: int
    total_steps: int
    warmup_steps: int
    decay_steps: int


@dataclass(frozen=True)
class Past:
    """Empty where no weights were ever saved: such a folder starts anew, with any options."""

    record: RunRecord | None = None
    save: Save | None = None
    state: dict[str, Any] = field(default_factory=dict)
    is_finished: bool = False

    @classmethod
    def of(cls, folder: Path) -> "Past":
        has_final = (folder / FINAL).is_dir()
        if not (has_final or saves_in(folder)):
            return cls()
        save = newest_whole(folder)
        state = save.state() if save else {}
        if not (record := read_json(folder / RUN_FILE) or state.get("run")):
            raise UserError(f"{folder / RUN_FILE} is damaged, and no save is whole. Choose a new --output_dir.")
        is_finished = has_final and read_json(folder / STATUS_FILE).get("state") == "finished"
        return cls(RunRecord(**record), save, state, is_finished)

    @property
    def step(self) -> int:
        return self.save.step if self.save else 0

    def is_all_of(self, wanted: RunRecord) -> bool:
        return self.is_finished and self.record is not None and self.record.total_steps == wanted.total_steps

    def changes_to(self, wanted: RunRecord, folder: Path) -> list[str]:
        """Refuses changes that would make it another run, and describes the others."""
        if self.record is None:
            return []
        changes = _differences(self.record.settings, wanted.settings)
        if refused := _differences(self.record.identity, wanted.identity) + changes * self.is_all_of(wanted):
            raise UserError(f"--output_dir {folder} holds a run that differs: {'; '.join(refused)}. {OR_ELSE}")
        if wanted.total_steps < max(self.step, self.record.total_steps * self.is_finished):
            raise UserError(
                f"The run in {folder} is already past the {wanted.total_steps} steps now asked for. {OR_ELSE}"
            )
        if self.is_finished and not self.save and not self.is_all_of(wanted):
            raise UserError(
                f"The run in {folder} has no resume state left, so it cannot train for longer. "
                f"Start a new one from --model_name_or_path {folder / FINAL}."
            )
        return changes


def _differences(before: dict[str, Any], now: dict[str, Any]) -> list[str]:
    def describe(name: str) -> str:
        if " " in name:  # a fingerprint, not an option
            return f"{name} has changed"
        return f"--{name} was {before[name]} and is now {now[name]}"

    # A name that only one side has came or went with a release of zerotune.
    return [describe(name) for name in now if name in before and before[name] != now[name]]
