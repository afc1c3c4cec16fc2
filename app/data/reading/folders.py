"""Which files of a folder or glob are data. Each of the others is named, with the reason."""

import glob
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from zerotune.data.reading.files import ending
from zerotune.data.reading.records import reading
from zerotune.errors import UserError

# What lies beside a dataset to describe it, and what the `datasets` library derives from it.
NOT_ROWS = re.compile(r"(readme|licen[sc]e).*\.txt|(dataset_infos?|dataset_dict|state)\.json|cache-\w+\.arrow")
# These may well hold rows, so passing over them could lose some.
UNREADABLE = {".zip", ".tar", ".tgz", ".7z", ".rar", ".gz", ".bz2", ".xz", ".zst", ".zstd", ".lz4", ".br"}
UNREADABLE |= {".xls", ".xlsx", ".ods", ".orc", ".avro", ".pkl", ".db", ".sqlite"}


class Listing(NamedTuple):
    files: list[Path]
    notes: list[str]  # on what is not read


def walk(folder: Path) -> Iterator[Path]:
    """Every file at any depth, through links too. No folder is visited twice. A hidden one is only named."""
    waiting, seen = [folder], set[Path]()
    while waiting:
        if (real := (current := waiting.pop()).resolve()) in seen:
            continue
        seen.add(real)
        with reading(current):
            entries = sorted(current.iterdir(), reverse=True)
        yield from (entry for entry in entries if not entry.is_dir() or entry.name.startswith("."))
        waiting += [entry for entry in entries if entry.is_dir() and not entry.name.startswith(".")]


def matches(pattern: Path) -> Iterator[Path]:
    """Folders that exist are taken by their names, even if these hold brackets."""
    root = next(parent for parent in pattern.parents if parent.is_dir())
    found = [root / name for name in glob.glob(str(pattern.relative_to(root)), root_dir=root, recursive=True)]  # noqa: PTH207
    return iter({file for match in found for file in (walk(match) if match.is_dir() else [match])})


def sort_out(paths: Iterable[Path]) -> Listing:
    files, others = [], dict[str, list[str]]()
    for path in sorted(paths):
        name = path.name.lower()
        if name.startswith("."):
            if ending(path) or (path.is_dir() and name not in (".git", ".cache")):
                others.setdefault("hidden", []).append(path.name)
        elif not path.exists():
            raise UserError(f"{path} is a link to {path.readlink()}, which is not there. Mend or remove the link.")
        elif NOT_ROWS.fullmatch(name):
            others.setdefault("not rows", []).append(path.name)
        elif ending(path) and path.is_file():
            files.append(path)
        elif path.suffix.lower() in UNREADABLE:
            raise UserError(
                f"{path} may hold rows, and is in no format that zerotune reads. Unpack it or save it as CSV or "
                "JSON Lines. To leave it out, move it, or give a glob that matches only the other files."
            )
        else:
            others.setdefault("not a data format", []).append(path.name)
    return Listing(files, [f"files not read ({reason}): {_some(names)}" for reason, names in others.items()])


def _some(names: list[str]) -> str:
    return ", ".join(names[:5]) + (f" and {len(names) - 5:,} more" if len(names) > 5 else "")
