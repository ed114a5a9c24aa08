"""AWAC (Nair et al. 2020): clone the log, favouring actions rated above the actor's own.

It follows CORL's form, which caps the weights and does not normalise them over the batch. The
actor's value is that of one sampled action or, for discrete actions, the exact expectation.
"""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from offbeat.algos.base import (
    Adam,
    Algorithm,
    Batch,
    Loss,
    Networks,
    Noise,
    Phase,
    Step,
    Target,
    setting,
)
from offbeat.algos.losses import advantage_weights, td_loss
from offbeat.algos.nets.distributions import Categorical, Gaussian
from offbeat.algos.nets.mixed import ChoicesThenAmounts
from offbeat.algos.nets.networks import Actor, Critics
from offbeat.algos.nets.observation import Observation
from offbeat.algos.suiting import Suited, for_values
from offbeat.core.spaces import Continuous, Mixed
from offbeat.core.spec import DataSpec
from offbeat.core.traits import Traits


@dataclass(frozen=True, kw_only=True)
class AWAC(Algorithm):
    name = "awac"
    handles = ("discrete", "continuous", "mixed", "candidates")

    hidden: tuple[int, ...] = setting((256, 256, 256), low=1)
    temperature: float = setting(0.3333, low=1e-6)  # the paper's lambda; it divides the advantage
    weight_cap: float = setting(100.0, low=1)
    tau: float = setting(0.005, high=1)
    actor_lr: float = setting(3e-4)
    critic_lr: float = setting(3e-4)

    def suited_to(self, traits: Traits, spec: DataSpec) -> Suited:
        return for_values(traits)

    def columns(self) -> tuple[str, ...]:
        return ("obs", "action", "reward", "next_obs", "discount")

    def networks(self, spec: DataSpec) -> dict[str, nn.Module]:
        return {"actor": Actor(spec, self), "critics": Critics(spec, self)}

    def phases(self, spec: DataSpec) -> tuple[Phase, ...]:
        space, noise = spec.actions, {}
        if isinstance(space, Mixed):
            labels = Noise((sum(len(choice.labels) for choice in space.choices),), "uniform")
            noise = {"choices": labels, "action": Noise((len(space.amounts),))}
        elif isinstance(space, Continuous):
            noise = {"action": Noise((space.size,))}
        return (
            Phase("critic", self.critic_loss, {"critics": Adam(self.critic_lr)}, noise=noise),
            Phase("actor", self.actor_loss, {"actor": Adam(self.actor_lr, "cosine")}, noise=noise),
        )

    def targets(self) -> dict[str, Target]:
        return {"target_critics": Target("critics", self.tau)}

    def critic_loss(self, nets: Networks, batch: Batch, step: Step) -> Loss:
        with torch.no_grad():
            policy = nets["actor"](batch["next_obs"])
            next_value = _value(nets["target_critics"], batch["next_obs"], policy, step)
        q = nets["critics"](batch["obs"], batch["action"])
        return Loss(td_loss(q, batch, next_value), metrics={"q_mean": q})

    def actor_loss(self, nets: Networks, batch: Batch, step: Step) -> Loss:
        policy = nets["actor"](batch["obs"])
        with torch.no_grad():
            q = nets["critics"](batch["obs"], batch["action"]).amin(0)
            advantage = q - _value(nets["critics"], batch["obs"], policy, step)
            weight = advantage_weights(advantage / self.temperature, self.weight_cap)
        return Loss(
            -weight * policy.log_prob(batch["action"]), metrics={"advantage_weight_mean": weight}
        )


def _value(
    critics: Critics,
    obs: Observation,
    policy: Categorical | Gaussian | ChoicesThenAmounts,
    step: Step,
) -> Tensor:
    if isinstance(policy, Categorical):
        return (policy.logits.softmax(-1) * critics.of_every_action(obs).amin(0)).sum(-1)
    if isinstance(policy, ChoicesThenAmounts):
        return critics(obs, policy.draw(step.noise["choices"], step.noise["action"])).amin(0)
    return critics(obs, policy.draw(step.noise["action"]).clamp(-1, 1)).amin(0)
