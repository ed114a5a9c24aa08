"""What both kinds of world are made of: fixed policies, and columns."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

Columns = dict[str, np.ndarray]

TRUTH_SEED = 10**9
DAY = 86_400


@dataclass(frozen=True)
class Fixed:
    """A policy as offbeat is told of it, and in NumPy, so that its truth owes offbeat nothing."""

    name: str
    act: Callable[[np.ndarray], np.ndarray]


def always(action: int) -> Fixed:
    return Fixed(f"always:{action}", lambda obs: np.full(len(obs), action))


def one_where(condition: str, holds: Callable[[np.ndarray], np.ndarray]) -> Fixed:
    return Fixed(f"rule:CASE WHEN {condition} THEN 1 ELSE 0 END", lambda obs: 1 * holds(obs))


def above(threshold: float) -> Fixed:
    return one_where(f"obs_0 > {threshold}", lambda obs: obs[:, 0] > threshold)


def observed(obs: np.ndarray) -> Columns:
    return {f"obs_{n}": column for n, column in enumerate(obs.T.astype(np.float32))}


def timestamps(seconds: np.ndarray) -> np.ndarray:
    return np.datetime64("2026-02-02", "ms") + (1000 * seconds).astype(np.int64)


def only(columns: Columns, wanted: np.ndarray) -> Columns:
    return {name: values[wanted] for name, values in columns.items()}
