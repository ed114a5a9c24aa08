"""Anyone's progress.txt as TensorBoard events. A tag never gets two points at one step."""

import csv
import io
import math
import re
import time
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing, suppress
from fnmatch import fnmatchcase
from pathlib import Path

from offbeat.core.encodings import codec_of
from offbeat.errors import InputError, listing, require_extra, suggestion
from offbeat.tracking.run_files import RunFiles
from offbeat.tracking.tracker import warn_of_absent_tags

require_extra("tensorboard", "tensorboard")

from tensorboard.backend.event_processing import event_file_loader  # noqa: E402
from tensorboard.compat.proto.event_pb2 import Event  # noqa: E402
from tensorboard.compat.proto.summary_pb2 import Summary  # noqa: E402
from tensorboard.summary.writer.event_file_writer import EventFileWriter  # noqa: E402

_USUAL_STEPS = ("updates", "TotalEnvInteracts", "step", "iteration", "Epoch")
_POLL_SECONDS = 0.5
_OTHER_NOTATION = re.compile(r"[+-]?\d.*,.*|\(\d[\d.,]*\)|\d[\d.]*-")  # 1,5 or (2.5) or 2.5-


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


def import_progress(
    file: Path, out: Path, tags: tuple[str, ...], step: str | None, follow: bool
) -> int:
    """Returns the number of new points. With `follow` it goes on until it is interrupted."""
    added, seen = 0, None
    rows: list[dict[str, float]] = []
    with closing(Events(out)) as events:
        try:
            while True:
                if (state := _state(file, follow)) != seen:
                    seen, rows = state, read_numbers(file, is_growing=follow)
                    added += events.add(rows, tags, step or _usual_step(rows))
                if not follow:
                    return added
                time.sleep(_POLL_SECONDS)
        finally:
            warn_of_absent_tags(tags, rows)


def read_numbers(file: Path, is_growing: bool) -> list[dict[str, float]]:
    """Tab-separated, with a header. A cell that is empty or a word has no point."""
    content = file.read_bytes()
    encoding, errors = codec_of(content)
    try:
        text = content.decode(encoding, errors)
    except UnicodeError:  # a growing file may end within a character
        text = content.decode(encoding, "replace")
    text = text[: text.rfind("\n") + 1] if is_growing else text
    try:
        reader = csv.reader(io.StringIO(text, None), delimiter="\t")
        lines = [row for row in reader if "".join(row).strip()]
    except csv.Error as error:
        raise InputError(f"{file}: it cannot be read as tab-separated text: {error}.") from None
    if not lines:
        return []
    names, rows = [name.strip() for name in lines[0]], []
    if len(names) < 2:
        raise InputError(f"{file}: its first line must name the columns, with tabs between them.")
    for number, cells in enumerate(lines[1:]):
        if "".join(cells[len(names) :]).strip():
            raise InputError(f"{file}, row {number}: it has more cells than the header has names.")
        row = {}
        for name, cell in zip(names, cells, strict=False):
            plain = unicodedata.normalize("NFKC", cell).replace("\u2212", "-").strip()
            try:
                row[name] = float(plain)
            except ValueError:
                if _OTHER_NOTATION.fullmatch(plain):
                    raise InputError(
                        f"{file}, row {number}, column {listing([name])}: {listing([cell])} is no "
                        "plain number. Write it with a decimal point and no separators."
                    ) from None
        if row := {name: value for name, value in row.items() if name}:
            rows.append(row)
        elif not number:
            raise InputError(
                f"{file}: its second line holds no number. The first has to be the only header."
            )
    return rows


def _state(file: Path, may_be_absent: bool) -> tuple[int, int] | None:
    with suppress(FileNotFoundError):
        status = file.stat()
        return status.st_size, status.st_mtime_ns
    if not may_be_absent:
        raise InputError(f"{file}: no such file.")
    return None


def _usual_step(rows: list[dict[str, float]]) -> str:
    names = list(rows[0]) if rows else []
    known = [name for usual in _USUAL_STEPS for name in names if name.lower() == usual.lower()]
    return (known or names or [""])[0]
