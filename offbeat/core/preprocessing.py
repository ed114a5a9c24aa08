"""What turns a log's raw columns into an observation, and so has to travel with a policy."""

from dataclasses import dataclass
from typing import Any

import numpy as np

Fences = tuple[tuple[int, float, float], ...]  # a position, and the range that it is clipped to


def fenced(values: np.ndarray, fences: Fences) -> np.ndarray:
    if not fences:
        return values
    positions, low, high = map(list, zip(*fences, strict=True))
    clipped = values.copy()
    clipped[..., positions] = values[..., positions].clip(low, high)
    return clipped


@dataclass(frozen=True)
class Filling:
    """How missing numbers are filled. Positions are those of the fields laid end to end."""

    values: tuple[float, ...]  # one for every position
    carried: tuple[int, ...] = ()  # these take the episode's last known value, if there is one
    marked: tuple[int, ...] = ()  # each adds a number after the fields: 1 if it was missing

    def apply(self, raw: np.ndarray, last_known: Any = None) -> np.ndarray:
        """NaN stands for a missing number, also in `last_known`, which has the shape of `raw`."""
        missing, carried = np.isnan(raw), list(self.carried)
        if last_known is not None:
            raw = raw.copy()
            raw[..., carried] = np.where(missing, last_known, raw)[..., carried]
        filled = np.where(np.isnan(raw), np.array(self.values, raw.dtype), raw)
        return np.concatenate([filled, missing[..., list(self.marked)]], axis=-1)


@dataclass(frozen=True)
class Derivation:
    """The SQL that makes some of an observation's columns from a row's raw ones."""

    columns: tuple[tuple[str, str], ...]  # each name and its expression, in order
    inputs: tuple[tuple[str, str], ...]  # each raw column that they read, and its kind of value
