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
from offbeat.prelearners import OfflinePreLearner
from offbeat.prelearners.episodes import Episodes

STRETCH = 240  # steps. Long episodes are sampled, and put in folds, in pieces of this length.
_TIMELESS = np.array([1, 0, 0], np.float32)  # the clock of a return that has no last step


@dataclass(frozen=True)
class Worth:
    values: np.ndarray  # (copies of Q, rows), in the rewards' units
    units: np.ndarray
    weights: np.ndarray | None = None

    @property
    def value(self) -> float:
        return float(np.average(self.values.mean(0), weights=self.weights))

    def lead_over(self, other: "Worth") -> tuple[float, float]:
        """With its standard error: from the choice of rows, and from how far the copies differ."""
        gaps = self.values - other.values
        leads = np.average(gaps, 1, self.weights)
        shares = 1 if self.weights is None else self.weights / self.weights.mean()
        _, variance = mean_and_variance(shares * (gaps.mean(0) - leads.mean()), self.units)
        return float(leads.mean()), float(np.sqrt(variance + leads.var(ddof=1) / FOLDS))


class Contest:
    """It reads up to `rows` training rows of `data`, and none that `data` holds out.

    Those that the `unseen` splits hold out, one for each log, come first. The policies have not
    trained on them. `prelearner` gives the discount, and the single steps' rewards as the policies
    were trained for them. They are compared at every `stride`-th step, where each chunk begins.
    """

    def __init__(
        self,
        data: OfflineData,
        unseen: Sequence[Split],
        prelearner: OfflinePreLearner,
        rows: int,
        stride: int = 1,
    ) -> None:
        self._prelearner, self._stride, counts = prelearner, stride, data.accounting
        self._episodes = list(_sampled(data, unseen, rows))
        longest = max(each.profile.lengths.high[0] for each in data.manifests)
        has_ends = counts.terminated_episodes == counts.episodes
        self._span = min(1 / (1 - prelearner.gamma), longest if has_ends else np.inf)
        done = map(prelearner.process, self._episodes)
        rewards = np.concatenate([each["reward"][each.keep] for each in done], dtype=np.float64)
        rewards = rewards if len(rewards) else np.zeros(1)
        # Unless ends can come sooner or later, a constant adds the same to every policy's worth.
        self._shift = 0.0 if counts.terminated_episodes and longest > 1 else float(rewards.mean())
        rewards -= self._shift
        self._unit = (float(np.sqrt(np.square(rewards).mean())) or 1) * self._span**0.75
        ends = np.array([min(rewards.min(), 0), max(rewards.max(), 0)]) * self._span / self._unit
        self._bounds: dict[str, Any] = dict(zip(("lowest", "highest"), ends.tolist(), strict=True))

    def worth(
        self,
        candidate: Candidate,
        updates: int,
        seed: int,
        backend: BackendName = "auto",
        device: str = "cpu",
    ) -> Worth | None:
        """None if the fit diverged. With one `seed`, the fits err alike for all policies."""
        parts = [self._rows(each, candidate) for each in self._episodes]
        rows = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
        if not len(rows["step"]):
            return None
        algorithm = BoundedFQE(plan_size=candidate.plan_size, **self._bounds)
        options: dict[str, Any] = {"seed": seed, "total_updates": updates, "backend": backend}
        learner = TorchLearner(algorithm, self._prelearner.spec, device=device, **options)
        with closing(learner):
            try:
                learner.update_from_iterator(Shuffled(rows, seed), updates)
            except TrainingError:
                return None
        begins = (rows["step"] % self._stride == 0) & (rows.get("weight", 1) > 0)
        compared = {name: values[begins] for name, values in rows.items()} if begins.any() else rows
        critics = learner.networks["critics"].cpu()
        found = [
            critics(batch["obs"], batch["own_action"], batch["clock"])[0]
            for batch in batches(compared, ("obs", "own_action", "clock"))
        ]
        values = self._unit * torch.cat(found, -1).double().numpy() + self._shift * self._span
        return Worth(values, compared["unit"], compared.get("weight") if begins.any() else None)

    def _rows(self, raw: Episodes, candidate: Candidate) -> Columns:
        """The decisions go through the transforms too, which may remove rows."""
        decided = candidate.decisions(raw, np.random.default_rng(0))
        done = self._prelearner.process(
            raw.with_columns(**{f"/{k}": v for k, v in decided.items()})
        )
        columns = {name: done[f"/{name}"] for name in ("own_action", "next_action")}
        for at in ("", "next_"):
            plan = done.columns.get(f"/{at}plan", np.zeros((len(done), 0), np.float32))
            columns[f"{at}clock"] = np.hstack([np.tile(_TIMELESS, (len(done), 1)), plan])
        columns |= {"step": done.step, "reward": (done["reward"] - self._shift) / self._unit}
        rows = for_critics(with_items({**done.columns, **columns}))
        return {name: values[done.keep] for name, values in rows.items() if name[0] != "/"}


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
