"""Leaves that each hold one action."""

from typing import Any

import numpy as np

from offbeat.core.spaces import Label
from offbeat.core.sql.spelling import literal
from offbeat.evaluation.explaining.parts import Action, Part
from offbeat.evaluation.explaining.rounding import roundest
from offbeat.evaluation.explaining.tree import Leaves

_MOST_LABELS = 32  # of a choice, that steer a split
_ROUNDING = 0.1  # of a leaf's spread, which adds at most 1% to its squared error


class Constants(Leaves):
    """The commonest choices, and the mean amounts that go with those."""

    def __init__(self, action: Action, chosen: np.ndarray) -> None:
        self._action, self._chosen = action, chosen
        spread = chosen.std(axis=0)
        varies = spread > [part.noise for part in action.parts]
        self._scale = np.where(varies, spread, 1)
        self._scale[action.choices] = 1

    def fit(self, rows: np.ndarray) -> np.ndarray:
        chosen = self._chosen[rows]
        if choices := self._action.choices:
            _, first, counts = np.unique(chosen[:, choices], True, False, True, axis=0)
            chosen = chosen[self._action.agree(chosen, chosen[first[counts.argmax()]])]
        value = chosen[0].copy()
        for at in self._action.amounts:
            amounts, noise = chosen[:, at], self._action.parts[at].noise
            mean, slack = amounts.mean(), _ROUNDING * amounts.std()
            # Not beyond what the policy gives, since that may be beyond a limit.
            low, high = max(mean - slack, amounts.min()), min(mean + slack, amounts.max())
            value[at] = roundest(mean, low - noise, high + noise)
        return value

    def losses(self, value: np.ndarray, rows: np.ndarray) -> np.ndarray:
        distances = self._action.distances(self._chosen[rows], value) / self._scale
        return np.asarray(np.square(distances).sum(axis=1))

    def targets(self, value: np.ndarray, rows: np.ndarray) -> np.ndarray:
        chosen = self._chosen[rows]
        columns = [((chosen - value) / self._scale)[:, self._action.amounts]]
        for at in self._action.choices:
            codes, counts = np.unique(chosen[:, at], return_counts=True)
            columns.append(chosen[:, [at]] == codes[np.argsort(-counts)[:_MOST_LABELS]])
        return np.hstack(columns)

    def sql(self, value: np.ndarray) -> str:
        entries = list(map(literal, map(_nameable, self._action.parts, value.tolist())))
        return f"({', '.join(entries)})" if entries[1:] else entries[0]

    def describe(self, value: np.ndarray) -> dict[str, Any]:
        parts = self._action.parts
        values = {part.name: part.label(v) for part, v in zip(parts, value.tolist(), strict=True)}
        said = {n: v if isinstance(v, str) else literal(v) for n, v in values.items()}
        is_bare = len(parts) == 1 and isinstance(values[parts[0].name], str)
        words = said.values() if is_bare else (f"{name} = {each}" for name, each in said.items())
        return {"action": ", ".join(words), "values": values}


def _nameable(part: Part, value: float) -> Label:
    """A CASE gives one type, so among numbers an unknown action is a number too."""
    if part.labels is None or value >= 0 or isinstance(part.labels[0], str):
        return part.label(value)
    if isinstance(part.labels[0], bool):
        return not part.labels[0]
    return min(0, *map(int, part.labels)) - 1
