"""Names that stand for a field inside a column, as `a.b` does, or for a negated one, as `-cost`."""

from collections.abc import Container, Iterable, Iterator
from contextlib import suppress
from functools import cache, partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from offbeat.core.preprocessing import roots as roots
from offbeat.datasets import limits
from offbeat.datasets.columns import cells, spellings
from offbeat.datasets.readers.tensors import to_arrow
from offbeat.datasets.roles import Roles, loosely_matching, matching, plain


def find_column(table: pa.Table, name: str) -> int | None:
    """The position of a column, which later files may spell in another case."""
    if exact := table.schema.get_all_field_indices(name):
        return exact[0]
    names = [(plain(other), other[:1] == "-") for other in table.schema.names]
    wanted = plain(name), name[:1] == "-"
    return names.index(wanted) if wanted in names else None


def nested_names(table: pa.Table) -> list[str]:
    """The dotted name of every field, at any depth, of the columns that have fields."""

    def inside(name: str, array: pa.Array, depth: int) -> Iterator[str]:
        for key, child in cells.children(array).items() if depth < limits.NESTING else ():
            yield f"{name}.{key}"
            yield from inside(f"{name}.{key}", child, depth + 1)

    head = table[: spellings.SAMPLE_ROWS]
    return [
        path
        for name, column in zip(head.column_names, head.columns, strict=True)
        for path in inside(name, cells.unwrapped(column), 0)
    ]


def with_columns(
    table: pa.Table, names: Iterable[str], flags: Iterable[str] = (), amounts: Container[str] = ()
) -> pa.Table:
    """The table with a column for each nested or negated name that it can supply.

    The negation of one of the `flags` is true where that column is false or 0. So is that of
    a column of truths, unless it is among the `amounts`.
    """
    present, flags = set(table.column_names), set(flags)
    for name in dict.fromkeys(names):
        if name in present or not (name[:1] == "-" or "." in name):
            continue
        if (array := _found(table, name.removeprefix("-"))) is None:
            continue
        if name[:1] == "-":
            is_truth = cells.holds_truths(array) and name not in amounts
            array = _negated(array, name in flags or is_truth, is_truth)
        table = table.append_column(name, array)
    return table


def _found(table: pa.Table, name: str) -> pa.Array | None:
    for root in roots(name)[1:]:
        if (position := find_column(table, root)) is not None:
            return _field(cells.unwrapped(table[position]), name[len(root) + 1 :])
    return None


def _field(array: pa.Array, path: str) -> pa.Array:
    """Null where a cell lacks it. A key may hold dots of its own."""
    if not path:
        return array
    for key, child in cells.children(array).items():
        if path == key or path.startswith(f"{key}."):
            return _field(child, path[len(key) + 1 :])
    return pa.nulls(len(array))


def _negated(array: pa.Array, is_flag: bool, is_truth: bool) -> pa.Array:
    """A cell that cannot be negated stays as it is, for the checks to name."""
    if is_flag or cells.holds_truths(array):
        array = cells.truths_as_numbers(array)
    shape = cells.cell_shape(array)
    size = int(np.prod(shape))
    values = cells.numbers(array, size)
    is_sound = np.isfinite(values).all(axis=1)
    # A discount of 0.99 says that the episode goes on, as 1 does.
    values = np.where((values < 0) | (values > 1), values, values == 0) if is_flag else 0 - values
    values[~is_sound] = 0
    if is_truth:
        values = values == 1
    elif not is_flag and cells.holds_whole_numbers(array):
        values = values.astype(np.int64)
    negated = pc.if_else(pa.array(is_sound), to_arrow(values.reshape(-1, *shape)), None)
    if not shape and negated.null_count > array.null_count:
        with suppress(pa.ArrowException):
            return pc.coalesce(negated.cast(pa.string()), array.cast(pa.string()))
    return negated


def spelled_out(chosen: Roles, table: pa.Table, file: str, flag: str = "") -> Roles:
    """The patterns, with those for nested or negated columns replaced by what they match."""
    stored, nested = table.column_names, cache(partial(nested_names, table))
    exact = set(stored)

    def names(pattern: str, role: str) -> tuple[str, ...]:
        if pattern in exact:
            return (pattern,)
        if pattern[:1] == "-":
            inner = names(pattern[1:].strip(), role)
            found = matching(inner, [*stored, *nested()], flag or f"--column {role}", file)
            return tuple(f"-{name}" for name in found)
        if "." not in pattern or (pattern not in nested() and loosely_matching(pattern, stored)):
            return (pattern,)
        found = matching([pattern], [*stored, *nested()], flag or f"--column {role}", file)
        return tuple(name for name in found if name.rpartition(".")[0] not in found)

    return {
        role: tuple(name for pattern in patterns for name in names(pattern, role))
        for role, patterns in chosen.items()
    }
