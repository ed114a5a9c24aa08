"""Implicit Q-learning (Kostrikov et al. 2021).

It follows CORL's form: all three losses see V as it was before the update, so V and the target
critics are each evaluated once on the batch.
"""

from dataclasses import dataclass

import torch
from torch import nn

from offbeat.algos.base import Adam, Algorithm, Batch, Loss, Networks, Phase, Step, Target, setting
from offbeat.algos.losses import advantage_weights, expectile_loss, td_loss
from offbeat.algos.nets.networks import Actor, Critics, Value
from offbeat.core.spec import DataSpec


@dataclass(frozen=True, kw_only=True)
class IQL(Algorithm):
    name = "iql"
    handles = ("discrete", "multi-discrete", "continuous", "mixed", "candidates")
    presets = {"antmaze": {"expectile": 0.9, "beta": 10.0}}

    expectile: float = setting(0.7, high=1)
    beta: float = setting(3.0)  # multiplies the advantage
    weight_cap: float = setting(100.0, low=1)
    tau: float = setting(0.005, high=1)
    actor_lr: float = setting(3e-4)
    critic_lr: float = setting(3e-4)
    value_lr: float = setting(3e-4)

    def columns(self) -> tuple[str, ...]:
        return ("obs", "action", "reward", "next_obs", "discount")

    def networks(self, spec: DataSpec) -> dict[str, nn.Module]:
        return {
            "actor": Actor(spec, self),
            "critics": Critics(spec, self),
            "value": Value(spec, self),
        }

    def phases(self, spec: DataSpec) -> tuple[Phase, ...]:
        return (
            Phase("critic", self.critic_loss, {"critics": Adam(self.critic_lr)}),
            Phase("value", self.value_loss, {"value": Adam(self.value_lr)}),
            Phase("actor", self.actor_loss, {"actor": Adam(self.actor_lr, "cosine")}),
        )

    def targets(self) -> dict[str, Target]:
        return {"target_critics": Target("critics", self.tau)}

    def critic_loss(self, nets: Networks, batch: Batch, step: Step) -> Loss:
        with torch.no_grad():
            next_value = nets["value"](batch["next_obs"])
        q = nets["critics"](batch["obs"], batch["action"])
        return Loss(td_loss(q, batch, next_value), metrics={"q_mean": q})

    def value_loss(self, nets: Networks, batch: Batch, step: Step) -> Loss:
        q = nets["target_critics"](batch["obs"], batch["action"]).amin(0)
        value = nets["value"](batch["obs"])
        advantage = q - value
        return Loss(
            expectile_loss(advantage, self.expectile),
            metrics={"value_mean": value},
            shares={"advantage": advantage},
        )

    def actor_loss(self, nets: Networks, batch: Batch, step: Step) -> Loss:
        weight = advantage_weights(self.beta * batch["advantage"], self.weight_cap)
        log_prob = nets["actor"](batch["obs"]).log_prob(batch["action"])
        return Loss(-weight * log_prob, metrics={"advantage_weight_mean": weight})
