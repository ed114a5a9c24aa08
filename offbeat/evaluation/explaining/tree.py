"""A tree of questions about a row, and the SQL and the words that say the same."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from offbeat.core.sql.spelling import literal
from offbeat.evaluation.explaining.features import Feature


@dataclass(frozen=True)
class Question:
    """With neither a threshold nor codes, it asks only whether the value is missing."""

    feature: Feature
    threshold: float | None = None  # yes above it
    inclusive: bool = False  # and at it
    codes: frozenset[int] = frozenset()  # yes for these words
    missing: bool = False  # the answer where there is no value

    def answers(self, rows: np.ndarray) -> np.ndarray:
        values = self.feature.values[rows]
        if self.threshold is None:
            known = np.isin(values, list(self.codes))
        else:
            known = values >= self.threshold if self.inclusive else values > self.threshold
        return np.where(np.isnan(values), self.missing, known)

    @property
    def sql(self) -> str:
        """A comparison with NULL is no yes, so the missing are named only where they are one."""
        name, tests = self.feature.sql, []
        words = [literal((self.feature.words or ())[code]) for code in sorted(self.codes)]
        if self.threshold is not None:
            tests.append(f"{name} >{'=' * self.inclusive} {literal(self.threshold)}")
        elif words:
            tests.append(f"{name} IN ({', '.join(words)})" if words[1:] else f"{name} = {words[0]}")
        return " OR ".join(tests + [f"{name} IS NULL"] * self.missing)


@dataclass(frozen=True)
class Leaf:
    value: Any


@dataclass(frozen=True)
class Split:
    question: Question
    yes: "Tree"
    no: "Tree"

    def parted(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        answers = self.question.answers(rows)
        return rows[answers], rows[~answers]


Tree = Leaf | Split
Step = tuple[Question, bool]  # with its answer


class Leaves(ABC):
    """What a tree's leaves hold, and how well that imitates."""

    @abstractmethod
    def fit(self, rows: np.ndarray) -> Any: ...

    @abstractmethod
    def losses(self, value: Any, rows: np.ndarray) -> np.ndarray:
        """For each row. A wrong choice costs 1."""

    @abstractmethod
    def targets(self, value: Any, rows: np.ndarray) -> np.ndarray:
        """(rows, numbers), which are alike for rows that could share a leaf."""

    @abstractmethod
    def sql(self, value: Any) -> str: ...

    @abstractmethod
    def describe(self, value: Any) -> dict[str, Any]:
        """With its `action` in words."""


def losses_of(tree: Tree, leaves: Leaves, rows: np.ndarray) -> np.ndarray:
    losses = np.zeros(len(rows))
    if isinstance(tree, Leaf):
        return leaves.losses(tree.value, rows) if len(rows) else losses
    answers = tree.question.answers(rows)
    losses[answers] = losses_of(tree.yes, leaves, rows[answers])
    losses[~answers] = losses_of(tree.no, leaves, rows[~answers])
    return losses


def paths_of(tree: Tree, path: Sequence[Step] = ()) -> Iterator[tuple[Sequence[Step], Leaf]]:
    if isinstance(tree, Leaf):
        yield path, tree
    else:
        yield from paths_of(tree.yes, (*path, (tree.question, True)))
        yield from paths_of(tree.no, (*path, (tree.question, False)))


def following(path: Sequence[Step], rows: np.ndarray) -> np.ndarray:
    for question, answer in path:
        rows = rows[question.answers(rows) == answer]
    return rows


def sql_of(tree: Tree, leaves: Leaves) -> str:
    cases = []
    while isinstance(tree, Split):
        cases.append(f"WHEN {tree.question.sql} THEN {sql_of(tree.yes, leaves)}")
        tree = tree.no
    last = leaves.sql(tree.value)
    return f"CASE {' '.join(cases)} ELSE {last} END" if cases else last
