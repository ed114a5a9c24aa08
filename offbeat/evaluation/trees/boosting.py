"""A cross-fitted model of one column of a table: a linear fit, and boosted trees on what it leaves.

Trees need many rows for a slope or an oblique boundary, which the linear fit gets from few.
"""

import warnings
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

import numpy as np
import pandas as pd
import torch

if TYPE_CHECKING:
    import lightgbm

_MOST_ROWS, _MOST_CELLS = 100_000, 6_000_000  # to learn from; cells count once for each class
_LINEAR_ROWS, _LINEAR_CELLS, _LINEAR_COLUMNS = 10_000, 2_000_000, 1000
_LEVELS = 100  # of a category, the commonest of which get a column each
_ROWS_AT_ONCE = 8192
_ROUNDS, _PATIENCE = 200, 8
_STRENGTHS = [1e-4, 1e-2, 1.0, 100.0]  # of a logistic fit: the inverse of its penalty
_NEVER = -8.0  # the score of a class that was not seen
_SETTINGS = {
    "learning_rate": 0.15,
    "num_leaves": 15,
    "lambda_l2": 3,
    "num_threads": 1,  # the folds share the cores, since OpenMP's threads spin on a busy machine
    "deterministic": True,
    "force_col_wise": True,
    "verbosity": -1,
}


@dataclass(frozen=True)
class Table:
    """Named columns of numbers, of which the `categories` hold codes. NaN is a missing value."""

    values: np.ndarray
    names: tuple[str, ...]
    categories: tuple[int, ...] = ()

    @classmethod
    def of(cls, name: str, values: np.ndarray, is_category: bool = False) -> Self:
        """Text becomes codes, which hold for this table alone."""
        if values.dtype == object:
            codes = pd.factorize(values)[0]
            rank = np.argsort(np.argsort(-np.bincount(codes + 1), kind="stable"))
            values, is_category = np.minimum(rank[codes + 1], _LEVELS), True
        values = values.reshape(len(values), -1).astype(np.float64)
        values[~np.isfinite(values)] = np.nan
        width = values.shape[1]
        return cls(values, (name,) * width, tuple(range(width * is_category)))

    @classmethod
    def joined(cls, tables: Sequence["Table"]) -> Self:
        offsets = np.cumsum([0, *(len(each.names) for each in tables)]).tolist()
        return cls(
            np.hstack([each.values for each in tables]),
            tuple(name for each in tables for name in each.names),
            tuple(
                at + n for at, each in zip(offsets, tables, strict=False) for n in each.categories
            ),
        )

    def take(self, rows: np.ndarray | slice) -> "Table":
        return Table(self.values[rows], self.names, self.categories)


class Design:
    """A table as standard scores, with a column for each common level of a category."""

    def __init__(self, table: Table) -> None:
        levels = [(at, np.nan) for at in range(len(table.names)) if at not in table.categories]
        for at in table.categories:
            common = pd.Series(table.values[:, at]).value_counts().index[:_LEVELS]
            levels += [(at, level) for level in common]
        self.sources, self._levels = np.array([at for at, _ in levels]), np.array(levels)[:, 1]
        expanded = np.ma.masked_invalid(self._expanded(table.take(slice(_LINEAR_ROWS))))
        self._mean, spread = expanded.mean(0).filled(0), expanded.std(0).filled(0)
        self._scale = np.where(spread > 1e-9 * np.abs(self._mean), spread, np.inf)

    def __call__(self, table: Table) -> np.ndarray:
        return np.nan_to_num((self._expanded(table) - self._mean) / self._scale).clip(-8, 8)

    def _expanded(self, table: Table) -> np.ndarray:
        values = table.values[:, self.sources]
        return np.where(np.isnan(self._levels), values, values == self._levels)


class Boosted:
    """Each row is scored by a copy that never saw its `fold`. The first rows are learned from.

    With `classes` the scores are logits. `by` is the position of a category, such as the action,
    for each of whose levels the linear fit has its own slopes.
    """

    def __init__(
        self,
        table: Table,
        target: np.ndarray,
        fold: np.ndarray,
        classes: int = 0,
        by: int | None = None,
    ) -> None:
        from sklearn.exceptions import ConvergenceWarning  # slow to import, so only when used

        rows = slice(min(_MOST_ROWS, max(_MOST_CELLS // (len(table.names) * (classes or 1)), 2000)))
        table, target, fold = table.take(rows), target[rows], fold[rows]
        self._classes, self._design = classes, Design(table)
        self._by = np.flatnonzero(self._design.sources == by)
        if (len(self._by) + 1) * len(self._design.sources) > _LINEAR_COLUMNS:
            self._by = self._by[:0]
        self._range = (-np.inf, np.inf) if classes else (target.min(), target.max())
        self._folds = np.unique(fold)
        sides = [
            (np.flatnonzero(fold != each), np.flatnonzero(fold == each)) for each in self._folds
        ]
        sides = [(seen if len(seen) > 1 else np.append(seen, own), own) for seen, own in sides]
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            self._linear, strengths = [], _STRENGTHS
            for seen, own in sides:
                fit, strength = self._fit_linear(table, target, seen, own, strengths)
                self._linear.append(fit)
                strengths = [strength]
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            self._trees = list(
                pool.map(lambda n: self._fit_trees(n, table, target, *sides[n]), range(len(sides)))
            )

    def __call__(self, table: Table, fold: np.ndarray) -> np.ndarray:
        scores = np.zeros((len(fold), self._classes or 1))
        copies = np.searchsorted(self._folds, fold) % len(self._folds)
        for copy, trees in enumerate(self._trees):
            if len(rows := np.flatnonzero(copies == copy)):
                scores[rows] = self._linear_scores(self._linear[copy], own := table.take(rows))
                if trees:
                    found = trees.predict(own.values, raw_score=True, num_threads=1)
                    scores[rows] += found.reshape(len(rows), -1)
        return scores if self._classes else scores[:, 0].clip(*self._range)

    def _features(self, table: Table) -> np.ndarray:
        plain = self._design(table)[:, :_LINEAR_COLUMNS]
        return np.hstack([plain, *(plain * (plain[:, [at]] > 0) for at in self._by)])

    def _fit_linear(
        self,
        table: Table,
        target: np.ndarray,
        seen: np.ndarray,
        own: np.ndarray,
        strengths: Sequence[float],
    ) -> tuple[tuple[np.ndarray, np.ndarray], float]:
        """The slopes and intercepts, and for classes the strength that suits the `own` rows."""
        from sklearn.linear_model import LogisticRegression, RidgeCV

        width = self._features(table.take(slice(1))).shape[1]
        rows = min(_LINEAR_ROWS, max(_LINEAR_CELLS // (width * (self._classes or 1)), 2000))
        features, known = self._features(table.take(seen[:rows])), target[seen[:rows]]
        if not self._classes:
            ridge = RidgeCV(np.geomspace(0.1, 1e7, 17)).fit(features, known)
            return (ridge.coef_[:, None], np.array([ridge.intercept_])), 0
        fits, present = {}, np.unique(known)
        for strength in strengths:
            slopes, intercepts = (
                np.zeros((width, self._classes)),
                np.full(self._classes, _NEVER),
            )
            intercepts[present] = 0
            if len(present) > 1:
                model = LogisticRegression(C=strength).fit(features, known)
                fitted = present[-len(model.coef_) :]  # of two classes, only the second has slopes
                slopes[:, fitted], intercepts[fitted] = model.coef_.T, model.intercept_
            fits[strength] = slopes, intercepts
        probe, truth = table.take(own[:rows]), target[own[:rows]]
        best = min(fits, key=lambda each: self._loss(self._linear_scores(fits[each], probe), truth))
        return fits[best], best

    def _linear_scores(self, fit: tuple[np.ndarray, np.ndarray], table: Table) -> np.ndarray:
        firsts = range(0, len(table.values), _ROWS_AT_ONCE)
        parts = [
            self._features(table.take(slice(at, at + _ROWS_AT_ONCE))) @ fit[0] for at in firsts
        ]
        return np.asarray((np.concatenate(parts) + fit[1]).clip(*self._range))

    def _loss(self, scores: np.ndarray, target: np.ndarray) -> float:
        if not self._classes:
            return float(np.square(scores[:, 0] - target).mean())
        taken = scores[np.arange(len(target)), target]
        return float(np.mean(np.logaddexp.reduce(scores, axis=1) - taken))

    def _fit_trees(
        self, copy: int, table: Table, target: np.ndarray, seen: np.ndarray, own: np.ndarray
    ) -> "lightgbm.Booster | None":
        """None if trees add nothing. The copy's own fold only says when to stop."""
        import lightgbm

        starts = [self._linear_scores(self._linear[copy], table.take(r)) for r in (seen, own)]
        kinds, offsets = (
            list(table.categories),
            starts if self._classes else [s[:, 0] for s in starts],
        )
        training = lightgbm.Dataset(
            table.values[seen], target[seen], init_score=offsets[0], categorical_feature=kinds
        )
        probe = training.create_valid(table.values[own], target[own], init_score=offsets[1])
        settings = _SETTINGS | {"objective": "regression"}
        if self._classes:
            settings |= {"objective": "multiclass", "num_class": self._classes, "max_delta_step": 3}
        stop = lightgbm.early_stopping(_PATIENCE, verbose=False, min_delta=1e-5 * target.var())
        trees = lightgbm.train(settings, training, _ROUNDS, [probe], callbacks=[stop])
        [loss] = trees.best_score["valid_0"].values()
        return trees if loss < self._loss(starts[1], target[own]) else None
