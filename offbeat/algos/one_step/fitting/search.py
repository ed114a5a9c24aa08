"""The search for a shallow tree. It is exact to depth 2, and looks two levels ahead beyond that."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

Worth = Callable[[np.ndarray], np.ndarray]  # of a leaf, from its rows' sums on the last axis


@dataclass(frozen=True)
class Split:
    """A row goes left if its bin is at most `at` or, in a category, if it is just that.

    A category's bin 0 holds all its rare codes, and is never split off.
    """

    column: int
    at: int
    left: "Split | None" = None
    right: "Split | None" = None

    def all(self) -> list["Split"]:
        return [self, *(each for side in (self.left, self.right) if side for each in side.all())]


class Search:
    """`bins` is (rows, columns). `values` is (rows, numbers), and the last number is a weight.

    A leaf weighs at least `least`, and a split has to gain more than `price`.
    """

    def __init__(
        self,
        bins: np.ndarray,
        is_category: np.ndarray,
        values: np.ndarray,
        worth: Worth,
        least: float,
        price: float = 0.0,
    ) -> None:
        self._bins, self._is_category, self._values = bins, is_category, values
        self._worth, self._least, self._price = worth, least, price
        self._size = int(bins.max(initial=0)) + 1

    def best(self, depth: int) -> Split | None:
        return self._grown(np.arange(len(self._bins)), depth)[0]

    def goes_left(self, split: Split, rows: np.ndarray) -> np.ndarray:
        own = self._bins[rows, split.column]
        return np.asarray(own == split.at if self._is_category[split.column] else own <= split.at)

    def gains(self, rows: np.ndarray) -> np.ndarray:
        """(columns, bins): what the two leaves of each single split are worth."""
        left = self._left_sums(self._histogram(rows, np.zeros(len(rows), int), 1))[0]
        return self._leaf(left) + self._leaf(self._values[rows].sum(0) - left) - self._price

    def _grown(self, rows: np.ndarray, depth: int) -> tuple[Split | None, float]:
        best: tuple[Split | None, float] = None, float(self._worth(self._values[rows].sum(0)))
        if not depth or self._values[rows, -1].sum() < 2 * self._least:
            return best
        # Deeper down, the split that is best by itself may yet beat the one that is best for two.
        views = [self._ahead(rows)] * (depth > 1) + [self.gains(rows)] * (depth != 2)
        firsts = [np.unravel_index(v.argmax(), v.shape) for v in views if v.max() > -np.inf]
        for column, at in dict.fromkeys(firsts):
            is_left = self.goes_left(split := Split(int(column), int(at)), rows)
            (left, own), (right, other) = (
                self._grown(rows[s], depth - 1) for s in (is_left, ~is_left)
            )
            if (total := own + other - self._price) > best[1] + 1e-9 * abs(best[1]):
                best = replace(split, left=left, right=right), total
        return best

    def _ahead(self, rows: np.ndarray) -> np.ndarray:
        """(columns, bins): what each split is worth with the best split of either side."""
        found = []
        for column, is_category in enumerate(self._is_category):
            groups = self._bins[rows, column].astype(int)
            counts = self._histogram(rows, groups, groups.max() + 1)
            inner = self._left_sums(counts)  # (bins, columns, bins, numbers)
            totals = counts[:, 0].sum(1)
            all_inner, all_totals = inner.sum(0), totals.sum(0)
            if not is_category:
                inner, totals = inner.cumsum(0), totals.cumsum(0)
            both = self._side(inner, totals) + self._side(all_inner - inner, all_totals - totals)
            both[: int(is_category)] = -np.inf
            found.append(np.pad(both, (0, self._size - len(both)), constant_values=-np.inf))
        return np.stack(found)

    def _side(self, inner: np.ndarray, totals: np.ndarray) -> np.ndarray:
        split = self._leaf(inner) + self._leaf(totals[:, None, None] - inner) - self._price
        return np.asarray(np.maximum(split.max((1, 2)), self._leaf(totals)))

    def _histogram(self, rows: np.ndarray, groups: np.ndarray, count: int) -> np.ndarray:
        """(groups, columns, bins, numbers)"""
        from scipy.sparse import csc_array

        width = self._bins.shape[1]
        cells = (groups[:, None] * width + np.arange(width)) * self._size + self._bins[rows]
        layout = np.ones(cells.size), cells.ravel(), np.arange(len(rows) + 1) * width
        marks = csc_array(layout, shape=(count * width * self._size, len(rows)))
        return np.asarray(marks @ self._values[rows]).reshape(count, width, self._size, -1)

    def _left_sums(self, counts: np.ndarray) -> np.ndarray:
        alone = counts * (np.arange(self._size) > 0)[:, None]
        return np.where(self._is_category[:, None, None], alone, counts.cumsum(2))

    def _leaf(self, sums: np.ndarray) -> np.ndarray:
        return np.where(sums[..., -1] >= self._least * (1 - 1e-9), self._worth(sums), -np.inf)


def best_action(sums: np.ndarray) -> np.ndarray:
    """A leaf takes the action with the highest sum of scores."""
    return np.asarray(sums[..., :-1].max(-1))


def explained(sums: np.ndarray) -> np.ndarray:
    """A leaf gives its mean score, and so takes this much off the squared error."""
    return np.asarray(sums[..., 0] ** 2 / np.maximum(sums[..., 1], 1e-12))
