"""Derived columns and filters, run in order over a batch of rows."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from offbeat.core.preprocessing import Derivation, kind_in
from offbeat.core.sql import expressions, kinds
from offbeat.core.sql.expressions import SqlError
from offbeat.errors import InputError, printable

# A raw column in the type of a kind, and the cells that do not fit it, by row. Those are null.
Read = Callable[[str, kinds.Kind], tuple[pa.Array, dict[int, Any]]]
Step = tuple[str | None, str]  # a column's name, or None for a filter, and the expression

_FAILURES_EXPLAINED = 10  # in each batch; each takes a query


@dataclass(frozen=True)
class Result:
    columns: dict[str, pa.Array]  # null where a row is faulty
    faults: dict[int, str]  # by row
    keep: np.ndarray  # false only where a filter said so of sound cells
    undecided: np.ndarray  # left out only because a filter gave NULL


class StepError(InputError):
    """An expression that cannot be run at all."""

    def __init__(self, message: str, unknown: str | None = None) -> None:
        super().__init__(message)
        self.unknown = unknown


def label(step: Step) -> str:
    name, sql = step
    return f"--where {printable(sql)}" if name is None else f"--derive {printable(name)}"


def resolved(name: str, among: Iterable[str]) -> str | None:
    """The column that SQL means by a name, in which case counts only to tell two apart."""
    alike = [each for each in among if each.lower() == name.lower()]
    return name if name in alike else next(reversed(alike), None)


def reads(step: Step, among: Iterable[str]) -> list[str]:
    try:
        paths, names = expressions.parsed(step[1]).paths, list(among)
    except SqlError as error:
        raise StepError(f"{label(step)}: {error}.") from None
    return list(dict.fromkeys(filter(None, (resolved(path[0], names) for path in paths))))


def needed(derivation: Derivation, names: Iterable[str]) -> Derivation | None:
    """Just what it takes to make those of the names that are derived."""
    wanted = set(names) & dict(derivation.columns).keys()
    steps: list[tuple[str, str]] = []
    for at, step in reversed(list(enumerate(derivation.columns))):
        if step[0] in wanted:
            earlier = [name for name, _ in derivation.inputs + derivation.columns[:at]]
            wanted = wanted - {step[0]} | set(reads(step, earlier))
            steps.insert(0, step)
    inputs = tuple(each for each in derivation.inputs if each[0] in wanted)
    return Derivation(tuple(steps), inputs) if steps else None


def run(derivation: Derivation, where: Sequence[str], read: Read, rows: int) -> Result:
    """Each row's result is its own: it never depends on the other rows of the batch."""
    steps: list[Step] = [*derivation.columns, *((None, sql) for sql in where)]
    usual = {name: kind_in(text) for name, text in derivation.inputs}
    result, misfits = _run(steps, usual, read, rows)
    if misfits and (wide := kinds.widened(usual)) != usual:
        with suppress(StepError, pa.ArrowException):  # the SQL needs them narrow
            return _patched(result, _run(steps, wide, read, rows)[0], misfits)
    return result


def _run(
    steps: Sequence[Step], inputs: dict[str, kinds.Kind], read: Read, rows: int
) -> tuple[Result, set[int]]:
    """Also the rows with a cell that does not fit its kind."""
    columns: dict[str, pa.Array] = {}
    spoiled: dict[str, set[int]] = {}
    faults: dict[int, str] = {}
    for name, kind in inputs.items():
        columns[name], cells = read(name, kind)
        spoiled[name], noun = set(cells), kinds.noun(kind)
        for row, cell in cells.items():
            cause = f"{printable(repr(cell))} in the column {printable(name)} is not {noun}"
            faults.setdefault(row, cause)
    misfits, refused, undecided = set(faults), np.zeros(rows, bool), np.zeros(rows, bool)
    for step in steps:
        (target, sql), used = step, reads(step, columns)
        table = pa.table({name: columns[name] for name in used} or {"(rows)": pa.nulls(rows)})
        try:
            values, failed = expressions.computed(sql, table, target is None)
        except SqlError as error:
            raise StepError(f"{label(step)}: {error}.", error.unknown) from None
        fails = f"{label(step)} fails"
        for count, row in enumerate(row for row in failed.tolist() if row not in faults):
            faults[row] = fails
            if count < _FAILURES_EXPLAINED:
                faults[row] += f": {expressions.failure(sql, table.slice(row, 1), target is None)}"
        unsound = set(failed.tolist()).union(*(spoiled[name] for name in used))
        if target is not None:
            columns[target], spoiled[target] = values, unsound
            continue
        is_sound = np.ones(rows, bool)
        is_sound[list(unsound)] = False
        refused |= is_sound & ~values.fill_null(True).to_numpy(zero_copy_only=False)
        if values.null_count:
            undecided |= is_sound & values.is_null().to_numpy(zero_copy_only=False)
    derived = {name: columns[name] for name, _ in steps if name is not None}
    return Result(derived, faults, ~(refused | undecided), undecided & ~refused), misfits


def _patched(usual: Result, wide: Result, rows: set[int]) -> Result:
    """The usual result, but for these rows."""
    count, faults = len(usual.keep), {**usual.faults, **wide.faults}
    is_wide = np.isin(np.arange(count), list(rows - wide.faults.keys()))
    is_wide |= np.isin(np.arange(count), list(rows)) & ~wide.keep
    columns = usual.columns
    if columns and is_wide.any():
        both = [pa.table(each.columns) for each in (usual, wide)]
        table = pa.concat_tables(both, promote_options="permissive")
        table = table.take(np.arange(count) + count * is_wide)
        columns = {name: table[name].combine_chunks() for name in columns}
    return Result(
        columns,
        {row: faults[row] for row in usual.faults if row not in rows or row in wide.faults},
        np.where(is_wide, wide.keep, usual.keep),
        np.where(is_wide, wide.undecided, usual.undecided),
    )
