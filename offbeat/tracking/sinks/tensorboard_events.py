"""Rows of progress.txt as TensorBoard events. A tag never gets two points at one step."""

import math
import time
from collections.abc import Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from offbeat.errors import InputError, require_extra, suggestion
from offbeat.tracking.run_files import RunFiles

require_extra("tensorboard", "tensorboard")

from tensorboard.backend.event_processing import event_file_loader  # noqa: E402
from tensorboard.compat.proto.event_pb2 import Event  # noqa: E402
from tensorboard.compat.proto.summary_pb2 import Summary  # noqa: E402
from tensorboard.summary.writer.event_file_writer import EventFileWriter  # noqa: E402


class Events:
    """`tags` are globs. What the folder's event files already hold is not written again."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._writer: EventFileWriter | None = None
        self._written = {
            (value.tag, event.step)
            for file in folder.glob("*tfevents*")
            for event in event_file_loader.LegacyEventFileLoader(str(file)).Load()
            for value in event.summary.value
        }

    def add(self, rows: Sequence[Mapping[str, float]], tags: Iterable[str], step: str) -> int:
        """Returns the number of new points."""
        names = dict.fromkeys(name for row in rows for name in row)
        if rows and step not in names:
            raise InputError(
                f"There is no tag {step!r} to take steps from. {suggestion(step, names)}"
            )
        chosen = {name for name in names for tag in tags if tag == name or fnmatchcase(name, tag)}
        before = len(self._written)
        for row in (row for row in rows if math.isfinite(row.get(step, math.nan))):
            at = round(row[step])
            new = [n for n in row if n in chosen - {"timestamp"} and (n, at) not in self._written]
            if new:
                self._writer = self._writer or EventFileWriter(str(self._folder))
                values = [Summary.Value(tag=name, simple_value=row[name]) for name in new]
                moment = row.get("timestamp", time.time())
                self._writer.add_event(
                    Event(wall_time=moment, step=at, summary=Summary(value=values))
                )
                self._written.update((name, at) for name in new)
        if self._writer:
            self._writer.flush()
        return len(self._written) - before

    def close(self) -> None:
        if self._writer:
            self._writer.close()
        self._writer = None


class Sink:
    def __init__(self, folder: Path, tags: list[str], step: str) -> None:
        self._files, self._tags, self._step = RunFiles(folder), tags, step
        self._events = Events(self._files.tensorboard)

    def send(self, is_running: bool) -> None:
        by_hand = self._files.scalars()
        own = {name for row in by_hand for name in row} - {"step", "iteration", "updates"}
        self._events.add(by_hand, own, "step")
        self._events.add(self._files.progress(), self._tags, self._step)
        if not is_running:
            self._events.close()
