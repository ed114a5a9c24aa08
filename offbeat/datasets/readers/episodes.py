"""Tables for the formats that store one episode at a time. Columns are named for their roles."""

from collections.abc import Mapping

import numpy as np
import pyarrow as pa

from offbeat.datasets.readers.tensors import Column, as_scalars, row_count

_SCALAR_ROLES = ("reward", "terminated", "truncated")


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


def finite_bounds(low: object, high: object) -> tuple[tuple[float, ...], tuple[float, ...]] | None:
    """A Box's bounds as `Declared` takes them, or None if it is unbounded."""
    lows, highs = (tuple(np.asarray(side, float).ravel().tolist()) for side in (low, high))
    return (lows, highs) if np.isfinite(lows + highs).all() else None
