"""What a data path stands for: a file, a folder, a glob or a dataset on the hub."""

import fnmatch
import os
import re
from pathlib import Path

from zerotune.data.reading.files import ending, format_of
from zerotune.data.reading.folders import Listing, matches, sort_out, walk
from zerotune.errors import UserError, suggestion

HUB_DATASET = re.compile(r"(?P<name>\w[\w.-]*/\w[\w.-]*)(:(?P<pattern>.+))?")
SPLIT_WORDS = {"train": "train|training", "eval": "val|valid|validation|dev|eval", "test": "test"}
SPLIT_NAMES = {split: re.compile(f"(?<![a-z])({words})(?![a-z])") for split, words in SPLIT_WORDS.items()}
# The hub's own naming of a split's files, as in train_sft-00000-of-00003.parquet.
HUB_SHARD = re.compile(r"(\w+)-\d{5}-of-\d{5}")
SPLIT_VARIANT = re.compile(f"({'|'.join(SPLIT_WORDS.values())})_[a-z]+")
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


def files_at(location: str, split: str) -> Listing:
    if found := _hub_dataset(location):
        return _hub_files(found["name"], found["pattern"], split)
    path = Path(location)
    if path.is_file():
        format_of(path)
        return Listing([path], [])
    if path.is_dir():
        listing = sort_out(walk(path))
        _refuse_several_splits(listing.files, path, str(path), "Name the files of one split, or give a glob in quotes.")
    elif path.exists():
        raise UserError(f"{path} is a pipe or a device, which cannot be read twice. Save its rows to a file.")
    elif re.search(r"[*?[]", path.name) or (re.search(r"[*?[]", location) and not path.parent.is_dir()):
        listing = sort_out(matches(path))
    else:
        hint = suggestion(path.name, (neighbour.name for neighbour in path.parent.glob("*")))
        raise UserError(f"Cannot read {path}: No such file or directory.{hint or ' Check the path.'}")
    if not listing.files:
        raise UserError(f"There is no JSON, CSV, TSV, Parquet, Arrow or text file at {location}. Check the path.")
    return listing


def _hub_dataset(location: str) -> re.Match[str] | None:
    found = HUB_DATASET.fullmatch(location)
    is_remote = found and not Path(location.partition("/")[0]).exists() and not ending(Path(found["name"]))
    return found if is_remote else None


def _splits_of(path: Path, folder: Path, is_on_hub: bool) -> frozenset[str]:
    name = str(path.relative_to(folder)).lower()
    splits = {split for split, words in SPLIT_NAMES.items() if words.search(name)}
    shard = HUB_SHARD.match(path.name)
    if splits and (variant := SPLIT_VARIANT.search(name)) and (shard or is_on_hub):
        return frozenset([shard[1] if shard else variant[0]])
    return frozenset(splits)


def _refuse_several_splits(files: list[Path], folder: Path, title: str, remedy: str, is_on_hub: bool = False) -> None:
    """Reading them as one would train on the test set."""
    examples = {_splits_of(path, folder, is_on_hub): path.relative_to(folder) for path in files}
    if len(examples) > 1:
        raise UserError(f"{title} holds several splits ({', '.join(map(str, examples.values()))}). {remedy}")


def _hub_files(name: str, pattern: str | None, split: str) -> Listing:
    """Only files are fetched: `datasets` would guess the types of their values."""
    import huggingface_hub

    remedy = f"Choose its files with {name}:PATTERN, such as '{name}:data/train*'."
    for patterns in [[pattern]] if pattern else [HUB_PATTERNS[split], *[["*"]] * (split == "train")]:
        try:
            folder = Path(huggingface_hub.snapshot_download(name, repo_type="dataset", allow_patterns=patterns))
        except (OSError, ValueError) as error:
            cause = str(error).strip().partition("\n")[0]
            raise UserError(f"{name} is neither a path here nor a dataset that the hub gives us: {cause}") from None
        inner = {path: path.relative_to(folder).as_posix() for path in walk(folder)}
        chosen = [path for path in inner if any(fnmatch.fnmatch(inner[path], wanted) for wanted in patterns)]
        is_by_split = not pattern and patterns != ["*"]
        if is_by_split:  # "*val*" also matches "retrieval".
            chosen = [path for path in chosen if SPLIT_NAMES[split].search(inner[path].lower())]
        files, notes = sort_out(chosen)
        if not pattern:
            _refuse_several_splits(files, folder, f"The dataset {name}", remedy, is_on_hub=True)
            if len(subsets := sorted({str(path.parent.relative_to(folder)) for path in files})) > 1:
                raise UserError(f"The dataset {name} has several subsets ({', '.join(subsets[:12])}). {remedy}")
        if is_by_split:
            notes.append(
                f"files not read (of no or another split): those not named {SPLIT_WORDS[split].replace('|', ', ')}"
            )
        if files:
            return Listing(files, notes)
    raise UserError(f"The dataset {name} has no data file for {pattern or f'the split {split}'}. {remedy}")
