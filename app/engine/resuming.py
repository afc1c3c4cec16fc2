"""What a folder's earlier jobs did, and whether this job may go on from there."""

from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from zerotune import checksums, ranks
from zerotune.engine.saves import RESUME, Save, saves_in
from zerotune.errors import UserError
from zerotune.run_folder import FINAL, RUN_FILE, STATUS_FILE, read_json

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

    @classmethod
    def read(cls, folder: Path) -> "RunRecord | None":
        """None if the file is missing or damaged."""
        stored = read_json(folder / RUN_FILE)
        content = checksums.unsealed(stored) if checksums.SEAL in stored else stored  # Format 1 has no checksum.
        return cls(**content) if content.keys() == {member.name for member in fields(cls)} else None


@dataclass(frozen=True)
class Past:
    """Empty where no weights were ever saved: such a folder starts anew, with any options."""

    record: RunRecord | None = None
    save: Save | None = None
    state: dict[str, Any] = field(default_factory=dict)
    is_finished: bool = False

    @classmethod
    def of(cls, folder: Path) -> "Past":
        """All ranks call this. It changes nothing."""
        saves, status = ranks.from_first(lambda: (saves_in(folder), read_json(folder / STATUS_FILE)))
        has_final = ranks.from_first((folder / FINAL).is_dir)
        if not (has_final or saves or status.get("step")):
            return cls()
        is_finished = has_final and status.get("state") == "finished"
        record = ranks.from_first(lambda: RunRecord.read(folder))
        damages = []
        for save in ranks.from_first(lambda: [found for found in saves if found.has_state]):
            if damage := save.damage():
                damages.append(f"{save.path} is damaged: {damage}.")
                continue
            if damages:
                ranks.say(f"{' '.join(damages)} The newest whole save is {save.path.name}.")
            state = ranks.from_first(save.state)
            return cls(record or RunRecord(**state["run"]), save, state, is_finished)
        if is_finished and record:
            return cls(record, is_finished=True)
        cause = " ".join(damages) or f"No save has a {RESUME}/ folder."
        raise UserError(
            f"The run in {folder} cannot resume, and starting again would overwrite it. {cause} Put back a whole save, "
            "or choose a new --output_dir. A new run can start from a save's weights, with --model_name_or_path."
        )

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
        refused = _differences(self.record.identity, wanted.identity)
        if self.is_all_of(wanted):
            refused += changes
        if refused:
            raise UserError(f"--output_dir {folder} holds a run that differs: {'; '.join(refused)}. {OR_ELSE}")
        if wanted.total_steps < (self.record.total_steps if self.is_finished else self.step):
            raise UserError(
                f"The run in {folder} is already past the {wanted.total_steps} steps now asked for. {OR_ELSE}"
            )
        if self.is_finished and not self.save and not self.is_all_of(wanted):
            raise UserError(
                f"The run in {folder} has no resume state left, so it cannot train for longer. "
                f"Start a new one from --model_name_or_path {folder / FINAL}."
            )
        return changes


def _differences(before: dict[str, Any], now: dict[str, Any], prefix: str = "--") -> list[str]:
    found = []
    for name, value in now.items():
        # A name that only one side has came or went with a release of zerotune or transformers.
        if name not in before or before[name] == value:
            continue
        if isinstance(value, dict) and isinstance(before[name], dict):
            found += _differences(before[name], value, f"{name}'s " if prefix == "--" else f"{prefix}{name}.")
        elif " " in name:  # a fingerprint, not an option
            found.append(f"{name} has changed")
        else:
            found.append(f"{prefix}{name} was {before[name]} and is now {value}")
    return found
