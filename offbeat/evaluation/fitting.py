"""The rows that the estimators' models take, and training those on the ordinary learner."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from offbeat.algos.base import Algorithm
from offbeat.algos.nets.observation import with_observations
from offbeat.core.scalers import unit_rewards
from offbeat.core.spaces import parts_of
from offbeat.datasets.streaming.stream import Stream
from offbeat.evaluation.candidates import Candidate
from offbeat.evaluation.evidence import Columns, Evidence
from offbeat.learners.learner import TorchLearner
from offbeat.prelearners import (
    Episodes,
    History,
    OfflinePreLearner,
    ScaleActions,
    ScaleObservations,
)

BATCH_SIZE = 256
_ROWS_AT_ONCE = 4096


class ModelRows(OfflinePreLearner):
    """The steps within the horizon, with the time and with what `candidate` would do there.

    Rewards are divided by `unit`, which makes values about 1. Nothing is bootstrapped past the
    horizon, and so its last step needs no next observation.
    """

    def __init__(self, evidence: Evidence, candidate: Candidate | None, history: int) -> None:
        spec, self.yardstick, self.candidate = evidence.data.spec, evidence.yardstick, candidate
        scaling = [ScaleObservations(), ScaleActions(), History(history)]
        super().__init__(spec, scaling, gamma=self.yardstick.gamma)
        self.unit = unit_rewards(spec).scale[0] * self.yardstick.span

    def transform(self, episodes: Episodes) -> Episodes:
        step, definition = episodes.step, self.yardstick
        is_last = step == definition.horizon - 1
        timed = episodes.with_columns(
            step=step,
            clock=definition.clock(step),
            next_clock=definition.clock(step + 1),
            raw_reward=episodes["reward"],
            reward=episodes["reward"] / self.unit,
            discount=episodes["discount"] * ~is_last,
        )
        scaled = super().transform(timed)
        if self.candidate:
            scaled = scaled.with_columns(**self.of_candidate(self.candidate, timed, scaled))
        usable = episodes.transition | (is_last & episodes.has_action)
        keep = usable & ~episodes.overlap & (step < definition.horizon)
        columns = {name: values for name, values in scaled.columns.items() if name != "weight"}
        return replace(scaled, columns=columns, keep=keep)

    def of_candidate(self, candidate: Candidate, raw: Episodes, scaled: Episodes) -> Columns:
        random = random_for(raw)
        own, following = (candidate.choose(raw, prefix, random) for prefix in ("", "next_"))
        if candidate.is_random:
            log_target = candidate.log_propensity(raw)
        else:
            is_same = (own == raw["action"]).reshape(len(raw), -1).all(axis=1)
            log_target = np.where(is_same, 0, -np.inf)
        return {"own_action": own, "next_action": following, "log_target": log_target}

    def __call__(self, episodes: Episodes) -> Columns:
        return super().__call__(episodes) if len(episodes) else {"key": np.zeros(0)}

    def scored(self, episodes: Episodes) -> Columns:
        """As a call, but in full precision."""
        done = self.process(episodes)
        return {name: values[done.keep] for name, values in done.columns.items()}


def random_for(episodes: Episodes) -> np.random.Generator:
    """A block gets the same draws whenever it is read."""
    return np.random.default_rng([int(episodes["key"][0]) % 2**63, int(episodes.step[0])])


def learner_and_stream(
    algorithm: Algorithm, evidence: Evidence, rows: ModelRows, updates: int, seed: int
) -> tuple[TorchLearner, Stream]:
    data = evidence.data
    stream = Stream(
        [*evidence.scored, *evidence.extra],
        rows,
        batch_size=BATCH_SIZE,
        window_rows=max(data.memory_budget // (4 * data.standard_row_bytes(rows)), BATCH_SIZE),
        seed=seed,
        on_ray=evidence.on_ray,
    )
    options: dict[str, Any] = {"total_updates": updates, "backend": evidence.backend}
    return TorchLearner(algorithm, rows.spec, seed=seed, **options), stream


def batches(rows: Columns, names: Sequence[str]) -> Iterator[dict[str, Any]]:
    """The columns as networks take them, a bounded number of rows at a time."""
    parts = [part for name in names for part in parts_of(name) if part in rows]
    for first in range(0, len(rows["obs"]), _ROWS_AT_ONCE):
        tensors = {name: torch.tensor(rows[name][first : first + _ROWS_AT_ONCE]) for name in parts}
        yield with_observations(
            {name: t.float() if t.is_floating_point() else t for name, t in tensors.items()}
        )
