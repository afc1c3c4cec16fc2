"""metrics.jsonl, eval.jsonl and TensorBoard. A save records their sizes, and a resume cuts them back to those."""

import io
import json
import os
import re
import socket
import textwrap
import time
from dataclasses import asdict
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.summary.writer.record_writer import RecordWriter
from torch.utils.tensorboard import summary

from zerotune import ranks
from zerotune.engine.loop import StepReport
from zerotune.engine.output_dir import write_failure, write_text
from zerotune.run_folder import PREDICTIONS

METRICS_FILE, EVAL_FILE = "metrics.jsonl", "eval.jsonl"
BOARD = "tensorboard"


class Logs:
    """Rank 0 writes; on other ranks every method does nothing."""

    def __init__(self, folder: Path, step: int, sizes: dict[str, int]) -> None:
        self.folder = folder
        self.events = folder / BOARD / f"events.out.tfevents.{time.time():.6f}.{socket.gethostname()}"
        if ranks.rank() != 0:
            return
        self.events.parent.mkdir(exist_ok=True)
        for path in self.paths():
            _cut_back(path, sizes.get(path.relative_to(folder).as_posix(), 0))
        for path in folder.glob(f"{PREDICTIONS}/*-step-*.jsonl"):
            if (number := path.stem.rpartition("-")[2]).isdecimal() and int(number) > step:
                path.unlink()
        # A TensorBoard that is already open forgets, at this mark, the steps that will be taken again.
        self._add_events(
            Event(file_version="brain.Event:2"), Event(step=step + 1, session_log=SessionLog(status=SessionLog.START))
        )

    def paths(self) -> list[Path]:
        candidates = [self.folder / METRICS_FILE, self.folder / EVAL_FILE, *self.events.parent.glob("events.out.*")]
        return [path for path in candidates if ranks.rank() == 0 and path.exists()]

    def sizes(self) -> dict[str, int]:
        return {path.relative_to(self.folder).as_posix(): path.stat().st_size for path in self.paths()}

    def step(self, report: StepReport, scalars: dict[str, float | None]) -> None:
        line = {name: value for name, value in asdict(report).items() if name != "sources"}
        self._append(self.folder / METRICS_FILE, json.dumps(line).encode() + b"\n")
        self.scalars(report.step, scalars)

    def scores(self, step: int, split: str, name: str, scores: dict[str, Any]) -> None:
        line = {"step": step, "split": split, "name": name} | scores
        self._append(self.folder / EVAL_FILE, json.dumps(line, ensure_ascii=False).encode() + b"\n")
        self.scalars(step, {f"{split}/{name}/{score}": scores[score] for score in scores.keys() - {"examples"}})

    def predictions(self, step: int, split: str, name: str, rows: list[dict[str, str]]) -> None:
        if ranks.rank() == 0:
            write_predictions(self.folder, f"{split}-{name}-step-{step}", rows)

    def scalars(self, step: int, scalars: dict[str, Any]) -> None:
        values = (summary.scalar(tag, value) for tag, value in scalars.items() if value is not None)
        self._add_events(*(Event(step=step, summary=value) for value in values))

    def texts(self, step: int, tag: str, sections: list[tuple[str, str]]) -> None:
        """Each text goes under our own heading, indented, so that TensorBoard does not read it as Markdown."""
        blocks = (
            f"**{heading}**\n\n{textwrap.indent(text.replace(chr(13), ''), '    ', lambda _: True)}"
            for heading, text in sections
        )
        self._add_events(Event(step=step, summary=summary.text(tag, "\n\n".join(blocks))))

    def _add_events(self, *events: Any) -> None:
        records = io.BytesIO()
        for event in events if ranks.rank() == 0 else ():
            event.wall_time = time.time()
            RecordWriter(records).write(event.SerializeToString())
        self._append(self.events, records.getvalue())

    def _append(self, path: Path, content: bytes) -> None:
        if ranks.rank() == 0:
            try:
                with path.open("ab") as file:
                    file.write(content)
            except OSError as error:
                raise write_failure(path, error) from None


def write_predictions(folder: Path, name: str, rows: list[dict[str, str]]) -> Path:
    path = folder / PREDICTIONS / re.sub(r"[^\w.-]", "_", f"{name}.jsonl")
    path.parent.mkdir(exist_ok=True)
    write_text(path, "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows))
    return path


def _cut_back(path: Path, size: int) -> None:
    if path.stat().st_size < size and path.suffix == ".jsonl":  # It was damaged since: keep its whole lines.
        size = path.read_bytes().rfind(b"\n") + 1
    if size:
        os.truncate(path, min(size, path.stat().st_size))
    else:
        path.unlink()
