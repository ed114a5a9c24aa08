"""The score that orders policies: FQE's estimate, less what rests on guesses.

A policy's gain on the logged one is the discounted sum, along the logged episodes, of what its own
action gains on the logged action: Q(s, own) - Q(s, logged). That is 0 where it repeats the log.
Elsewhere the copies of Q agree on it only as far as the log has taught them, and FQE tends to
flatter a policy where they do not. So a score's reach is that term's standard error, at every step.
It is pooled as a root mean square: chance errors are spread evenly and mostly cancel, whereas a few
states that the log says little about can undo a policy.
"""

from contextlib import closing
from dataclasses import dataclass

import numpy as np
import torch
from torch import nn

from offbeat.algos.base import Batch, Loss, Networks, Step, setting
from offbeat.algos.estimators.folds import FOLDS, mean_over_other_folds
from offbeat.algos.estimators.fqe import FQE
from offbeat.errors import TrainingError, WorkerLost
from offbeat.evaluation.candidates import Candidate
from offbeat.evaluation.design.offered import for_critics
from offbeat.evaluation.evidence import Evidence, count_episodes
from offbeat.evaluation.fitting import ModelRows, batches, learner_and_stream
from offbeat.evaluation.importance import Interval
from offbeat.evaluation.values import default_updates


@dataclass(frozen=True, kw_only=True)
class BoundedFQE(FQE):
    """It bootstraps from no value that the logged rewards cannot add up to, so none runs away."""

    # The least and the most that a whole horizon can return, in the rows' unit of reward.
    lowest: float = setting(0.0, low=-np.inf)
    highest: float = setting(0.0)

    def critic_loss(self, nets: Networks, batch: Batch, step: Step) -> Loss:
        with torch.no_grad():
            clock = batch["next_clock"]
            later = nets["target_critics"](batch["next_obs"], batch["next_action"], clock)[0]
            later = later.clamp(self.lowest * clock[:, 0], self.highest * clock[:, 0])
            target = batch["reward"] + batch["discount"] * later
        q = nets["critics"](batch["obs"], batch["action"], batch["clock"])[0]
        return Loss(mean_over_other_folds((q - target).square(), batch["fold"]), {"q_mean": q})


def score(
    evidence: Evidence, candidate: Candidate, updates: int | None, seed: int
) -> Interval | None:
    """Policies are ranked by `low`, which is no confidence bound. None if the fit diverged.

    With one `seed`, candidates share first weights and batches, so their errors are alike.
    """
    episodes = count_episodes(evidence)[0]
    rows = ModelRows(evidence, candidate, candidate.history)
    try:
        critics = _fit(evidence, rows, updates or default_updates(evidence.yardstick), seed)
    except WorkerLost:
        raise
    except TrainingError:
        return None
    start, steps, variance = _sums(evidence, rows, critics) / episodes
    value, reach = rows.unit * start, rows.unit * steps * np.sqrt(variance / steps / FOLDS)
    found = Interval(float(value), float(value - reach), float(value + reach))
    return found if found.is_finite() else None


def _fit(evidence: Evidence, rows: ModelRows, updates: int, seed: int) -> nn.Module:
    scale = evidence.yardstick.span / rows.unit
    algorithm = BoundedFQE(
        gamma=evidence.yardstick.gamma,
        plan_size=rows.plan_size,
        lowest=min(evidence.rewards.low, 0) * scale,
        highest=max(evidence.rewards.high, 0) * scale,
    )
    learner, stream = learner_and_stream(algorithm, evidence, rows, updates, seed)
    with closing(learner):
        learner.update_from_iterator(stream, updates)
    return learner.networks["critics"].cpu()


@torch.no_grad()
def _sums(evidence: Evidence, rows: ModelRows, critics: nn.Module) -> np.ndarray:
    """Over the scored episodes: the start values, and the discounted steps and variances."""
    sums, names = np.zeros(3), ("obs", "action", "own_action", "clock", "starts", "step")
    parts = map(for_critics, evidence.episodes(rows.scored))
    for batch in (each for part in parts for each in batches(part, names)):
        own, logged = (
            critics(batch["obs"], batch[action], batch["clock"])[0].double()
            for action in ("own_action", "action")
        )
        discount = evidence.yardstick.gamma ** batch["step"]
        terms = own.mean(0)[batch["starts"]], discount, discount * (own - logged).var(0)
        sums += [each.sum().item() for each in terms]
    return sums
