"""Leaves that each hold a score for candidates: a short sum of terms, fitted as a choice model.

A rule cannot compare a candidate with the others of its row, so a tree over candidates would give
many of them the same score. Here the tree asks about the row, and its leaves rank the candidates.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from offbeat.core.sql.spelling import literal
from offbeat.evaluation.explaining.features import Feature
from offbeat.evaluation.explaining.logit import Logit
from offbeat.evaluation.explaining.preferences import Preference
from offbeat.evaluation.explaining.terms import Term, terms_of
from offbeat.evaluation.explaining.tree import Leaves

Score = tuple[tuple[int, float], ...]  # terms with their weights, the weightiest first

MOST_ROWS = 6000
_WIDTH, _MOST_PAIRS, _SEEN_PAIRS = 24, 60_000, 16_000  # of a row, in all, and in one fit
_KEPT_TERMS, _MOST_TERMS = 120, 5
_PLAIN_BONUS = 1.3  # a feature as it is reads better than a product that does about as well


class Scores(Leaves):
    """It knows only the first of the `rows` that it is given: its `rows`."""

    def __init__(
        self,
        own: Sequence[Feature],
        context: Sequence[Feature],
        counts: np.ndarray,
        chosen: np.ndarray,
        rows: np.ndarray,
    ) -> None:
        width = min(int(counts.max()), _WIDTH)
        self.rows = rows = rows[: min(MOST_ROWS, _MOST_PAIRS // width)]
        self._place = np.zeros(len(counts), int)
        self._place[rows] = np.arange(len(rows))
        positions, self._filled = _thinned(counts[rows], chosen[rows], width)
        is_chosen = self._filled & (positions == chosen[rows, None])
        self._chosen, self._any = is_chosen.argmax(axis=1), own[0]
        pairs = ((np.cumsum(counts) - counts)[rows, None] + positions).ravel()
        own = [replace(each, values=each.values[pairs]) for each in own]
        context = [replace(each, values=each.values[rows.repeat(width)]) for each in context]
        own.sort(key=lambda each: -self._pull(np.nan_to_num(each.values)))
        context.sort(key=lambda each: -self._pull_with(each, own))
        terms = [(t, self._pull(t.values())) for t in terms_of(own, context, is_chosen.ravel())]
        terms.sort(key=lambda each: (not each[0].is_plain, -each[1]))
        plain = sum(term.is_plain for term, _ in terms)
        del terms[_KEPT_TERMS // 2 : plain]  # very many would leave no room for the others
        self._terms = [term for term, pull in terms if pull >= 0][:_KEPT_TERMS]
        columns = [self._centred(term.values()) for term in self._terms]
        self._scale = np.array([each.std() for each in columns])
        self._table = np.zeros((len(rows), width, len(columns)), np.float32)
        for at, column in enumerate(columns):
            self._table[..., at] = column / self._scale[at]
        self._is_plain = np.array([term.is_plain for term in self._terms], bool)
        self._ids = [each for each in own if len(each.words or ()) > _MOST_TERMS]
        self._fits: dict[bytes, Score | Preference] = {}

    def fit(self, rows: np.ndarray) -> Score | Preference:
        if (key := rows.tobytes()) not in self._fits:
            at = self._place[rows]
            seen = self._filled[at], self._chosen[at]
            orders = [Preference.learned(f, self._offered(f, at), *seen) for f in self._ids]
            score = self._fitted(rows[: _SEEN_PAIRS // self._filled.shape[1]])
            options: list[Score | Preference] = [score, *orders]
            self._fits[key] = min(options, key=lambda each: self.losses(each, rows).sum())
        return self._fits[key]

    def losses(self, value: Score | Preference, rows: np.ndarray) -> np.ndarray:
        at = self._place[rows]
        scores = np.where(self._filled[at], self._scored(value, at), -np.inf)
        return np.asarray(scores.argmax(axis=1) != self._chosen[at], float)

    def targets(self, value: Score | Preference, rows: np.ndarray) -> np.ndarray:
        """How each row pulls on the weights, as in model-based recursive partitioning."""
        at = self._place[rows]
        used = [] if isinstance(value, Preference) else [term for term, _ in value]
        terms = list(dict.fromkeys([*used, *np.flatnonzero(self._is_plain)[:16].tolist()]))
        # From no weights at all: once fitted they grow without end, and only misses would speak.
        chances = self._filled[at] / self._filled[at].sum(axis=1, keepdims=True)
        table = self._table[at][..., terms]
        usual = np.einsum("rc,rct->rt", chances, table)
        pulls = table[np.arange(len(at)), self._chosen[at]] - usual
        return np.hstack([pulls, np.zeros((len(at), 1))]) / np.append(pulls.std(0) + 1e-9, 1)

    def sql(self, value: Score | Preference) -> str:
        if isinstance(value, Preference):
            return value.sql
        # A rule is a score only if it reads some feature of the candidate.
        return self._written(value, as_sql=True) or f"if({self._any.sql} IS NULL, 0, 0)"

    def describe(self, value: Score | Preference) -> dict[str, Any]:
        if isinstance(value, Preference):
            return value.describe()
        terms = [
            {"term": self._terms[at].text, "weight": weight, "is_test": self._terms[at].is_test}
            for at, weight in value
        ]
        action = f"highest {self._written(value, as_sql=False)}" if value else "the first candidate"
        if len(value) == 1 and not self._terms[value[0][0]].is_test:
            action = f"{'highest' if value[0][1] > 0 else 'lowest'} {terms[0]['term']}"
        return {"action": action, "score": terms}

    def _centred(self, values: np.ndarray) -> np.ndarray:
        """Only differences within a row count. These are from its first, so that ties stay ties."""
        values = values.reshape(self._filled.shape).astype(float)
        return np.where(self._filled, values - values[:, :1], 0)

    def _pull(self, values: np.ndarray) -> float:
        """How far the chosen candidates stand out in it; -1 if it never tells any apart."""
        centred = self._centred(values)
        if not 0 < (spread := centred.std()) < np.inf:
            return -1
        usual = centred.sum(axis=1) / self._filled.sum(axis=1)
        return float(abs((centred[np.arange(len(usual)), self._chosen] - usual).mean()) / spread)

    def _pull_with(self, feature: Feature, own: Sequence[Feature]) -> float:
        values = np.nan_to_num(feature.values)
        products = ((values - values.mean()) * np.nan_to_num(each.values) for each in own[:3])
        return max(map(self._pull, products))

    def _offered(self, feature: Feature, at: np.ndarray) -> np.ndarray:
        return np.asarray(feature.codes.reshape(self._filled.shape)[at])

    def _scored(self, value: Score | Preference, at: np.ndarray) -> np.ndarray:
        if isinstance(value, Preference):
            return value.scores(self._offered(value.feature, at))
        scores = np.zeros(self._filled[at].shape)
        for term, weight in value:
            scores += weight * self._scale[term] * self._table[at, :, term]
        return scores

    def _fitted(self, rows: np.ndarray) -> Score:
        """Terms are added while they help, and then dropped or rounded while that does no harm."""
        at = self._place[rows]
        seen = Logit(self._table[at], self._filled[at], self._chosen[at])

        def misses(score: Score) -> float:
            return float(self.losses(score, rows).sum())

        def raw(terms: list[int], weights: np.ndarray) -> Score:
            order = np.argsort(-np.abs(weights))
            return tuple((terms[n], float(weights[n] / self._scale[terms[n]])) for n in order)

        terms, weights, tried = list[int](), np.zeros(0), list[Score]([()])
        while len(terms) <= min(_MOST_TERMS, len(self._terms) - 1) and misses(tried[-1]):
            promise = seen.promise(terms, weights) * np.where(self._is_plain, _PLAIN_BONUS, 1)
            promise[terms] = -1
            terms = [*terms, int(promise.argmax())]
            weights = seen.weights(terms, np.append(weights, 0))
            tried.append(raw(terms, weights))
        while len(terms) > 1:
            weakest = seen.weakest(terms, weights)
            terms, weights = terms[:weakest] + terms[weakest + 1 :], np.delete(weights, weakest)
            weights = seen.weights(terms, weights)
            tried.append(raw(terms, weights))
        missed = {score: misses(score) for score in tried if len(score) <= _MOST_TERMS}
        allowed = (least := min(missed.values())) + np.sqrt(least) / 2
        best = min((s for s in missed if missed[s] <= allowed), key=lambda s: (len(s), missed[s]))
        allowed = missed[best] + np.sqrt(missed[best]) / 2
        roundings = [_rounded(best, digits) for digits in range(1, 3 if missed[best] > 5 else 5)]
        return next((each for each in roundings if misses(each) <= allowed), roundings[-1])

    def _written(self, score: Score, as_sql: bool) -> str:
        text = ""
        for at, weight in score:
            sign = (" - " if text else "-") if weight < 0 else " + " * bool(text)
            text += sign + _weighted(self._terms[at], literal(abs(weight)), as_sql)
        return text


def _thinned(counts: np.ndarray, chosen: np.ndarray, width: int) -> tuple[np.ndarray, np.ndarray]:
    """Of each list the chosen candidate and random others, in their order; and which are real."""
    draws = np.random.default_rng(0).random((len(counts), counts.max(initial=width)))
    draws += np.arange(draws.shape[1]) >= counts[:, None]
    draws[np.arange(len(counts)), chosen] = -1
    positions = np.sort(np.argsort(draws, axis=1)[:, :width], axis=1)
    filled = positions < counts[:, None]
    return positions * filled, filled


def _rounded(score: Score, digits: int) -> Score:
    """Scores are compared only within a row, so the first weight can be 1."""
    unit = (abs(score[0][1]) if score else 0) or 1
    return tuple((term, float(f"{weight / unit:.{digits}g}")) for term, weight in score)


def _weighted(term: Term, weight: str, as_sql: bool) -> str:
    if term.is_test:
        return f"if({term.sql}, {weight}, 0)" if as_sql else f"({weight} if {term.text})"
    return f"{weight} * " * (weight != "1") + (term.sql if as_sql else term.text)
