"""Implicit Q-learning (Kostrikov et al. 2021).

It follows CORL's form: all three losses see V as it was before the update, so V and the target
critics are each evaluated once on the batch.
"""

from dataclasses import dataclass

from torch import nn

from offbeat.algos.base import Adam, Algorithm, Batch, Loss, Networks, Phase, Step, Target, setting
from offbeat.algos.losses import (
    ADVANTAGE_SIZE,
    advantage_weights,
    implicit_critic_loss,
    implicit_value_loss,
    relative_advantage,
)
from offbeat.algos.nets.networks import Actor, Critics, Value
from offbeat.algos.suiting import Suited, for_values
from offbeat.core.spec import DataSpec
from offbeat.core.traits import Traits


@dataclass(frozen=True, kw_only=True)
class IQL(Algorithm):
    name = "iql"
    handles = ("discrete", "multi-discrete", "continuous", "mixed", "candidates")
    fixed_settings = ("relative_advantage",)
    presets = {"antmaze": {"expectile": 0.9, "beta": 10.0}}

    expectile: float = setting(0.7, high=1)
    beta: float = setting(3.0)  # multiplies the advantage
    relative_advantage: bool = False  # whether that is first divided by its root mean square
    weight_cap: float = setting(100.0, low=1)
    tau: float = setting(0.005, high=1)
    actor_lr: float = setting(3e-4)
    critic_lr: float = setting(3e-4)
    value_lr: float = setting(3e-4)

    def suited_to(self, traits: Traits, spec: DataSpec) -> Suited:
        suited = for_values(traits, spans_steps=True)
        if not traits.is_far_sighted:
            return suited
        # One step changes little of a far reward, and few steps are towards it.
        own = {"relative_advantage": True, "beta": 10.0, "expectile": 0.9}
        own |= dict.fromkeys(("actor_lr", "critic_lr", "value_lr"), 1e-3)
        return suited | {f"algo.{name}": value for name, value in own.items()}

    def columns(self) -> tuple[str, ...]:
        return ("obs", "action", "reward", "next_obs", "discount")

    def networks(self, spec: DataSpec) -> dict[str, nn.Module]:
        return {
            "actor": Actor(spec, self),
            "critics": Critics(spec, self),
            "value": Value(spec, self),
        }

    def phases(self, spec: DataSpec) -> tuple[Phase, ...]:
        size = ADVANTAGE_SIZE if self.relative_advantage else {}
        return (
            Phase("critic", self.critic_loss, {"critics": Adam(self.critic_lr)}),
            Phase("value", self.value_loss, {"value": Adam(self.value_lr)}, running=size),
            Phase("actor", self.actor_loss, {"actor": Adam(self.actor_lr, "cosine")}),
        )

    def targets(self) -> dict[str, Target]:
        return {"target_critics": Target("critics", self.tau)}

    def critic_loss(self, nets: Networks, batch: Batch, step: Step) -> Loss:
        return implicit_critic_loss(nets, batch)

    def value_loss(self, nets: Networks, batch: Batch, step: Step) -> Loss:
        return implicit_value_loss(nets, batch, self.expectile)

    def actor_loss(self, nets: Networks, batch: Batch, step: Step) -> Loss:
        advantage = (
            relative_advantage(batch, step) if self.relative_advantage else batch["advantage"]
        )
        weight = advantage_weights(self.beta * advantage, self.weight_cap)
        log_prob = nets["actor"](batch["obs"]).log_prob(batch["action"])
        return Loss(-weight * log_prob, metrics={"advantage_weight_mean": weight})
