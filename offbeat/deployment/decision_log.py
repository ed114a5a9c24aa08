"""The log of a server's decisions: JSON Lines under the training log's names, in whole lines."""

import fcntl
import json
import os
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import numpy as np

from offbeat.core.spaces import MASK_KEY, CandidateSet, Field, ObservationSpace, field_offsets
from offbeat.core.spec import DataSpec
from offbeat.deployment.queries import Query
from offbeat.errors import InputError, TrainingError
from offbeat.policy.limiting import PREVIOUS
from offbeat.policy.naming import paths_of
from offbeat.policy.policy import Policy

_LONGEST_FIRST_LINE, _CHUNK = 8 << 20, 1 << 16


class LogFailure(TrainingError):
    """Nothing of the decisions is in the log, so they must not be given out."""

    def __init__(self, file: Path, error: OSError, size: int) -> None:
        super().__init__(f"The decision cannot be logged: {error.strerror or error}.")
        self.file, self.size = file, size


def check_log(file: Path) -> None:
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        with file.open("a+b") as log:
            log.seek(0)
            first = log.readline(_LONGEST_FIRST_LINE)
    except OSError as error:
        raise InputError(f"{file}: cannot be written: {error.strerror}.") from None
    if first and b'"decision_id"' not in first:
        raise InputError(f"{file}: it exists, and is no log of decisions. Choose another --log.")


def append(file: Path, lines: bytes, only_trying: bool = False) -> None:
    """All of them or none. The file is opened each time, so that it can be moved away."""
    try:
        descriptor = os.open(file, os.O_RDWR | os.O_APPEND | os.O_CREAT, 0o666)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX)  # against other replicas
            size, left = _mended(descriptor), memoryview(lines)
            try:
                while left:
                    left = left[os.write(descriptor, left) :]
            finally:
                if left or only_trying:
                    with suppress(OSError):  # then the next call mends it
                        os.ftruncate(descriptor, size)
        finally:
            os.close(descriptor)
    except OSError as error:
        raise LogFailure(file, error, len(lines)) from error


def _mended(descriptor: int) -> int:
    """The file's size, without any half line of a writer that was killed before it answered."""
    size = end = os.fstat(descriptor).st_size
    if not size or os.pread(descriptor, 1, size - 1) == b"\n":
        return size
    while end:
        start = max(end - _CHUNK, 0)
        kept = os.pread(descriptor, end - start, start).rfind(b"\n") + 1
        end = start + kept
        if kept:
            break
    os.ftruncate(descriptor, end)
    return end


def lines_of(policy: Policy, version: str, query: Query, part: dict[str, Any]) -> Iterator[str]:
    """`part` has the answer's entries for each of the query's rows."""
    space, now = policy.spec.observations, datetime.now(UTC).isoformat()
    for index in range(len(query.numbers)):
        row = {name: values[index] for name, values in part.items()}
        row |= {"served_at": now, "model_version": version}
        row |= {"episode_id": row["decision_id"], "step": 0} | query.labels
        row["episode_id"] = str(row["episode_id"])
        _place(row, space, space.fields, query.numbers[index, -1], query.unknown.get(index, {}))
        _place(row, space, space.images, query.pixels[index, -1], {})
        row |= query.inputs[index] if query.inputs else {}
        for name, (at, field) in policy.limiter.previous_fields.items():
            previous = query.state[PREVIOUS][index, at : at + field.size]
            row.setdefault(name, with_nulls(previous).reshape(field.shape).tolist())
        _place_action(row, policy.spec, query.listed[index] if query.listed else None)
        if query.mask is not None:
            row[MASK_KEY] = query.mask[index].astype(int).tolist()
        yield json.dumps(row) + "\n"


def _place_action(row: dict[str, Any], spec: DataSpec, listed: Any) -> None:
    """A candidate's id goes under its own name, by which a reader finds it in the list."""
    if isinstance(space := spec.actions, CandidateSet):
        row[space.id_name or "action"] = row.pop("action")
        if listed is not None:
            row[space.column or "candidates"] = listed
    elif spec.names_actions:
        fields, action = spec.action_fields, row.pop("action")
        row |= action if paths_of(fields)[0] != fields[0].keys else {fields[0].column: action}


def with_nulls(values: np.ndarray) -> np.ndarray:
    """JSON has no NaN."""
    cells = values.astype(object)
    cells[np.isnan(values)] = None
    return cells


def _place(
    row: dict[str, Any],
    space: ObservationSpace,
    fields: tuple[Field, ...],
    values: np.ndarray,
    unknown: dict[int, str],
) -> None:
    """As the training log had them, so that the same data options read both."""
    raw = dict(space.derivation.inputs if space.derivation else ())
    for field, offset in zip(fields, field_offsets(fields), strict=True):
        numbers, column = values[offset : offset + field.size].reshape(field.shape), field.column
        if column.startswith("-"):
            numbers, column = np.asarray(int(field.boolean) - numbers), column[1:]
        cell = (with_nulls(numbers) if space.filling else numbers).tolist()
        if field.categories is not None:
            cell = field.categories[int(cell)] if cell >= 0 else unknown.get(offset, "(unknown)")
        elif field.boolean and column != field.column and cell is not None:
            cell = bool(cell)
        if column in raw and space.is_derived(field):
            column = f"derived {column}"  # the name itself means the raw column
        *outer, last = column, *field.keys
        holder = row
        for key in outer:
            holder = holder.setdefault(key, {})
        holder[last] = cell
