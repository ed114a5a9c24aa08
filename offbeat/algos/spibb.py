"""Safe policy improvement with baseline bootstrapping (Laroche et al. 2019), for discrete actions.

The policy departs from the log only towards actions that were tried often enough in that very
state. It is planned in a model that is counted from the log, before the first update. Updates train
a clone of the logging policy, which acts wherever the counts say too little.

Unlike the paper, it counts the logging policy too, and compares actions as if each had once had the
log's worst result, since a few lucky tries can hide a rare disaster. If the log has more distinct
observations than `states`, near ones share a state.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import nn

from offbeat.algos.base import (
    Adam,
    Algorithm,
    Batch,
    Loss,
    Networks,
    Phase,
    Step,
    WholeLog,
    setting,
)
from offbeat.algos.nets.counting import CountedModel, StateTable
from offbeat.algos.nets.distributions import Categorical
from offbeat.algos.nets.networks import Actor
from offbeat.algos.nets.observation import Observation
from offbeat.core.spec import DataSpec
from offbeat.errors import InputError

_MOST_SWEEPS, _SETTLED = 1000, 1e-6


@dataclass(frozen=True, kw_only=True)
class SPIBB(Algorithm):
    name = "spibb"
    handles = ("discrete",)
    fixed_settings = ("states", "min_count", "caution")

    min_count: int = setting(10, low=1)  # of an action in a state, for the policy to favour it
    caution: float = setting(1.0)  # imagined tries of each action, with the worst result
    states: int = setting(4096, low=1, high=65_536)
    lr: float = setting(1e-3)

    def columns(self) -> tuple[str, ...]:
        return ("obs", "action", "reward", "next_obs", "discount")

    def networks(self, spec: DataSpec) -> dict[str, nn.Module]:
        if spec.observations.images and not spec.observations.embedding:
            raise InputError("spibb counts observations, and this log has images. Use --algo bcq.")
        return {"actor": Actor(spec, self), "table": StateTable(spec, self.states)}

    def prepare_networks(self, nets: Networks, log: WholeLog) -> None:
        model = nets["table"].count(log, rows_a_state=4 * self.min_count)
        chances = torch.tensor(self.planned(model))
        is_planned = torch.tensor((model.counts >= self.min_count).any(1))
        nets["table"].fill(chances.clamp(min=1e-9).log(), is_planned)

    def planned(self, model: CountedModel) -> np.ndarray:
        """Each state's chances: rare actions keep theirs, and the best of the rest gets theirs."""
        is_known, states = model.counts >= self.min_count, np.arange(len(model.counts))
        logged = model.counts / model.counts.sum(1, keepdims=True).clip(1)
        values, best = np.zeros(len(states)), np.zeros(len(states), int)
        for _ in range(_MOST_SWEEPS):
            q = model.backup(values)
            worst = self.caution * q[model.counts > 0].min()
            wary = (model.counts * q + worst) / (model.counts + self.caution).clip(1)
            best = np.where(is_known, wary, -np.inf).argmax(1)
            # The greedy policy is the one that ships, and so the one whose value is backed up.
            earlier, values = (
                values,
                np.where(is_known.any(1), q[states, best], (logged * q).sum(1)),
            )
            if np.abs(values - earlier).max() <= _SETTLED * np.abs(values).max():
                break
        chances = np.where(is_known, 0, logged)
        chances[states, best] += (logged * is_known).sum(1)
        return chances

    def phases(self, spec: DataSpec) -> tuple[Phase, ...]:
        return (Phase("actor", self.actor_loss, {"actor": Adam(self.lr, "cosine")}),)

    def acts_with(self, spec: DataSpec) -> tuple[str, ...]:
        return ("actor", "table")

    def act(self, nets: Networks, obs: Observation) -> Categorical:
        planned, is_planned = nets["table"](obs)
        return Categorical(obs.allowed(torch.where(is_planned, planned, nets["actor"](obs).logits)))

    def actor_loss(self, nets: Networks, batch: Batch, step: Step) -> Loss:
        return Loss(-nets["actor"](batch["obs"]).log_prob(batch["action"]))
