"""Counts from a shard's sorted rows, by which a wrong reading of the log shows."""

from dataclasses import astuple, dataclass
from operator import sub

import numpy as np
import pyarrow as pa

from offbeat.datasets.columns import rows
from offbeat.datasets.columns.rows import has, to_numpy
from offbeat.datasets.prepare.editing import after_ends

_PAUSE = 3.5  # times the usual interval; a weekend in daily rows is 3
_COMPARED_ROWS = 2000


@dataclass
class Signs:
    """Every field adds up over shards. A row is idle if its action is 0."""

    firsts: int = 0
    idle_firsts: int = 0
    rewarded_firsts: int = 0
    blank_firsts: int = 0  # with no action, which makes them bad rows
    ends: int = 0  # rows with an action and an end flag
    idle_ends: int = 0
    rewarded_ends: int = 0
    inner: int = 0
    idle_inner: int = 0  # and without a reward
    unrewarded: int = 0
    terminations: int = 0
    ends_passed: int = 0  # terminations after which their id goes on
    ends_unconfirmed: int = 0  # terminations on which a column of all ends is not set
    end_distance: float = 0.0  # from the observation to the next one, summed over the ends
    after_ends: int = 0
    after_end_distance: float = 0.0
    after_ends_rewarded: int = 0
    after_ends_continuing: int = 0  # that start at the observation that the end led to
    links: int = 0  # rows that follow another in their episode
    link_distance: float = (
        0.0  # from the next observation to the following row's, where they differ
    )
    chance_distance: float = 0.0  # the same, to an unrelated row's
    regular: int = 0  # links that take about the usual time
    regular_time: float = 0.0
    pauses: int = 0  # links that take far longer

    def __add__(self, other: "Signs") -> "Signs":
        return Signs(*map(sum, zip(astuple(self), astuple(other), strict=True)))

    def __sub__(self, other: "Signs") -> "Signs":
        return Signs(*map(sub, astuple(self), astuple(other)))


def signs_of(
    table: pa.Table, starts: np.ndarray, counted: np.ndarray, breaks: np.ndarray, roles: set[str]
) -> Signs:
    """`counted` are the shard's own sound rows, and `breaks` those that do not follow."""
    flags, keys, reward = (to_numpy(table[name]) for name in ("flags", "key", "reward"))

    def count(where: np.ndarray) -> int:
        return int(np.count_nonzero(where & counted))

    acted, idle, ended = ~has(flags, rows.NO_ACTION), has(flags, rows.IDLE), has(flags, rows.ENDED)
    first, last, inner = starts & acted, ended & acted, ~starts & ~ended & acted
    after, terminated = after_ends(flags, keys), has(flags, rows.TERMINATED)
    same_id = np.append(False, keys[1:] == keys[:-1])
    signs = Signs(
        firsts=count(first),
        idle_firsts=count(first & idle),
        blank_firsts=int(np.count_nonzero(starts & ~acted)),
        idle_ends=count(last & idle),
        inner=count(inner),
        idle_inner=count(inner & idle & (reward == 0)),
        rewarded_firsts=count(first & (reward != 0)),
        rewarded_ends=count(last & (reward != 0)),
        unrewarded=count((reward == 0) & acted),
        terminations=count(terminated),
        ends_passed=count(np.roll(terminated, 1) & same_id & acted),
        ends_unconfirmed=count(terminated & ~has(flags, rows.DONE)) * ("done" in roles),
        ends=count(last),
        after_ends=count(after),
        after_ends_rewarded=count(after & (reward != 0)),
        links=count(~starts),
    )
    if "next_obs" in roles:
        part = "pixels" if "pixels" in table.column_names else "obs"
        obs, next_obs = (to_numpy(table[name]) for name in (part, f"next_{part}"))
        continues = after & np.where(same_id, ~breaks, has(flags, rows.CONTINUES))
        signs.after_ends_continuing = count(continues)
        if signs.after_ends_continuing:
            signs.end_distance, signs.after_end_distance = (
                float(_apart(next_obs[where], obs[where]).sum(dtype=np.float64))
                for where in (last & counted, after & counted)
            )
        if len(broken := np.flatnonzero(breaks & ~starts & counted)[:_COMPARED_ROWS]):
            unrelated = np.random.default_rng(0).integers(len(obs), size=len(broken))
            spread = obs[unrelated].std(axis=0, dtype=np.float64) + 1e-12
            signs.link_distance, signs.chance_distance = (
                float(np.minimum(_apart(next_obs[broken - 1], obs[other]) / spread, 3).sum())
                for other in (broken, unrelated)
            )
    if "time" in roles and "step" not in roles:
        time = to_numpy(table["order"])
        with np.errstate(invalid="ignore"):
            intervals = np.diff(time, prepend=time[0])[~starts & counted & np.isfinite(time)]
        if len(intervals) and (
            usual := np.median(intervals[:: 1 + len(intervals) // _COMPARED_ROWS])
        ):
            is_regular = np.abs(intervals / usual - 1) < 0.4
            signs.regular, signs.regular_time = (
                int(is_regular.sum()),
                float(intervals[is_regular].sum()),
            )
            signs.pauses = int((intervals > _PAUSE * usual).sum())
    return signs


def _apart(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return np.abs(np.subtract(first, second, dtype=np.float32))
