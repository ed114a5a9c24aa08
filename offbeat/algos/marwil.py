"""MARWIL (Wang et al. 2018): clone the log, favouring actions whose return beat expectations.

V is fitted to whole-episode returns, bootstrapped from the final observation at a truncation.
Advantages are divided by their running root mean square. Unlike RLlib's, that mean starts from
the data and the weights are capped.
"""

from dataclasses import dataclass

import torch
from torch import nn

from offbeat.algos.base import Adam, Algorithm, Batch, Loss, Networks, Phase, Step, setting
from offbeat.algos.losses import advantage_weights
from offbeat.algos.nets.networks import Actor, Value
from offbeat.algos.suiting import Suited, for_values
from offbeat.core.spec import DataSpec
from offbeat.core.traits import Traits


@dataclass(frozen=True, kw_only=True)
class MARWIL(Algorithm):
    name = "marwil"
    handles = ("discrete", "multi-discrete", "continuous", "mixed", "candidates")

    beta: float = setting(1.0)  # 0 is behaviour cloning
    weight_cap: float = setting(20.0, low=1)
    norm_rate: float = setting(0.01, high=1)
    actor_lr: float = setting(1e-3)
    value_lr: float = setting(1e-3)

    def suited_to(self, traits: Traits, spec: DataSpec) -> Suited:
        return {k: v for k, v in for_values(traits).items() if k != "algo.tau"}

    def columns(self) -> tuple[str, ...]:
        return ("obs", "action", "return_to_go", "tail_discount", "final_obs")

    def networks(self, spec: DataSpec) -> dict[str, nn.Module]:
        return {"actor": Actor(spec, self), "value": Value(spec, self)}

    def phases(self, spec: DataSpec) -> tuple[Phase, ...]:
        norm = {"squared_advantage": self.norm_rate}
        return (
            Phase("value", self.value_loss, {"value": Adam(self.value_lr)}, running=norm),
            Phase("actor", self.actor_loss, {"actor": Adam(self.actor_lr, "cosine")}),
        )

    def value_loss(self, nets: Networks, batch: Batch, step: Step) -> Loss:
        with torch.no_grad():
            tail = batch["tail_discount"] * nets["value"](batch["final_obs"])
        value = nets["value"](batch["obs"])
        advantage = batch["return_to_go"] + tail - value
        squared = advantage.square()
        return Loss(
            squared,
            metrics={"value_mean": value},
            shares={"advantage": advantage},
            observed={"squared_advantage": squared},
        )

    def actor_loss(self, nets: Networks, batch: Batch, step: Step) -> Loss:
        norm = (step.running["squared_advantage"] + 1e-8).sqrt()
        weight = advantage_weights(self.beta * batch["advantage"] / norm, self.weight_cap)
        log_prob = nets["actor"](batch["obs"]).log_prob(batch["action"])
        return Loss(-weight * log_prob, metrics={"advantage_weight_mean": weight})
