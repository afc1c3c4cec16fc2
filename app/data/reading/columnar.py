"""Parquet and Arrow, whose cells have types already."""

import itertools
import resource
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import psutil

from zerotune.data.reading.json_text import decode
from zerotune.data.reading.records import MAX_ROW_CHARACTERS, Place, Record, characters_in, reading, too_long
from zerotune.errors import UserError

ROWS_AT_ONCE = 256
MAX_UNPACKED_BYTES = 1 << 30


def columnar_records(path: Path) -> Iterator[Record]:
    import pyarrow  # type: ignore[import-untyped]

    count = 0
    with reading(path):
        for rows_at_once in (ROWS_AT_ONCE, 1):  # Very long rows may fit one at a time.
            try:
                for row in itertools.islice(_rows(path, rows_at_once), count, None):
                    count += 1
                    place = Place(path, count, "row")
                    if characters_in(row) > MAX_ROW_CHARACTERS:
                        raise too_long(place)
                    yield place, row
                return
            except MemoryError:
                pass
            except (pyarrow.ArrowException, ValueError) as error:
                raise UserError(f"{path} is not a whole Parquet or Arrow file ({error}). Copy it again.") from None
    raise UserError(
        f"{Place(path, count + 1, 'row')}: the page or record batch that holds it does not unpack within the limit of "
        f"1 GB, or the memory at hand. Keep rows under {MAX_ROW_CHARACTERS:,} characters, and write smaller batches."
    )


def _rows(path: Path, rows_at_once: int) -> Iterator[dict[str, Any]]:
    from pyarrow import types

    with path.open("rb") as file:
        batches = _batches(file, rows_at_once)
        while True:
            with _bounded_memory():
                if (batch := next(batches, None)) is None:
                    return
                rows = batch.to_pylist()
            for column in batch.schema:
                if not types.is_floating(column.type) and (convert := _converter(column.type)):
                    for row in rows:
                        row[column.name] = convert(row[column.name])
            yield from rows


@contextmanager
def _bounded_memory() -> Iterator[None]:
    """A few compressed bytes can stand for gigabytes, and neither format says so beforehand."""
    soft, hard = resource.getrlimit(resource.RLIMIT_AS)
    bound = psutil.Process().memory_info().vms + MAX_UNPACKED_BYTES
    resource.setrlimit(resource.RLIMIT_AS, (bound if soft == resource.RLIM_INFINITY else min(bound, soft), hard))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, (soft, hard))


def _batches(file: Any, rows_at_once: int) -> Iterator[Any]:
    from pyarrow import ipc, parquet

    magic = file.read(6)
    file.seek(0)
    one_thread = ipc.IpcReadOptions(use_threads=False)
    if magic.startswith(b"PAR1"):
        table = parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False, arrow_extensions_enabled=True)
        batches = table.iter_batches(rows_at_once, use_threads=False)
    elif magic == b"ARROW1":
        table = ipc.open_file(file, options=one_thread)
        batches = map(table.get_batch, range(table.num_record_batches))
    else:
        batches = ipc.open_stream(file, options=one_thread)
    for batch in batches:
        yield from (batch.slice(start, rows_at_once) for start in range(0, len(batch), rows_at_once))


def _converter(kind: Any) -> Callable[[Any], Any] | None:
    """Makes a cell of this type what it would be in a JSON file. None if it is that already."""
    from pyarrow import types

    if getattr(kind, "extension_name", None) == "arrow.json":
        return lambda text: text and decode(text.strip())[0]
    if types.is_floating(kind):  # One fraction in a column has made fractions of all its whole numbers.
        return lambda number: int(number) if number is not None and number.is_integer() else number
    if types.is_struct(kind):  # Each object has the keys of all others in its column, as nulls.
        members = {member.name: _converter(member.type) or _unchanged for member in kind}
        return lambda cell: cell and {key: members[key](value) for key, value in cell.items() if value is not None}
    if types.is_map(kind):
        item = _converter(kind.item_type) or _unchanged
        return lambda pairs: pairs and {str(key): item(value) for key, value in pairs}
    if types.is_nested(kind) and hasattr(kind, "value_type") and (entry := _converter(kind.value_type)):
        return lambda cell: cell and list(map(entry, cell))
    return None


def _unchanged(value: Any) -> Any:
    return value
