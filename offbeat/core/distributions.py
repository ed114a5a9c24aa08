"""How each column of a log is distributed, and whether that of another log has moved."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from offbeat.core.spaces import Field
from offbeat.core.spec import floats

LEAST_MOVE = 0.05  # of the rows. A smaller one is not named, however sure
_FALSE_ALARMS = 0.01  # the chance that any column is named when none has moved
_STRETCHES = 30


@dataclass(frozen=True)
class Distribution:
    """The share of the rows at or below each cut or, for categories, with each word."""

    name: str
    shares: tuple[float, ...]
    rows: float  # independent ones that would tell as much
    cuts: tuple[float, ...] = ()
    mean: float = 0.0
    deviation: float = 0.0
    words: tuple[str, ...] = ()

    @classmethod
    def of(cls, name: str, values: np.ndarray, words: tuple[str, ...] = ()) -> Self:
        """`values` are in the log's order. With `words`, they are positions among those."""
        if words:
            shares = np.bincount(values.astype(int), minlength=len(words)) / len(values)
            commonest = values == shares.argmax()
            return cls(name, floats(shares), _independent_rows(commonest), words=words)
        values = values.astype(np.float64)
        cuts = np.quantile(values, np.linspace(0, 1, 21), method="lower")
        cuts = np.unique([np.nextafter(cuts[0], -np.inf), *cuts])
        rows = _independent_rows(np.searchsorted(cuts, values))
        below = floats(_at_or_below(values, cuts))
        return cls(name, below, rows, floats(cuts), float(values.mean()), float(values.std()))

    def move(self, values: np.ndarray, words: tuple[str, ...], columns: int) -> dict[str, Any]:
        """The largest difference in a share of the rows: for numbers, Kolmogorov's distance."""
        now, found = self.of(self.name, values, words), dict[str, Any](column=self.name)
        if bool(words) != bool(self.words):
            kinds = ["categories" if each else "numbers" for each in (self.words, words)]
            return found | {"distance": 1.0, "moved": True, "was": kinds[0], "is": kinds[1]}
        if words:
            was, own = (dict(zip(e.words, e.shares, strict=True)) for e in (self, now))
            gaps = {word: abs(own.get(word, 0) - was.get(word, 0)) for word in was | own}
            word = max(gaps, key=gaps.__getitem__)
            new = [each for each in words if own[each] and each not in was]
            distance = max(gaps[word], sum(own[each] for each in new))
            found |= {"new": new, "word": word, "was": was.get(word, 0), "is": own.get(word, 0)}
        else:
            distance = np.abs(_at_or_below(values, np.array(self.cuts)) - self.shares).max()
            found |= {"was": [self.mean, self.deviation], "is": [now.mean, now.deviation]}
        # The bound of Dvoretzky, Kiefer and Wolfowitz, with the chance shared among the columns.
        by_chance = np.sqrt(
            np.log(2 * columns / _FALSE_ALARMS) / 2 * (1 / self.rows + 1 / now.rows)
        )
        has_moved = bool(distance > max(by_chance, LEAST_MOVE) or found.get("new"))
        return found | {"distance": float(distance), "moved": has_moved}


@dataclass(frozen=True)
class Distributions:
    """With what else later commands need to know of a run's log."""

    columns: tuple[Distribution, ...]
    roles: dict[str, tuple[str, ...]]
    action: tuple[Field, ...]
    trained_rows: tuple[int, ...]  # hashes of a few, by which they are known in any other file
    coincidence: float  # a bound on the chance that two rows have one hash


def _at_or_below(values: np.ndarray, cuts: np.ndarray) -> np.ndarray:
    return np.searchsorted(np.sort(values.astype(np.float64)), cuts, "right") / len(values)


def _independent_rows(values: np.ndarray) -> float:
    """Neighbouring rows are alike, which shows in how much the means of long stretches vary."""
    parts = np.array_split(values.astype(np.float64), min(_STRETCHES, len(values)))
    of_mean = np.var([each.mean() for each in parts]) / max(len(parts) - 1, 1)
    return float(min(values.var() / of_mean, len(values))) if of_mean > 1e-18 else len(values)
