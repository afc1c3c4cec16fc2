"""The names in a run's folder, and which of its weights the folder stands for."""

import json
import re
from pathlib import Path
from typing import Any

from zerotune.errors import UserError

RUN_FILE = "run.json"
STATUS_FILE = "status.json"
DS_CONFIG_FILE = "ds_config.json"
FINAL = "final"
BEST = "best"
PREDICTIONS = "predictions"


def read_json(path: Path) -> dict[str, Any]:
    """Nothing if the file is missing or holds no JSON object."""
    try:
        content = json.loads(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return {}
    return content if isinstance(content, dict) else {}


def save_folders(folder: Path) -> list[tuple[int, Path]]:
    """Each with its step, the newest first."""
    matches = ((re.fullmatch(r"epoch-\d+-step-(\d+)", path.name), path) for path in folder.iterdir())
    return sorted(((int(match[1]), path) for match, path in matches if match), reverse=True)


def is_run(folder: Path) -> bool:
    return (folder / RUN_FILE).exists() or (folder / FINAL).is_dir()


def result_of(folder: Path) -> Path:
    """The best save if the run marked one, or else its last step."""
    state = read_json(folder / STATUS_FILE).get("state", "finished")
    # A run that was extended still has the `final` of its earlier end.
    if state != "finished" or not any((folder / name).is_dir() for name in (FINAL, BEST)):
        saves = save_folders(folder)
        remedy = f"Finish it, or name its newest save: {saves[0][1]}" if saves else "It has no save either."
        raise UserError(f"The run in {folder} is not finished, so it has no result. {remedy}")
    if (folder / BEST).is_dir():
        return (folder / BEST).resolve()
    if (folder / BEST).is_symlink():
        raise UserError(
            f"The best save of {folder}, {(folder / BEST).readlink()}, is gone. "
            f"To use the run's last step, name {folder / FINAL}."
        )
    return (folder / FINAL).resolve()
