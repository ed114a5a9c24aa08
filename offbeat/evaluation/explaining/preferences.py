"""An order of preference among candidates, for those known only by an id or another word."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from offbeat.core.sql.spelling import literal
from offbeat.evaluation.explaining.conditions import spoken
from offbeat.evaluation.explaining.features import Feature

_LONGEST = 16


@dataclass(frozen=True)
class Preference:
    """The first of these words that is on offer. The feature has a value for every pair."""

    feature: Feature
    codes: tuple[int, ...]

    @classmethod
    def learned(
        cls, feature: Feature, offered: np.ndarray, filled: np.ndarray, chosen: np.ndarray
    ) -> Self:
        """Each next word is the surest winner of the rows that offer none of the earlier ones."""
        count, codes = len(feature.words or ()), list[int]()
        offered = np.where(filled, offered, count)
        while len(codes) < _LONGEST and len(offered):
            won = np.bincount(offered[np.arange(len(chosen)), chosen], minlength=count)[:count]
            if not won.any():
                break
            rates = won / (np.bincount(offered.ravel(), minlength=count)[:count] + 1)
            codes.append(int(rates.argmax()))
            is_open = (offered != codes[-1]).all(axis=1)
            offered, chosen = offered[is_open], chosen[is_open]
        return cls(feature, tuple(codes))

    def scores(self, offered: np.ndarray) -> np.ndarray:
        points = np.zeros(len(self.feature.words or ()) + 2)
        points[list(self.codes)] = np.arange(len(self.codes), 0, -1)
        return np.asarray(points[offered])

    @property
    def sql(self) -> str:
        listed = ", ".join(map(literal, self._words))
        return f"-coalesce(list_position([{listed}], {self.feature.sql}), {len(self.codes) + 1})"

    def describe(self) -> dict[str, Any]:
        action = f"the first {self.feature.name} on offer of {', '.join(map(spoken, self._words))}"
        return {"action": action, "preference": self._words}

    @property
    def _words(self) -> list[str | bool]:
        return [(self.feature.words or ())[code] for code in self.codes]
