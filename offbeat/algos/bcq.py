"""Discrete BCQ (Fujimoto et al. 2019): double Q-learning over the actions that the log supports.

It follows the authors' form for vector observations, in which the critic and the model of the
logged policy are separate networks. The learning rate falls over the run, which steadies the
final policy. Targets span three steps: with one, a run this short learns too little.
"""

import math
from dataclasses import dataclass

import torch
from torch import nn

from offbeat.algos.base import Adam, Algorithm, Batch, Loss, Networks, Phase, Step, Target, setting
from offbeat.algos.losses import td_loss
from offbeat.algos.nets.distributions import Categorical
from offbeat.algos.nets.networks import Actor, Critics
from offbeat.algos.nets.observation import Observation
from offbeat.algos.suiting import Suited, for_values
from offbeat.core.spec import DataSpec
from offbeat.core.traits import Traits


@dataclass(frozen=True, kw_only=True)
class BCQ(Algorithm):
    name = "bcq"
    handles = ("discrete", "candidates")
    presets = {"atari": {"lr": 6.25e-5, "adam_eps": 1.5e-4, "tau": 1.0, "target_period": 8000}}

    threshold: float = setting(0.3, low=1e-9, high=1)  # of the likeliest logged action's chance
    logit_penalty: float = setting(0.01)
    tau: float = setting(0.005, high=1)
    target_period: int = setting(1, low=1)
    lr: float = setting(3e-4)
    adam_eps: float = setting(1e-8)

    def suited_to(self, traits: Traits, spec: DataSpec) -> Suited:
        return for_values(traits)

    def columns(self) -> tuple[str, ...]:
        return ("obs", "action", "reward", "next_obs", "discount")

    def n_step(self, spec: DataSpec) -> int:
        return 3

    def networks(self, spec: DataSpec) -> dict[str, nn.Module]:
        return {"actor": Actor(spec, self), "critics": Critics(spec, self, copies=1)}

    def phases(self, spec: DataSpec) -> tuple[Phase, ...]:
        adam = Adam(self.lr, "cosine", eps=self.adam_eps)
        return (
            Phase("critic", self.critic_loss, {"critics": adam}),
            Phase("actor", self.imitation_loss, {"actor": adam}),
        )

    def targets(self) -> dict[str, Target]:
        return {"target_critics": Target("critics", self.tau, self.target_period)}

    def acts_with(self, spec: DataSpec) -> tuple[str, ...]:
        return ("actor", "critics")

    def act(self, nets: Networks, obs: Observation) -> Categorical:
        logits = nets["actor"](obs).logits
        is_rare = (logits - logits.amax(-1, keepdim=True)).exp() < self.threshold
        return Categorical(nets["critics"].of_every_action(obs)[0].masked_fill(is_rare, -math.inf))

    def critic_loss(self, nets: Networks, batch: Batch, step: Step) -> Loss:
        with torch.no_grad():
            action = self.act(nets, batch["next_obs"]).mode()
            next_value = nets["target_critics"](batch["next_obs"], action)[0]
        q = nets["critics"](batch["obs"], batch["action"])
        return Loss(td_loss(q, batch, next_value), metrics={"q_mean": q})

    def imitation_loss(self, nets: Networks, batch: Batch, step: Step) -> Loss:
        policy = nets["actor"](batch["obs"])
        size = policy.logits.nan_to_num(neginf=0).square().mean(-1)
        return Loss(self.logit_penalty * size - policy.log_prob(batch["action"]))
