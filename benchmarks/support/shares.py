"""How often something happened, and how sure that share is."""

from collections.abc import Iterable
from dataclasses import dataclass
from math import nan

from scipy.stats import binomtest


@dataclass(frozen=True)
class Share:
    hits: int
    total: int

    @classmethod
    def of(cls, outcomes: Iterable[object]) -> "Share":
        happened = list(map(bool, outcomes))
        return cls(sum(happened), len(happened))

    @property
    def value(self) -> float:
        """Of no trials it is not a number, and so meets no target."""
        return self.hits / self.total if self.total else nan

    def __format__(self, form: str) -> str:
        """With its exact 95% interval."""
        if not self.total:
            return ""
        low, high = binomtest(self.hits, self.total).proportion_ci()
        return f"{self.value:{form}} ({low:{form}} to {high:{form}})"
