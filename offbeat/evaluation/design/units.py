"""The independent unit of a log, where that is larger than an episode."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd

from offbeat.datasets.columns.rows import hashed
from offbeat.datasets.roles import is_id, plain
from offbeat.evaluation.design.clustered import numbered, shared_within

_PLACE = re.compile(r"store|shop|site|region|market|city|branch|clinic|hospital|school|team|plant")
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
    found, own = {}, hashed(np.arange(len(returns)))
    ranks = pd.Series(returns).rank()  # so that no huge return hides the rest
    first = actions.reshape(len(actions), -1)[:, 0]
    # Less what the action does, since that alone makes a cost or a template's returns alike.
    by_action = first if choices else pd.qcut(first, _PERIODS, labels=False, duplicates="drop")
    left = (ranks - ranks.groupby(by_action, dropna=False).transform("mean")).to_numpy()
    measures = action_as_number(actions), left
    for grouping in _candidates(columns, time):
        values = columns[grouping.column]
        units = numbered(grouping.units(values, own))
        if not 1 < (count := units.max() + 1) < len(units):
            continue
        acts_alike, fares_alike = (
            shared_within(each, units) / max(each.var(), 1e-12) for each in measures
        )
        is_named, is_many = is_id(grouping.column), count >= _FEWEST_IDS
        is_unit = (is_named and is_many) or (values.dtype == object and count >= _MANY_IDS)
        is_place = is_named or grouping.column == time or _PLACE.search(plain(grouping.column))
        # A label with no more values than there are actions may be just their other name.
        is_fixing = (
            (acts_alike > _STICKY if is_many else acts_alike > _FIXED and is_place)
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
