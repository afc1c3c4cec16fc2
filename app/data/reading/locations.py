"""What a data path stands for: a file, a folder, a glob or a dataset on the hub."""

import fnmatch
import glob
import os
import re
from collections.abc import Iterable
from pathlib import Path

from zerotune.data.reading.files import ending, format_of
from zerotune.errors import UserError, suggestion

HUB_DATASET = re.compile(r"(?P<name>\w[\w.-]*/\w[\w.-]*)(:(?P<pattern>.+))?")
SPLIT_WORDS = {"train": "train|training", "eval": "val|valid|validation|dev|eval", "test": "test"}
SPLIT_NAMES = {split: re.compile(f"(?<![a-z])({words})(?![a-z])") for split, words in SPLIT_WORDS.items()}
NOT_DATA = re.compile(r"readme.*|licen[sc]e.*|(dataset_infos?|dataset_dict|state)\.json")
HUB_PATTERNS = {"train": ["*train*"], "eval": ["*val*", "*dev*"], "test": ["*test*"]}


def absolute(location: str | Path) -> str:
    """The location as it is saved, so that it means the same from any folder."""
    text = os.fspath(location)
    if not text:
        raise UserError("A data path is empty. Give a file, a folder, a glob or a hub dataset.")
    # Links stay unresolved: in the hub's cache they lead to files whose names tell no format.
    return text if _hub_dataset(text) else os.path.normpath(Path(text).expanduser().absolute())


def name_of(location: str) -> str:
    path = Path(found["name"] if (found := _hub_dataset(location)) else location)
    stem = path.name[: -len(known)] if (known := ending(path)) else path.name
    return re.sub(r"[*?]|\[.*?\]", "", stem).strip("-_.") or path.parent.name


def files_at(location: str, split: str) -> list[Path]:
    if found := _hub_dataset(location):
        return _hub_files(found["name"], found["pattern"], split)
    path = Path(location)
    if path.is_file():
        format_of(path)
        return [path]
    if path.is_dir():
        files = _data_files(path.rglob("*"), path)
        _refuse_several_splits(files, path, f"Name the files, or give a glob such as '{path}/*train*'.")
    elif path.exists():
        raise UserError(f"{path} is a pipe or a device, which cannot be read twice. Save its rows to a file.")
    elif re.search(r"[*?[]", location):
        matches = glob.glob(location, recursive=True)  # noqa: PTH207 - Path.glob takes no absolute pattern.
        files = sorted(match for match in map(Path, matches) if match.is_file() and ending(match))
    else:
        hint = suggestion(path.name, (neighbour.name for neighbour in path.parent.glob("*")))
        raise UserError(f"Cannot read {path}: No such file or directory.{hint or ' Check the path.'}")
    if not files:
        raise UserError(f"There is no JSON, CSV, TSV, Parquet, Arrow or text file at {location}. Check the path.")
    return files


def _hub_dataset(location: str) -> re.Match[str] | None:
    found = HUB_DATASET.fullmatch(location)
    is_remote = found and not Path(location.partition("/")[0]).exists() and not ending(Path(found["name"]))
    return found if is_remote else None


def _data_files(paths: Iterable[Path], folder: Path) -> list[Path]:
    visible = (path for path in paths if not any(part.startswith(".") for part in path.relative_to(folder).parts))
    return sorted(
        path for path in visible if ending(path) and path.is_file() and not NOT_DATA.fullmatch(path.name.lower())
    )


def _splits_of(path: Path, folder: Path) -> set[str]:
    return {split for split, names in SPLIT_NAMES.items() if names.search(str(path.relative_to(folder)).lower())}


def _refuse_several_splits(files: list[Path], folder: Path, remedy: str) -> None:
    """Reading them as one would train on the test set."""
    examples = {frozenset(_splits_of(path, folder)): path.relative_to(folder) for path in files}
    if len(examples) > 1:
        raise UserError(f"{folder} holds several splits ({', '.join(map(str, examples.values()))}). {remedy}")


def _hub_files(name: str, pattern: str | None, split: str) -> list[Path]:
    """Only files are fetched: `datasets` would guess the types of their values."""
    import huggingface_hub

    remedy = f"Choose its files with {name}:PATTERN, such as '{name}:data/train*'."
    for patterns in [[pattern]] if pattern else [HUB_PATTERNS[split], *[["*"]] * (split == "train")]:
        try:
            folder = Path(huggingface_hub.snapshot_download(name, repo_type="dataset", allow_patterns=patterns))
        except (OSError, ValueError) as error:
            cause = str(error).strip().partition("\n")[0]
            raise UserError(f"{name} is neither a path here nor a dataset that the hub gives us: {cause}") from None
        files = [
            path
            for path in _data_files(folder.rglob("*"), folder)
            if any(fnmatch.fnmatch(path.relative_to(folder).as_posix(), wanted) for wanted in patterns)
        ]
        if not pattern:
            _refuse_several_splits(files, folder, remedy)
            if len({path.parent for path in files}) > 1:
                raise UserError(f"The dataset {name} has several subsets. {remedy}")
        if files:
            return files
    raise UserError(f"The dataset {name} has no data file for {pattern or f'the split {split}'}. {remedy}")
