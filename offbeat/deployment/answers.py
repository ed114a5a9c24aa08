"""The columns that predict adds for a trained policy: its actions, rankings and propensities."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from offbeat.core.spaces import CandidateSet, Discrete
from offbeat.datasets.columns import cells
from offbeat.datasets.readers.tensors import to_arrow
from offbeat.deployment.tables import Beside, Observed, column_in
from offbeat.errors import InputError, listing
from offbeat.policy.limiting import PREVIOUS
from offbeat.policy.naming import paths_of
from offbeat.policy.observations import in_parts
from offbeat.policy.policy import NO_DENSITY, Policy

ACTION_COLUMN = "predicted_action"
TOP_COLUMN, SCORES_COLUMN = "predicted_top", "predicted_scores"
PROPENSITY_COLUMN = "predicted_propensity"


@dataclass(frozen=True)
class Asked:
    top: int | None = None
    scores: bool = False
    sample: bool = False
    seed: int | None = None

    @property
    def ranks(self) -> bool:
        return bool(self.top or self.scores)

    @property
    def columns(self) -> list[str]:
        more = {TOP_COLUMN: self.ranks, SCORES_COLUMN: self.scores, PROPENSITY_COLUMN: self.sample}
        return [ACTION_COLUMN, *(name for name, wanted in more.items() if wanted)]

    def check(self, policy: Policy) -> None:
        if self.top is not None and self.top < 1:
            raise InputError(f"--top is at least 1, not {self.top}.")
        if self.ranks and not isinstance(space := policy.spec.actions, Discrete | CandidateSet):
            raise InputError(f"--top and --scores rank one choice, and these actions are {space}.")
        if self.sample and not policy.has_density:
            raise InputError(f"--sample gives each action's propensity, but {NO_DENSITY}.")


class Answers:
    """For consecutive tables of one task."""

    def __init__(self, policy: Policy, asked: Asked, task: int) -> None:
        self._policy, self._asked = policy, asked
        self._random = np.random.default_rng(None if asked.seed is None else [asked.seed, task])
        self._last: dict[str, np.ndarray] = {}

    def __call__(self, table: pa.Table, observed: Observed, beside: Beside) -> pa.Table:
        policy, asked, parts = self._policy, self._asked, []
        offers = beside.offers
        previous = self._previous(table, beside.previous) if policy.limiter.has_memory else None
        for part, rows, mask in in_parts(*observed):
            given: dict[str, Any] = {"candidates": None if offers is None else offers.take(part)}
            given["state"] = None if previous is None else {PREVIOUS: previous[part]}
            actions = policy.act(rows, mask, not asked.sample, self._random, **given)
            columns = {ACTION_COLUMN: as_arrow(actions)}
            if asked.ranks:
                top, scores = policy.rank(rows, mask, asked.top, **given)
                columns[TOP_COLUMN] = pa.array(top, pa.list_(columns[ACTION_COLUMN].type))
                columns[SCORES_COLUMN] = pa.array(scores, pa.list_(pa.float32()))
            if asked.sample:
                chances = policy.log_propensity(rows, actions, mask, **given)
                columns[PROPENSITY_COLUMN] = pa.array(np.exp(chances.astype(np.float64)))
            parts.append(pa.table(columns).select(asked.columns))
        added = pa.concat_tables(parts)
        own = self._as_logged(added[ACTION_COLUMN].combine_chunks()) if asked.sample else {}
        if all(column_in(table, name) is None for name in own):
            for name, values in own.items():
                added = added.append_column(name, values)
        return added

    def _as_logged(self, actions: pa.Array) -> dict[str, pa.Array]:
        """Drawn actions under the training log's names, so that the table is a log itself."""
        spec = self._policy.spec
        if isinstance(spec.actions, CandidateSet) and spec.actions.id_name:
            return {spec.actions.id_name: actions}
        if not spec.names_actions:
            return {"action": actions}
        if paths_of(fields := spec.action_fields)[0] == fields[0].keys:
            return {fields[0].column: actions}
        return dict(zip(actions.type.names, actions.flatten(), strict=True))

    def _previous(self, table: pa.Table, told: Mapping[str, np.ndarray]) -> np.ndarray:
        limiter = self._policy.limiter
        previous = np.full((len(table), limiter.size), np.nan, np.float32)
        for name, (at, field) in limiter.previous_fields.items():
            values, advice = told.get(name), f"give the table a column {name}."
            if values is None and (array := column_in(table, field.name)) is not None:
                logged = cells.numbers(array, field.size, np.float32)
                values = np.vstack([self._last.get(name, logged[:1]), logged[:-1]])
                self._last[name] = logged[-1:]
                warnings.warn(
                    f"The max_change of {listing([field.name])} is measured from its value in the "
                    f"row before. If the rows are not one series in order, {advice}",
                    stacklevel=1,
                )
            if values is None:
                warnings.warn(
                    f"The max_change of {listing([field.name])} is not applied. For that, {advice}",
                    stacklevel=1,
                )
            else:
                previous[:, at : at + field.size] = np.where(np.isinf(values), np.nan, values)
        return previous


def as_arrow(actions: Any) -> pa.Array:
    if isinstance(actions, Mapping):
        return pa.StructArray.from_arrays(list(map(as_arrow, actions.values())), list(actions))
    if actions.dtype.kind in "OU":
        return pa.array(actions.astype(str).tolist())
    return to_arrow(actions) if actions.ndim < 3 else pa.array(actions.tolist())
