"""What turns a log's raw columns into an observation, and so has to travel with a policy."""

import json
from dataclasses import dataclass
from typing import Any

import numpy as np

Fences = tuple[tuple[int, float, float], ...]  # a position, and the range that it is clipped to
# What a cell says in place of a number, in lower case. In a column of text these are just words.
MISSING_WORDS = (
    *("", "na", "n/a", "#n/a", "<na>", "nan", "nat", "null", "none", "missing"),
    *("-", "--", "?", "."),
)


def is_missing(value: object, in_words: bool = True) -> bool:
    """None, NaN, pandas' own markers and empty text."""
    if isinstance(value, str):
        return value.strip().lower() in (MISSING_WORDS if in_words else ("",))
    if isinstance(value, float | np.floating):
        return bool(np.isnan(value))
    return value is None or type(value).__name__ in ("NAType", "NaTType")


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

    def over_windows(self, raw: np.ndarray, before: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Fills (rows, history, numbers), given the carried numbers as known before each window.

        Also gives them as known before the window of the next step.
        """
        known, carried = np.full_like(raw, np.nan), list(self.carried)
        for frame in range(raw.shape[1]):
            seen = raw[:, frame, carried]
            known[:, frame, carried] = before = np.where(np.isnan(seen), before, seen)
        return self.apply(raw, known), known[:, 0, carried]


@dataclass(frozen=True)
class Derivation:
    """The SQL that makes some of an observation's columns from a row's raw ones."""

    columns: tuple[tuple[str, str], ...]  # each name and its expression, in order
    inputs: tuple[tuple[str, str], ...]  # each raw column that they read, and its kind of value


def kind_in(text: str) -> Any:
    """A derivation's kind: a name, a list of its entries' kind, or a dict of its fields'."""
    return json.loads(text) if text.startswith(("[", "{")) else text


def roots(name: str) -> list[str]:
    """The stored columns that a nested or negated name may be read from."""
    steps = name.removeprefix("-").split(".")
    return [name, *(".".join(steps[:count]) for count in range(len(steps), 0, -1))]
