"""How the logging policy acts, by a small model of it."""

from contextlib import closing
from dataclasses import dataclass

import numpy as np
import torch

from offbeat.algos.estimators.behaviour import Behaviour, Mixture
from offbeat.algos.estimators.folds import CLOCK_SIZE, FOLDS
from offbeat.datasets.offline_data import OfflineData
from offbeat.evaluation.contest import STRETCH, Shuffled
from offbeat.evaluation.fitting import batches
from offbeat.learners.backend import BackendName
from offbeat.learners.learner import TorchLearner
from offbeat.prelearners import History, OfflinePreLearner, ScaleActions, ScaleObservations
from offbeat.training.surveying import sampled_blocks

_MEASURED_ROWS = 20_000
_FAR_LIKELIER = np.log(3)


@dataclass(frozen=True)
class Habits:
    """Of continuous actions. A surprise is an action less the mean of those in its situation."""

    variety: float  # the share of the actions' variance that is surprise
    persistence: float  # the correlation of a surprise with the next
    many_moded: float  # the share of the rows whose mean action is far less likely than their own

    @classmethod
    def of(cls, data: OfflineData, history: int, updates: int, backend: BackendName) -> "Habits":
        scaling = [ScaleObservations(), ScaleActions(), History(history)]
        prelearner = OfflinePreLearner(data.spec, scaling, columns=("obs", "action", "step"))
        parts = [prelearner(each.with_columns(step=each.step)) for each in sampled_blocks(data)]
        rows = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
        begins = np.diff(rows["step"], prepend=-2) != 1
        rows["fold"] = np.cumsum(begins | (rows["step"] % STRETCH == 0)) % FOLDS
        rows["clock"] = np.zeros((len(begins), CLOCK_SIZE), np.float32)
        learner = TorchLearner(Behaviour(), prelearner.spec, total_updates=updates, backend=backend)
        with closing(learner):
            learner.update_from_iterator(Shuffled(rows, seed=0), updates)

        measured, found = {name: each[:_MEASURED_ROWS] for name, each in rows.items()}, []
        for batch in batches(measured, ("obs", "clock", "fold", "action")):
            policy: Mixture = learner.networks["actor"](batch["obs"], batch["clock"], batch["fold"])
            mean = (policy.logits.softmax(-1).unsqueeze(-1) * policy.mean).sum(-2)
            gap = policy.log_prob(batch["action"]) - policy.log_prob(mean)
            is_clipped = (batch["action"].abs() >= 1).any(-1)  # a bound would pass for a mode
            found.append((batch["action"] - mean, gap.masked_fill(is_clipped, torch.nan)))
        surprise, gaps = (torch.cat(each).double().numpy() for each in zip(*found, strict=True))
        follows, size = ~begins[1 : len(surprise)], np.square(surprise).sum(1).mean() + 1e-12
        together = (surprise[1:] * surprise[:-1]).sum(1)[follows]
        return cls(
            variety=min(float(size / (measured["action"].var(0).sum() + 1e-12)), 1),
            persistence=float(together.mean() / size) if follows.any() else 0.0,
            many_moded=float(np.sum(gaps > _FAR_LIKELIER) / max(np.isfinite(gaps).sum(), 1)),
        )
