"""Boosted trees in the place of the networks that model the logging policy and the reward."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from offbeat.algos.estimators.folds import FOLDS
from offbeat.algos.nets.distributions import Categorical, Distribution
from offbeat.core.scalers import unit_actions
from offbeat.core.spaces import CandidateSet, Discrete, Mixed, choices_of, entry_names
from offbeat.core.spec import DataSpec
from offbeat.evaluation.evidence import Columns, Evidence
from offbeat.evaluation.favour import FavouringBehaviour
from offbeat.evaluation.fitting import BehaviourModel, ModelRows
from offbeat.evaluation.trees.boosting import Boosted, Table
from offbeat.evaluation.values import RowValues

_TREE_FOLDS = 5
_MOST_CLASSES = 12  # each needs trees of its own
_MOST_IN_EPISODES = 4  # whose rows FQE reads several times


def observed(rows: Columns, spec: DataSpec, prefix: str = "") -> Table:
    space, values = spec.observations, rows[f"{prefix}obs"]
    names = entry_names(space.fields) or ["no context"]
    names += [f"gaps in {names[at]}" for at in (space.filling.marked if space.filling else ())]
    frames = values.shape[1] // len(names)
    categories = [frame * len(names) + at for frame in range(frames) for at in space.vocabularies]
    return Table(values.astype(np.float64), tuple(names * frames), tuple(categories))


def acted(rows: Columns, column: str, spec: DataSpec, name: str = "the action") -> Table:
    """A column of actions. A candidate is its features."""
    if isinstance(space := spec.actions, CandidateSet):
        values = rows[f"{column}.item"][:, : space.features.size].astype(np.float64)
        return Table(values, (name,) * space.features.size, tuple(space.features.vocabularies))
    if isinstance(space, Mixed):
        values, entries = unit_actions(space).invert(rows[column]), [c.entry for c in space.choices]
        values[:, entries] = values[:, entries].round()
        return Table(values, (name,) * space.size, tuple(entries))
    return Table.of(name, rows[column], is_category=bool(choices_of(space)))


def folds(rows: Columns, count: int = _TREE_FOLDS) -> np.ndarray:
    return rows["unit"] // (2 * FOLDS) % count


def behaviour_model(evidence: Evidence, history: int, seed: int) -> BehaviourModel:
    spec = evidence.data.spec
    most = _MOST_CLASSES if evidence.yardstick.horizon == 1 else _MOST_IN_EPISODES
    has_few = isinstance(spec.actions, Discrete) and 1 < spec.actions.size <= most
    if has_few and not spec.observations.images:
        return TreeBehaviour(evidence, history)
    if isinstance(spec.actions, CandidateSet) and spec.actions.id_name:
        return FavouringBehaviour(evidence, history, seed)
    return BehaviourModel(evidence, history, seed)


class TreeBehaviour(BehaviourModel):
    def __init__(self, evidence: Evidence, history: int) -> None:
        self.history, self._spec = history, evidence.data.spec
        self._space, self.is_cross_fitted = self._spec.actions, True
        rows = evidence.sample(ModelRows(evidence, None, history).scored)
        self._model = Boosted(self._table(rows, ""), rows["action"], folds(rows), self._space.size)
        self._threshold = self.log_rare

    def _table(self, rows: Columns, prefix: str) -> Table:
        more = [rows[f"{prefix}clock"][:, 1], *([rows[f"{prefix}mask"]] if "mask" in rows else [])]
        return Table.joined([observed(rows, self._spec, prefix), *(Table.of("", m) for m in more)])

    def _policies(
        self, rows: Columns, prefix: str, *more: str
    ) -> Iterator[tuple[Distribution, Any]]:
        logits = self._model(self._table(rows, prefix), folds(rows))
        logits = np.where(rows[f"{prefix}mask"], logits, -np.inf) if "mask" in rows else logits
        yield Categorical(torch.tensor(logits)), {name: torch.tensor(rows[name]) for name in more}


class TreeValues:
    """The Q function of one-step episodes, which is the mean reward and suits every policy."""

    def __init__(self, evidence: Evidence, history: int) -> None:
        self._spec = evidence.data.spec
        rows = evidence.sample(ModelRows(evidence, None, history).scored)
        # A few huge rewards would bend the fit. What it leaves is in the errors all the same.
        reward = rows["raw_reward"].clip(*np.quantile(rows["raw_reward"], [0.002, 0.998]))
        by = None if isinstance(self._spec.actions, CandidateSet) else 0
        self._model = Boosted(self._table(rows, "action"), reward, folds(rows), by=by)

    @staticmethod
    def suit(evidence: Evidence) -> bool:
        spec = evidence.data.spec
        is_table = bool(choices_of(spec.actions)) and not spec.observations.images
        return is_table and evidence.yardstick.horizon == 1

    def __call__(self, rows: Columns) -> RowValues:
        q, v = (self._model(self._table(rows, n), folds(rows)) for n in ("action", "own_action"))
        error, weight = rows["raw_reward"] - q, np.exp(rows["log_target"] - rows["log_propensity"])
        return RowValues(q, v, weight * error, np.tile(v[:, None], FOLDS), error, weight)

    def _table(self, rows: Columns, action: str) -> Table:
        return Table.joined([acted(rows, action, self._spec), observed(rows, self._spec)])
