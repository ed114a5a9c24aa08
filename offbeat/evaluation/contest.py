"""Telling trained policies apart without a simulator, on a bounded sample of the log.

A policy's worth is its discounted value by fitted Q evaluation, averaged over logged states. That
asks more of a policy than its value from the starts does, and needs no whole episodes. It serves to
choose what to train, and makes none of a verdict's checks.
"""

from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from offbeat.algos.estimators.folds import FOLDS
from offbeat.datasets.offline_data import OfflineData
from offbeat.datasets.streaming.blocks import blocks_of
from offbeat.datasets.streaming.split import Split
from offbeat.errors import TrainingError
from offbeat.evaluation.candidate import Candidate
from offbeat.evaluation.design.blocks import Columns, KeyedBlock
from offbeat.evaluation.design.clustered import mean_and_variance
from offbeat.evaluation.design.offered import for_critics, with_items
from offbeat.evaluation.fitting import BATCH_SIZE, batches
from offbeat.evaluation.ranking import BoundedFQE
from offbeat.learners.backend import BackendName
from offbeat.learners.learner import TorchLearner
from offbeat.prelearners import History, OfflinePreLearner, ScaleActions, ScaleObservations
from offbeat.prelearners.episodes import Episodes

STRETCH = 240  # steps. Long episodes are sampled, and put in folds, in pieces of this length.
_TIMELESS = np.array([1, 0, 0], np.float32)  # the clock of a return that has no last step


@dataclass(frozen=True)
class Worth:
    values: np.ndarray  # (copies of Q, rows), in the rewards' units
    units: np.ndarray

    @property
    def value(self) -> float:
        return float(self.values.mean())

    def lead_over(self, other: "Worth") -> tuple[float, float]:
        """With its standard error: from the choice of rows, and from how far the copies differ."""
        gaps = self.values - other.values
        lead, variance = mean_and_variance(gaps.mean(0), self.units)
        return lead, float(np.sqrt(variance + gaps.mean(1).var(ddof=1) / FOLDS))


class Contest:
    """It reads up to `rows` training rows of `data`, and none that `data` holds out.

    Those that the `unseen` splits hold out, one for each log, come first. The policies have not
    trained on them. Policies are compared at every `stride`-th step, where each chunk begins.
    """

    def __init__(
        self, data: OfflineData, unseen: Sequence[Split], gamma: float, rows: int, stride: int = 1
    ) -> None:
        self._spec, self._stride = data.spec, stride
        self._gamma = (
            min(gamma, 0.999) if data.accounting.episodes < data.accounting.transitions else 0
        )
        self._episodes = list(_sampled(data, unseen, rows))
        rewards, lengths = data.spec.statistics.reward, data.manifests[0].profile.lengths
        has_ends = data.accounting.terminated_episodes == data.accounting.episodes
        self._span = min(1 / (1 - self._gamma), lengths.high[0] if has_ends else np.inf)
        # Without ends, a constant in the rewards adds the same to every policy's worth.
        self._shift = (
            0.0 if data.accounting.terminated_episodes and self._gamma else rewards.mean[0]
        )
        size = float(np.hypot(rewards.mean[0] - self._shift, rewards.std[0])) or 1
        self._unit = size * self._span**0.75
        ends = np.array([rewards.low[0], rewards.high[0]]) - self._shift
        self._lowest, self._highest = np.sort([0, *ends])[[0, -1]] * self._span / self._unit

    def worth(
        self, candidate: Candidate, updates: int, seed: int, backend: BackendName = "auto"
    ) -> Worth | None:
        """None if the fit diverged. With one `seed`, the fits err alike for all policies."""
        scaling = [ScaleObservations(), ScaleActions(), History(candidate.history)]
        prelearner = OfflinePreLearner(self._spec, scaling, gamma=self._gamma)
        parts = [self._rows(prelearner, each, candidate) for each in self._episodes]
        rows = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
        bounds: dict[str, Any] = {"lowest": float(self._lowest), "highest": float(self._highest)}
        algorithm = BoundedFQE(gamma=self._gamma, plan_size=candidate.plan_size, **bounds)
        options: dict[str, Any] = {"seed": seed, "total_updates": updates, "backend": backend}
        with closing(TorchLearner(algorithm, prelearner.spec, **options)) as learner:
            try:
                learner.update_from_iterator(Shuffled(rows, seed), updates)
            except TrainingError:
                return None
        compared = {name: values[rows["step"] % self._stride == 0] for name, values in rows.items()}
        if not len(compared["step"]):
            compared = rows
        critics = learner.networks["critics"]
        found = [
            critics(batch["obs"], batch["own_action"], batch["clock"])[0]
            for batch in batches(compared, ("obs", "own_action", "clock"))
        ]
        values = self._unit * torch.cat(found, -1).double().numpy() + self._shift * self._span
        return Worth(values, compared["unit"])

    def _rows(self, prelearner: OfflinePreLearner, raw: Episodes, candidate: Candidate) -> Columns:
        decided = candidate.decisions(raw, np.random.default_rng(0))
        columns = {name: decided[name] for name in ("own_action", "next_action")}
        for at in ("", "next_"):
            plan = decided.get(f"{at}plan", np.zeros((len(raw), 0), np.float32))
            columns[f"{at}clock"] = np.hstack([np.tile(_TIMELESS, (len(raw), 1)), plan])
        columns |= {"step": raw.step, "reward": (raw["reward"] - self._shift) / self._unit}
        rows = for_critics(with_items({**prelearner.process(raw).columns, **columns}))
        return {name: values[raw.keep] for name, values in rows.items() if name != "weight"}


def _sampled(data: OfflineData, unseen: Sequence[Split], rows: int) -> Iterator[Episodes]:
    """The unseen rows and, if they are too few to fit Q to, as many of the others as it takes."""
    blocks = blocks_of(data.members, data.spec, False)
    splits = [
        split for each, split in zip(data.members, unseen, strict=True) for _ in each.store.shards
    ]
    left = rows
    for is_unseen in (True, False):
        for index in np.random.default_rng(0).permutation(len(blocks)):
            if left <= (0 if is_unseen else rows // 2):
                break
            within: dict[str, Any] = {"also": (splits[index], is_unseen), "segment": STRETCH}
            episodes = KeyedBlock(**vars(blocks[index]), **within).load()
            if episodes.keep.any():
                yield (episodes := _at_most(episodes, left))
                left -= int(episodes.keep.sum())


def _at_most(episodes: Episodes, rows: int) -> Episodes:
    """Whole stretches, picked by their keys, which are hashes."""
    if len(episodes) <= rows:
        return episodes
    keys = episodes["key"]
    return episodes.cut(keys <= np.sort(keys[episodes.keep])[:rows][-1])


@dataclass(frozen=True)
class Shuffled:
    """Batches without end, each drawn afresh."""

    rows: Columns
    seed: int

    def __iter__(self) -> Iterator[Columns]:
        random = np.random.default_rng(self.seed)
        while True:
            index = random.integers(len(self.rows["obs"]), size=BATCH_SIZE)
            yield {name: values[index] for name, values in self.rows.items()}
