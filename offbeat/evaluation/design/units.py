"""The independent unit of a log, where that is larger than an episode."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd

from offbeat.datasets.columns.rows import hashed
from offbeat.datasets.roles import is_id
from offbeat.evaluation.design.clustered import numbered, shared_within

_FEWEST_IDS, _MANY_IDS, _PERIODS = 10, 100, 50
_STICKY, _FIXED = 0.3, 0.9  # correlations between two actions of one unit


@dataclass(frozen=True)
class Grouping:
    """Episodes with one value of a kept column or, given `edges`, within one span of it."""

    column: str
    edges: tuple[float, ...] = ()

    def units(self, values: np.ndarray, otherwise: np.ndarray) -> np.ndarray:
        labels = np.searchsorted(self.edges, values) if self.edges else values
        known = ~pd.isna(values)
        units = otherwise.copy()
        units[known] = hashed(labels[known])
        return units


def find_grouping(
    columns: Mapping[str, np.ndarray],
    time: str | None,
    actions: np.ndarray,
    choices: int,
    returns: np.ndarray,
) -> Grouping | None:
    """A column that nobody declared, within whose values episodes are alike beyond chance.

    Each array has an entry an episode. An id counts if its actions or its returns are alike. Any
    other label has to fix the action, as the day does in a switchback test.
    """
    actions = action_as_number(actions)
    found, own = {}, hashed(np.arange(len(returns)))
    ranks = pd.Series(returns).rank().to_numpy()  # so that no huge return hides the rest
    for grouping in _candidates(columns, time):
        values = columns[grouping.column]
        units = numbered(grouping.units(values, own))
        if not 1 < (count := units.max() + 1) < len(units):
            continue
        acts_alike, fares_alike = (
            shared_within(each, units) / max(each.var(), 1e-12) for each in (actions, ranks)
        )
        is_named = is_id(grouping.column) and count >= _FEWEST_IDS
        is_unit = is_named or (values.dtype == object and count >= _MANY_IDS)
        # A label with no more values than there are actions may be just their other name.
        is_fixing = (
            acts_alike > (_STICKY if count >= _FEWEST_IDS else _FIXED)
            and fares_alike
            and count >= 2 * max(choices, 2)
        )
        if is_fixing or (is_unit and not grouping.edges and (acts_alike or fares_alike)):
            found[grouping] = (acts_alike + fares_alike) * (len(units) / count - 1)
    return max(found, key=found.__getitem__, default=None)


def action_as_number(actions: np.ndarray) -> np.ndarray:
    """Its first part or, if that is a choice, whether it is the commonest one."""
    first = actions.reshape(len(actions), -1)[:, 0]
    if first.dtype.kind == "f":
        return first
    labels, counts = np.unique(first, return_counts=True)
    return np.asarray(first == labels[counts.argmax()], float)


def _candidates(columns: Mapping[str, np.ndarray], time: str | None) -> Iterator[Grouping]:
    for name, values in columns.items():
        if values.dtype == object or not np.any(np.nan_to_num(values) % 1):
            yield Grouping(name)
    if time and time in columns and len(known := columns[time][np.isfinite(columns[time])]):
        edges = np.unique(np.quantile(known, np.arange(1, _PERIODS) / _PERIODS))
        yield Grouping(time, tuple(edges.tolist()))
