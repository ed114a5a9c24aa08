"""Tables for the formats that store one episode at a time. Columns are named for their roles."""

from collections.abc import Iterator, Mapping
from statistics import mode
from typing import Any

import numpy as np
import pyarrow as pa

from offbeat.datasets.limits import CATEGORIES
from offbeat.datasets.readers.base import FAULT_COLUMN, table_spans
from offbeat.datasets.readers.tensors import (
    Column,
    as_scalars,
    read_rows,
    row_bytes,
    row_count,
    struct,
)

_SCALAR_ROLES = ("reward", "terminated", "truncated")
_NOUNS = {"obs": "observations", "action": "actions", "reward": "rewards"}


def episode_id(label: str, number: int) -> str:
    """An id that no other file of the log uses, and that stays the same when the log moves."""
    return f"{label}#{number}" if label else str(number)


def episode_table(episode: str, steps: range, columns: Mapping[str, pa.Array]) -> pa.Table:
    """A run of one episode's steps. With one more `obs` than steps, `next_obs` is added."""
    table = {
        "episode": pa.repeat(episode, len(steps)),
        "step": np.arange(steps.start, steps.stop),
        **{name: as_scalars(c) if name in _SCALAR_ROLES else c for name, c in columns.items()},
    }
    if len(observations := columns["obs"]) == len(steps) + 1:
        table |= {"obs": observations[:-1], "next_obs": observations[1:]}
    return pa.table(table)


def stored_episode(
    label: str, number: int, arrays: Mapping[str, Column], extra_observations: int, **ends: bool
) -> Iterator[pa.Table]:
    """An episode's arrays as tables. `ends` are flags that are stored once, for its last step."""
    episode = episode_id(label, number)
    lengths = {name: row_count(column) for name, column in arrays.items()}
    steps, fault = measured(f"episode {number}", lengths, extra_observations)
    size = (1 + extra_observations) * row_bytes(arrays) + len(episode)
    for span in table_spans(range(steps), size):
        rows = {
            name: _rows(array, span.start, span.stop + extra_observations * (name == "obs"))
            for name, array in arrays.items()
        }
        if fault:  # a flag that is out of place would cut the episode, and leave a part of it in
            rows |= dict.fromkeys(
                rows.keys() & {"terminated", "truncated"}, end_flag(False, span, 0)
            )
        rows |= {name: end_flag(is_set, span, steps) for name, is_set in ends.items()}
        yield with_fault(episode_table(episode, span, rows), None if span.start else fault)


def measured(
    owner: str, lengths: Mapping[str, int | None], extra_observations: int
) -> tuple[int, str | None]:
    """The number of steps that most of the arrays agree on, and what is wrong with the others."""
    extra = dict.fromkeys(lengths, 0) | {"obs": extra_observations}
    voters = sorted(lengths, key=lambda name: name != "action")  # the first wins a tie
    steps = max(mode((lengths[name] or 0) - extra[name] for name in voters), 0)
    needs = [
        f"{steps + extra[name]:,} {_NOUNS.get(name, f'values of {name}')} and has "
        + ("no single number of them" if length is None else f"{length:,}")
        for name, length in lengths.items()
        if length != steps + extra[name]
    ]
    if not needs:
        return steps, None
    return max(steps, 1), f"{owner} has {steps:,} steps, so it needs {', and '.join(needs)}"


def fitted(cells: pa.Array, length: int) -> pa.Array:
    """Cut, or padded with its last cell, so that a faulty episode's rows can still be counted."""
    if len(cells) >= length:
        return cells[:length]
    if not len(cells):
        return pa.nulls(length, cells.type)
    return cells.take(np.minimum(np.arange(length), len(cells) - 1))


def with_fault(table: pa.Table, fault: str | None) -> pa.Table:
    """The first row is the bad one, so that an episode is reported once."""
    if fault is None:
        return table
    return table.append_column(FAULT_COLUMN, pa.array([fault] + [None] * (len(table) - 1)))


def _rows(column: Column, start: int, stop: int) -> pa.Array:
    if isinstance(column, Mapping):
        return struct({name: _rows(field, start, stop) for name, field in column.items()})
    last = max(column.shape[0] - 1, 0)
    return fitted(read_rows(column, min(start, last), stop), stop - start)


def end_flag(is_set: bool, steps: range, stop: int) -> pa.Array:
    """An episode's flag as a column that can be true only on the step before `stop`."""
    return pa.array((np.arange(steps.start, steps.stop) == stop - 1) & is_set)


def checked_steps(owner: str, columns: Mapping[str, Column], extra_observations: int = 0) -> int:
    """The number of steps, on which all the arrays must agree."""
    lengths = {name: row_count(column) for name, column in columns.items()}
    return agreed_steps(owner, lengths, extra_observations)


def agreed_steps(owner: str, lengths: Mapping[str, int | None], extra_observations: int) -> int:
    steps = lengths["action"] or 0
    if lengths != dict.fromkeys(lengths, steps) | {"obs": steps + extra_observations}:
        found = ", ".join(f"{name} has {length}" for name, length in lengths.items())
        raise ValueError(f"the arrays of {owner} do not match in length: {found}")
    return steps


def discrete_fields(
    space: Mapping[str, Any], kind: str, members: str, name: str = "obs"
) -> Iterator[str]:
    """The dotted names of a serialised space's Discrete parts. Its tool has keys of its own."""
    if str(space.get(kind)).lower() == "discrete" and space.get("n", 0) <= CATEGORIES:
        yield name
    inner = space.get(members, {})
    for key, member in inner.items() if isinstance(inner, Mapping) else enumerate(inner):
        yield from discrete_fields(member, kind, members, f"{name}.{key}")


def finite_bounds(low: object, high: object) -> tuple[tuple[float, ...], tuple[float, ...]] | None:
    """A Box's bounds as `Declared` takes them, or None if it is unbounded."""
    lows, highs = (tuple(np.asarray(side, float).ravel().tolist()) for side in (low, high))
    return (lows, highs) if np.isfinite(lows + highs).all() else None
