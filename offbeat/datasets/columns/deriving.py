"""--derive and --where: new columns from a row's own, and the rows to keep."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from itertools import combinations, islice, product
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from offbeat.core.preprocessing import Derivation, kind_in, roots
from offbeat.core.sql import expressions, kinds, pitfalls, programs
from offbeat.core.sql.programs import Step, StepError
from offbeat.datasets.columns import cells, paths
from offbeat.datasets.columns.sql_values import converted, kinds_of, plainly
from offbeat.datasets.readers.base import FAULT_COLUMN, reported_as
from offbeat.errors import InputError, MissingColumn, printable, suggestion

logger = logging.getLogger(__name__)

_SAMPLE_ROWS = 10_000
_MOST_READINGS = 200


@dataclass(frozen=True)
class Deriver:
    inputs: tuple[str, ...]  # the stored columns that the SQL reads
    whole: Derivation
    where: tuple[str, ...] = ()

    @classmethod
    def of(
        cls,
        sample: pa.Table,
        derive: Mapping[str, str],
        where: Sequence[str],
        file: str,
        like: Derivation | None = None,
    ) -> "Deriver":
        """Each column gets the likeliest type, for its first cells, that the SQL can work with.

        A column that `like`, a policy's derivation, reads is read in the same way.
        """
        written: list[Step] = [*derive.items(), *((None, sql) for sql in where)]
        for step in written:
            try:
                expressions.parsed(step[1])
                pitfalls.refuse_slips(step[1])
            except expressions.SqlError as error:
                raise InputError(f"{programs.label(step)}: {error}.") from None
        # Apart, so that one part can leave out a row on which another cannot be run.
        conditions = tuple(part for sql in where for part in expressions.conjuncts(sql))
        steps: list[Step] = [*derive.items(), *((None, sql) for sql in conditions)]
        with reported_as(f"{file}: cannot be given to SQL"):
            choices = _choices(sample[:_SAMPLE_ROWS], steps)
        for name, kind in like.inputs if like else ():
            if name in choices:
                choices[name].insert(0, kind_in(kind))
        errors = []
        for reading in islice(_readings(choices), _MOST_READINGS):
            inputs = tuple((name, kinds.spelled(kind)) for name, kind in reading.items())
            made = cls(tuple(reading), Derivation(tuple(derive.items()), inputs), conditions)
            try:
                made._run(sample[:1], file)
            except StepError as error:
                errors.append(error)
            else:
                for step in written:
                    used = programs.reads(step, [*reading, *derive])
                    _warn_once(step, any(reading.get(name) != "whole" for name in used))
                return made
        if vain := [error for error in errors if error.unknown is not None]:
            known = [*sample.column_names, *paths.nested_names(sample), *derive]
            raise _missing(vain[0], known, file)
        read = ", ".join(f"{printable(name)} as {kinds.noun(k[0])}" for name, k in choices.items())
        raise InputError(f"{file}: {errors[0]}" + (f" It reads {read}." if read else ""))

    def apply(self, table: pa.Table, file: str) -> tuple[pa.Table, np.ndarray | None]:
        """Every row with its derived columns, and which rows --where keeps, if there is one."""
        result = self._run(table, file)
        keep, columns = result.keep, dict(result.columns)
        earlier = table[FAULT_COLUMN] if FAULT_COLUMN in table.column_names else None
        if earlier is not None:  # the cells that a filter found empty may be the fault's doing
            keep = keep | (result.undecided & ~cells.absent(earlier.combine_chunks()))
        if faults := {row: cause for row, cause in result.faults.items() if keep[row]}:
            causes = np.full(len(table), None, object)
            causes[list(faults)] = list(faults.values())
            own = pa.array(causes, pa.string())
            columns[FAULT_COLUMN] = (
                own if earlier is None else pc.coalesce(earlier.cast(own.type), own)
            )
        for name, values in columns.items():
            if name in table.column_names:
                table = table.set_column(table.column_names.index(name), name, values)
            else:
                table = table.append_column(name, values)
        return table, keep if self.where else None

    def derivation(self, columns: Sequence[str]) -> Derivation | None:
        """Just what these columns need, whose names may be nested or negated."""
        return programs.needed(self.whole, {root for name in columns for root in roots(name)})

    def _run(self, table: pa.Table, file: str) -> programs.Result:
        with reported_as(f"{file}: cannot be given to SQL"):
            return programs.run(self.whole, self.where, partial(_read, table, file), len(table))


@cache  # a log's first rows may be read several times
def _warn_once(step: Step, has_fractions: bool) -> None:
    for doubt in pitfalls.doubts(step[1], has_fractions):
        logger.warning("%s: %s.", programs.label(step), doubt)


def _read(table: pa.Table, file: str, name: str, kind: kinds.Kind) -> tuple[pa.Array, Any]:
    if (position := paths.find_column(table, name)) is None:
        raise MissingColumn(
            f"{file}: it lacks the column {printable(name)}, which --derive or --where reads. "
            + suggestion(name, table.column_names)
        )
    if (values := plainly(table[position], kind)) is not None:
        return values, {}
    array = cells.unwrapped(table[position])
    values, is_odd = converted(array, kind)
    rows = np.flatnonzero(is_odd)
    return values, dict(zip(rows.tolist(), array.take(rows).to_pylist(), strict=True))


def _choices(sample: pa.Table, steps: Sequence[Step]) -> dict[str, list[kinds.Kind]]:
    """For each stored column that is read, the kinds that it may be."""
    read: dict[str, list[expressions.Path]] = {}
    as_text: dict[str, list[expressions.Path]] = {}
    derived: list[str] = []
    for step in steps:
        names = [*sample.column_names, *derived]
        used = set(programs.reads(step, names)) - set(derived)
        expression = expressions.parsed(step[1])
        for path in expression.paths:
            if (name := programs.resolved(path[0], names)) and name in used:
                read.setdefault(name, []).append(path[1:])
                as_text.setdefault(name, []).extend([path[1:]] * (path in expression.as_text))
        derived += [step[0]] if step[0] is not None else []
    arrays = {name: cells.unwrapped(sample[sample.column_names.index(name)]) for name in read}
    return {name: kinds_of(arrays[name], read[name], as_text[name]) for name in read}


def _readings(choices: dict[str, list[kinds.Kind]]) -> Iterator[dict[str, kinds.Kind]]:
    """Every column as its likeliest kind, then with one column otherwise, then two, and so on."""
    likeliest = {name: each[0] for name, each in choices.items()}
    open_ones = [name for name, each in choices.items() if len(each) > 1]
    for count in range(len(open_ones) + 1):
        for names in combinations(open_ones, count):
            for others in product(*(choices[name][1:] for name in names)):
                yield likeliest | dict(zip(names, others, strict=True))


def _missing(error: StepError, known: Sequence[str], file: str) -> MissingColumn:
    name, step = error.unknown or "", str(error).partition(": ")[0]
    if name in known and "." not in name:
        advice = "A derived column can be used only after the --derive that makes it."
    elif odd := [each for each in known if each.startswith(f"{name}.")]:
        advice = f'Put a name that holds a dot in double quotes, as in "{printable(odd[0])}".'
    else:
        advice = f"{suggestion(name, known)} Text goes in single quotes."
    return MissingColumn(f"{file}: {step}: there is no column {printable(repr(name))}. {advice}")
