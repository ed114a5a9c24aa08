"""Anyone's progress.txt as TensorBoard events, also while it grows."""

import csv
import io
import re
import time
import unicodedata
from contextlib import closing, suppress
from pathlib import Path

from offbeat.core.encodings import codec_of
from offbeat.errors import InputError, listing
from offbeat.tracking.sinks.tensorboard_events import Events
from offbeat.tracking.tracker import warn_of_absent_tags

_USUAL_STEPS = ("updates", "TotalEnvInteracts", "step", "iteration", "Epoch")
_POLL_SECONDS = 0.5
_OTHER_NOTATION = re.compile(r"[+-]?\d.*,.*|\(\d[\d.,]*\)|\d[\d.]*-")  # 1,5 or (2.5) or 2.5-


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
        lines = [
            row
            for row in csv.reader(io.StringIO(text, None), delimiter="\t")
            if "".join(row).strip()
        ]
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
