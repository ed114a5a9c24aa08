"""How the logging policy acts, by a small model of it."""

from contextlib import closing
from dataclasses import dataclass

import numpy as np
import torch

from offbeat.algos.estimators.behaviour import Behaviour, Mixture
from offbeat.algos.estimators.folds import CLOCK_SIZE, FOLDS
from offbeat.core.spaces import Continuous, ObservationSpace
from offbeat.core.spec import DataSpec
from offbeat.datasets.offline_data import OfflineData
from offbeat.evaluation.contest import STRETCH, Shuffled
from offbeat.evaluation.design.blocks import Columns
from offbeat.evaluation.fitting import batches
from offbeat.learners.backend import BackendName
from offbeat.learners.learner import TorchLearner
from offbeat.prelearners import History, OfflinePreLearner, ScaleActions, ScaleObservations
from offbeat.training.surveying import sampled_blocks

_MEASURED_ROWS, _MOST_NUMBERS, _DEVIATIONS = 20_000, 32, 3
_FAR_LIKELIER = np.log(3)


@dataclass(frozen=True)
class Habits:
    """Of continuous actions. A surprise is an action less the mean of those in its situation."""

    variety: float  # the share of the actions' variance that is surprise
    persistence: float  # the correlation of a surprise with the next
    many_moded: float  # the share of the rows whose mean action is far less likely than their own
    chance: float = 0.0  # the share of a step's change that observation and action do not predict

    @classmethod
    def of(cls, data: OfflineData, history: int, updates: int, backend: BackendName) -> "Habits":
        scaling = [ScaleObservations(), ScaleActions(), History(history)]
        prelearner = OfflinePreLearner(
            data.spec, scaling, columns=("obs", "action", "next_obs", "step")
        )
        parts = [prelearner(each.with_columns(step=each.step)) for each in sampled_blocks(data)]
        rows = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
        begins = np.diff(rows["step"], prepend=-2) != 1
        rows["fold"] = np.cumsum(begins | (rows["step"] % STRETCH == 0)) % FOLDS
        rows["clock"] = np.zeros((len(begins), CLOCK_SIZE), np.float32)

        surprise, gaps = _surprises(rows, prelearner.spec, updates, backend)
        actions = rows["action"][: len(surprise)]
        gaps = gaps[(np.abs(actions) < 1).all(1)]  # a bound would pass for a mode
        follows, size = ~begins[1 : len(surprise)], np.square(surprise).sum(1).mean() + 1e-12
        together = (surprise[1:] * surprise[:-1]).sum(1)[follows]
        return cls(
            variety=min(float(size / (actions.var(0).sum() + 1e-12)), 1),
            persistence=float(together.mean() / size) if follows.any() else 0.0,
            many_moded=float(np.sum(gaps > _FAR_LIKELIER) / max(len(gaps), 1)),
            chance=_chance(rows, prelearner.spec.observations, updates, backend),
        )


def _chance(rows: Columns, space: ObservationSpace, updates: int, backend: BackendName) -> float:
    """Of the median number in the observation. The same model takes its change for an action."""
    change = (rows["next_obs"] - rows["obs"])[:, -space.size :]
    is_number = ~np.isin(np.arange(change.shape[1]), list(space.vocabularies))
    if not (change := change[:, is_number & (change.std(0) > 0)][:, :_MOST_NUMBERS]).size:
        return 0.0
    change = ((change - change.mean(0)) / (_DEVIATIONS * change.std(0))).clip(-1, 1)
    known = np.hstack([rows["obs"], rows["action"]])
    spec = DataSpec(ObservationSpace.vector(known.shape[1]), Continuous.unit(change.shape[1]))
    own = {"obs": known, "action": change, "clock": rows["clock"], "fold": rows["fold"]}
    surprise, _ = _surprises(own, spec, updates, backend)
    # What a small model fails to learn tends to last, whereas chance is new at each step.
    fresh = np.square(np.diff(surprise, axis=0)).mean(0) / 2
    return min(float(np.median(np.minimum(fresh, np.square(surprise).mean(0)) / change.var(0))), 1)


def _surprises(
    rows: Columns, spec: DataSpec, updates: int, backend: BackendName
) -> tuple[np.ndarray, np.ndarray]:
    """For the first rows: the action less the model's mean, and how much likelier it is."""
    with closing(
        TorchLearner(Behaviour(), spec, total_updates=updates, backend=backend)
    ) as learner:
        learner.update_from_iterator(Shuffled(rows, seed=0), updates)
    measured, found = {name: each[:_MEASURED_ROWS] for name, each in rows.items()}, []
    for batch in batches(measured, ("obs", "clock", "fold", "action")):
        policy: Mixture = learner.networks["actor"](batch["obs"], batch["clock"], batch["fold"])
        mean = (policy.logits.softmax(-1).unsqueeze(-1) * policy.mean).sum(-2)
        found.append(
            (batch["action"] - mean, policy.log_prob(batch["action"]) - policy.log_prob(mean))
        )
    surprise, gaps = (torch.cat(each).double().numpy() for each in zip(*found, strict=True))
    return surprise, gaps
