"""Growing a tree with scikit-learn, which knows nothing of words and never looks ahead."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from sklearn.tree import DecisionTreeRegressor

from offbeat.evaluation.explaining.features import Feature
from offbeat.evaluation.explaining.polishing import polished
from offbeat.evaluation.explaining.tree import Leaf, Leaves, Question, Split, Tree

_MOST_FEATURES, _TRIED, _LOOKED_AT = 30, 7, 4000  # the last are rows


def fitted(features: Sequence[Feature], leaves: Leaves, rows: np.ndarray, depth: int) -> Tree:
    """`rows` are in a random order, so that their first ones are a sample."""
    grower = _Grower(features, leaves, smallest=int(np.clip(len(rows) // 200, 1, 5)))
    return polished(grower.narrowed(rows).grown(rows, depth), leaves, rows)


class _Cut(NamedTuple):
    column: int
    above: float
    missing: bool

    def answers(self, table: np.ndarray) -> np.ndarray:
        values = table[:, self.column]
        return np.where(np.isnan(values), self.missing, values > self.above)


@dataclass(frozen=True)
class _Grower:
    features: Sequence[Feature]
    leaves: Leaves
    smallest: int  # of the leaves, in rows

    def narrowed(self, rows: np.ndarray) -> "_Grower":
        """Of very many features, those that a deep tree uses most."""
        if len(self.features) <= _MOST_FEATURES:
            return self
        rows = rows[:_LOOKED_AT]
        targets = self.leaves.targets(self.leaves.fit(rows), rows)
        use = self._learned(self._table(rows, targets), targets, 8).feature_importances_
        kept = np.sort(np.argsort(-use, kind="stable")[:_MOST_FEATURES])
        return replace(self, features=[self.features[at] for at in kept])

    def grown(self, rows: np.ndarray, depth: int) -> Tree:
        leaf = Leaf(self.leaves.fit(rows))
        if not (depth and self.features and self.leaves.losses(leaf.value, rows).any()):
            return leaf
        targets = self.leaves.targets(leaf.value, rows)
        table = self._table(rows, targets)
        if not (tried := list(self._openings(table, targets, depth))):
            return leaf
        few = table[:_LOOKED_AT], targets[:_LOOKED_AT]
        errors = [self._error_after(*few, each, depth - 1) if tried[1:] else 0 for each in tried]
        # The library's own first question stands, unless another is clearly better.
        best = tried[np.argmin(errors) if min(errors) < 0.98 * errors[0] else 0]
        column, answers = _first_to_part(table, best)
        question = _question(self.features[column], rows, answers)
        sides = (self.grown(side, depth - 1) for side in (rows[answers], rows[~answers]))
        return Split(question, *sides)

    def _table(self, rows: np.ndarray, targets: np.ndarray) -> np.ndarray:
        columns = (
            f.ranks[rows] if f.words is None else _ordered(f.codes[rows], targets)
            for f in self.features
        )
        return np.stack(list(columns), axis=1, dtype=np.float32)

    def _learned(self, table: np.ndarray, targets: np.ndarray, depth: int) -> DecisionTreeRegressor:
        # On one-hot targets, the squared error is Gini's impurity.
        settings = {"max_depth": depth, "min_samples_leaf": self.smallest, "random_state": 0}
        return DecisionTreeRegressor(**settings).fit(table, targets)

    def _openings(self, table: np.ndarray, targets: np.ndarray, depth: int) -> Iterator[_Cut]:
        """What a greedy tree asks later may be better asked first, so its splits are all tried."""
        tree = self._learned(table, targets, min(depth + (depth > 1), 4)).tree_
        inner = np.flatnonzero(tree.children_left >= 0)
        for at in inner[np.argsort(-tree.n_node_samples[inner], kind="stable")][:_TRIED]:
            cut = _Cut(int(tree.feature[at]), tree.threshold[at], not tree.missing_go_to_left[at])
            if 0 < cut.answers(table).sum() < len(table):
                yield cut

    def _error_after(self, table: np.ndarray, targets: np.ndarray, cut: _Cut, depth: int) -> float:
        answers, error = cut.answers(table), 0.0
        for side in filter(np.any, (answers, ~answers)):
            guess = self._learned(table[side], targets[side], depth).predict(table[side])
            error += np.square(guess.reshape(side.sum(), -1) - targets[side]).sum()
        return error


def _ordered(codes: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Words in the order of their targets' main axis, so that a threshold parts them into sets.

    For one target that finds the best sets, and for several good ones.
    """
    counts = np.bincount(codes).clip(1)[:, None]
    sums = np.stack([np.bincount(codes, each) for each in (targets - targets.mean(0)).T], 1)
    means = sums / counts
    axis = np.linalg.svd(means * np.sqrt(counts), full_matrices=False)[2][0]
    return np.argsort(np.argsort(means @ axis))[codes]


def _first_to_part(table: np.ndarray, cut: _Cut) -> tuple[int, np.ndarray]:
    """Of the columns that part the rows alike, such as an age and its group, the first."""
    answers = cut.answers(table)
    for column in range(cut.column):
        for side in (answers, ~answers):
            if table[side, column].min() > table[~side, column].max():
                return column, side
    return cut.column, answers


def _question(feature: Feature, rows: np.ndarray, answers: np.ndarray) -> Question:
    """One that gives these answers."""
    values = feature.values[rows]
    is_known = ~np.isnan(values)
    missing, yes, no = answers[~is_known].any(), values[is_known & answers], values[~answers]
    question = Question(feature, missing=bool(missing))
    if feature.words is not None:
        return replace(question, codes=frozenset(yes.astype(int).tolist()))
    if not len(yes):
        return question
    return replace(question, threshold=float(np.nanmax(no, initial=yes.min() - abs(yes.min()) - 1)))
