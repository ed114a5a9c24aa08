"""Where the log shows what a policy's action leads to, and where it never or hardly takes it.

At an unsupported step the estimators follow the logged action, so that nothing is extrapolated.
What the policy's own action might change there is bounded afterwards.
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import Literal, Self

import numpy as np
from scipy.special import pdtr

from offbeat.core.offers import Offers
from offbeat.core.spaces import Continuous, Discrete
from offbeat.evaluation.candidates import Candidate
from offbeat.evaluation.design.clustered import CLEAR, mean_and_variance, standard_errors_above_0
from offbeat.evaluation.evidence import Columns, Evidence
from offbeat.evaluation.fitting import BehaviourModel, ModelRows
from offbeat.prelearners.episodes import Episodes

Source = Literal["logged", "fitted", "rule"]

_FEW_LACKING = 0.01  # of the rows
_KNOWS_MORE = 0.03  # in the mean log-likelihood, beyond what a model's misfit costs
_SURE, _MOSTLY_SURE, _FEW_SURPRISES = 0.95, 0.85, 0.003
_UNEXPLAINED = 0.01  # of a continuous action's variance, below which it follows a rule
_DOUBTFUL = 7  # times as likely as a rare action: a model's chance that may stand for 0
_FEWEST_TAKEN, _ENOUGH_TAKEN = 2, 20
_WHOLE = 1e-3
_AS_SELDOM = 3  # times as often
_TAILS = (0.01, 0.001)  # shares of the logged continuous actions


@dataclass(frozen=True)
class Propensities:
    """The chances of the logged actions, from the log's column or from a model."""

    model: BehaviourModel
    source: Source
    chance_of: int | None = None  # the column holds this action's chance, whichever was taken
    is_outdone: bool = False  # the model predicts the actions better than the column does
    knows_more: bool = False  # the column does

    @classmethod
    def of(cls, evidence: Evidence, model: BehaviourModel) -> Self:
        rows = evidence.sample(ModelRows(evidence, None, model.history).scored)
        space, fitted = evidence.data.spec.actions, model.log_propensity(rows)
        known = np.isfinite(rows.get("log_propensity", fitted * np.nan))

        def lead(logged: np.ndarray, side: int, least: float) -> bool:
            """Whether the column predicts the actions better or, on the side -1, worse."""
            gaps = side * (logged - fitted)[known].clip(-20, 20)
            is_large = bool(known.any() and gaps.mean() > least)
            return is_large and standard_errors_above_0(gaps, rows["unit"][known]) > CLEAR

        knows_more = bool(known.any()) and lead(rows["log_propensity"], 1, _KNOWS_MORE)
        if evidence.survey.lacking_propensities > _FEW_LACKING * evidence.survey.rows:
            source: Source = "rule" if _follows_rule(rows, model, fitted) else "fitted"
            return cls(model, source, knows_more=knows_more)
        if isinstance(space, Continuous) or not model.is_cross_fitted:
            return cls(model, "logged", knows_more=knows_more)
        readings = [None, 1, 0] if isinstance(space, Discrete) and space.size == 2 else [None]
        for reading in (cls(model, "logged", each, knows_more=knows_more) for each in readings):
            if not lead(reading.logged(rows), -1, 1e-4):
                return reading
        return cls(model, "logged", is_outdone=True)

    def logged(self, rows: Columns) -> np.ndarray:
        """The model stands in where the column has a gap."""
        given = rows["log_propensity"]
        if self.chance_of is not None:
            given = np.where(rows["action"] == self.chance_of, given, _log_rest(given).clip(-20))
        if (known := np.isfinite(given)).all():
            return given
        return np.where(known, given, self.model.log_propensity(rows))


@dataclass(frozen=True)
class Support:
    """An action is unsupported where the logarithm of its chance is at most the `edge`."""

    propensities: Propensities
    choices: int  # of a discrete action, else 0
    edge: float = -np.inf
    heeds_model: bool = True

    @classmethod
    def of(cls, evidence: Evidence, candidate: Candidate, propensities: Propensities) -> Self:
        space, model = evidence.data.spec.actions, propensities.model
        rows = evidence.sample(ModelRows(evidence, candidate, candidate.history).scored)
        is_logged = propensities.source == "logged"
        choices = space.size if isinstance(space, Discrete) else 0
        support = cls(propensities, choices, heeds_model=not (is_logged and choices == 2))
        logged, own, taken = support.chances(rows)
        if propensities.source == "rule":
            return support
        if isinstance(space, Continuous):
            return replace(support, edge=_tail_edge(own, taken))
        # Known propensities make a one-step estimate from a few tries noisy, but not biased.
        is_weighed = is_logged and evidence.yardstick.horizon == 1
        untaken = partial(
            _untaken_edge, model.log_rare, _FEWEST_TAKEN if is_weighed else _ENOUGH_TAKEN
        )
        is_tried = np.isfinite(rows["log_target"])
        edge = untaken(own, taken[is_tried])
        # Logged propensities with a floor overrule the model, unless the actions belie the floor.
        floor, flagged = logged.min(), (own <= edge) & np.isfinite(own)
        is_belied = pdtr(is_same(rows)[flagged].sum(), flagged.sum() * np.exp(floor)) < 0.01
        # So do weights that clearly add up, since what they lack of 1 is the unsupported share.
        mean, variance = mean_and_variance(np.exp(rows["log_target"] - logged), rows["unit"])
        add_up = abs(mean - 1) + 2 * variance**0.5 < _WHOLE
        if (
            is_logged
            and support.heeds_model
            and (add_up or (floor > model.log_rare and not is_belied))
        ):
            support = replace(support, heeds_model=False)
            _, own, taken = support.chances(rows)
            edge = untaken(own, taken[is_tried])
        return replace(support, edge=edge)

    def chances(self, rows: Columns) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """As logarithms: the propensity, and what sets the support of own and logged actions."""
        source, model, agrees = self.propensities.source, self.propensities.model, is_same(rows)
        own = taken = none = np.zeros(len(agrees))
        if source == "rule":
            return none, np.where(agrees, 0, -np.inf), none
        if self.heeds_model:
            own, taken = model.log_chances(rows, "own_action", "action")
        logged = self.propensities.logged(rows) if source == "logged" else taken
        if rows["action"].dtype.kind == "f":
            return logged, own, taken
        if self.choices == 2 and source == "logged":
            own, taken = np.where(agrees, logged, _log_rest(logged)), logged
        elif source == "logged":  # no other action has more than the logged one leaves
            own = np.where(agrees, own, np.minimum(own, _log_rest(logged)))
        if "log_drawn" in rows:  # a policy may take a rare action about as seldom as the log does
            own = np.where(rows["log_drawn"] < own + np.log(_AS_SELDOM), 0, own)
            taken = np.where(rows["log_target"] < taken + np.log(_AS_SELDOM), 0, taken)
        codes = rows["own_action"].reshape(len(agrees), -1)
        is_offered = (codes >= 0).all(axis=1)
        if "mask" in rows:
            is_offered &= rows["mask"][np.arange(len(codes)), codes[:, 0]]
        return logged, np.where(is_offered, own, -np.inf), taken


class SupportedRows(ModelRows):
    """With the candidate's actions where they are supported, and the logged ones elsewhere.

    `log_propensity` becomes the one in use.
    """

    def __init__(self, evidence: Evidence, candidate: Candidate, support: Support) -> None:
        super().__init__(evidence, candidate, candidate.history)
        self._support = support

    def of_candidate(self, candidate: Candidate, raw: Episodes, scaled: Episodes) -> Columns:
        rows = {**scaled.columns, **super().of_candidate(candidate, raw, scaled)}
        logged, own, taken = self._support.chances(rows)
        lacks, edge = (own <= self._support.edge) & raw.has_action, self._support.edge
        logged = np.where(raw.has_action, logged, 0)
        target = np.where(taken <= edge, -np.inf, rows["log_target"])
        lacks_later = np.append(lacks[1:] & ~raw.starts[1:], False)
        own_action, next_action = rows["own_action"].copy(), rows["next_action"].copy()
        own_action[lacks] = rows["action"][lacks]
        next_action[lacks_later] = rows["action"][np.flatnonzero(lacks_later) + 1]
        return {
            **{name: rows[name] for name in ("clock", "next_clock")},
            "own_action": own_action,
            "next_action": next_action,
            "wanted_action": rows["own_action"],
            "log_target": np.logaddexp(target, np.where(lacks, logged, -np.inf)),
            "log_propensity": logged,
            "follows_log": lacks,
            "unsupported": lacks & ~is_same(rows),
        }


def is_same(rows: Columns) -> np.ndarray:
    """Where the candidate takes the logged action."""
    return (rows["own_action"] == rows["action"]).reshape(len(rows["action"]), -1).all(axis=1)


def _follows_rule(rows: Columns, model: BehaviourModel, fitted: np.ndarray) -> bool:
    """A model is unsure along a rule's boundary, which would pass for exploration."""
    if (action := rows["action"]).dtype.kind == "f":
        missed = np.square(action - model.likeliest(rows)).mean(0)
        return bool((missed <= _UNEXPLAINED * action.var(0) + 1e-4).all())
    chance = np.exp(fitted)
    if "candidates" in rows and (is_free := Offers.of(rows["candidates"]).counts > 1).any():
        chance = chance[is_free]
    return np.mean(chance > _SURE) >= _MOSTLY_SURE and np.mean(chance < 1 - _SURE) <= _FEW_SURPRISES


def _untaken_edge(log_rare: float, most: int, own: np.ndarray, tried: np.ndarray) -> float:
    """The highest chance below which the log `tried` the policy's actions a handful of times."""
    doubtful = own[np.isfinite(own) & (own < log_rare + np.log(_DOUBTFUL))]
    levels, counts = np.unique(doubtful, return_counts=True)
    allowed = np.clip(np.exp(log_rare) * np.cumsum(counts), _FEWEST_TAKEN, most)
    is_untaken = np.searchsorted(np.sort(tried), levels, "right") <= allowed
    return float(levels[is_untaken].max(initial=-np.inf))


def _tail_edge(own: np.ndarray, taken: np.ndarray) -> float:
    """The density below which the policy acts more than twice as often as the log does."""
    edges = zip(_TAILS, np.quantile(taken, _TAILS), strict=True)
    return next((float(edge) for share, edge in edges if np.mean(own <= edge) > 2 * share), -np.inf)


def _log_rest(log_chance: np.ndarray) -> np.ndarray:
    with np.errstate(divide="ignore"):
        return np.asarray(np.log(-np.expm1(np.minimum(log_chance, 0))))
