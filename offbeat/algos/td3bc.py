"""TD3+BC (Fujimoto and Gu 2021): TD3, with the actor also drawn to the logged action.

It follows the authors' code, except that by default the actor's rate falls, so that the last
policy is a settled one. The mean |Q| that scales the actor's loss is each learner's own.
"""

from dataclasses import dataclass

import torch
from torch import nn

from offbeat.algos.base import (
    Adam,
    Algorithm,
    Batch,
    Loss,
    Networks,
    Noise,
    Phase,
    Schedule,
    Step,
    Target,
    setting,
)
from offbeat.algos.losses import relative_to_batch, smoothed, td_loss
from offbeat.algos.nets.actors import DeterministicActor
from offbeat.algos.nets.networks import Critics
from offbeat.algos.suiting import Suited, for_td3
from offbeat.core.spec import DataSpec
from offbeat.core.traits import Traits


@dataclass(frozen=True, kw_only=True)
class TD3BC(Algorithm):
    name = "td3bc"
    handles = ("continuous",)
    fixed_settings = ("critic_norm",)
    presets = {"d4rl": {"actor_schedule": "constant"}}

    alpha: float = setting(2.5)  # the weight of Q against cloning
    target_noise: float = setting(0.2)
    noise_clip: float = setting(0.5)
    actor_period: int = setting(2, low=1)
    tau: float = setting(0.005, high=1)
    actor_lr: float = setting(3e-4)
    actor_schedule: Schedule = "cosine"
    critic_lr: float = setting(3e-4)
    critic_norm: bool = False  # whether the critics' layers are normalised, as ReBRAC's are

    def suited_to(self, traits: Traits, spec: DataSpec) -> Suited:
        suited, looser = for_td3(traits)
        if looser == 1:
            return suited
        # So loose a tie lets plain critics run away on untried actions. These are ReBRAC's.
        own = {"alpha": TD3BC.alpha * looser, "critic_norm": True}
        own |= dict.fromkeys(("actor_lr", "critic_lr"), 1e-3)
        return suited | {f"algo.{name}": value for name, value in own.items()}

    def columns(self) -> tuple[str, ...]:
        return ("obs", "action", "reward", "next_obs", "discount")

    def networks(self, spec: DataSpec) -> dict[str, nn.Module]:
        critics = Critics(spec, self, norm=self.critic_norm)
        return {"actor": DeterministicActor(spec, self), "critics": critics}

    def phases(self, spec: DataSpec) -> tuple[Phase, ...]:
        noise = {"target": Noise((spec.actions.size,))}
        actor = Adam(self.actor_lr, self.actor_schedule)
        return (
            Phase("critic", self.critic_loss, {"critics": Adam(self.critic_lr)}, noise=noise),
            Phase("actor", self.actor_loss, {"actor": actor}, self.actor_period),
        )

    def targets(self) -> dict[str, Target]:
        return {
            f"target_{name}": Target(name, self.tau, self.actor_period)
            for name in ("actor", "critics")
        }

    def critic_loss(self, nets: Networks, batch: Batch, step: Step) -> Loss:
        with torch.no_grad():
            action = nets["target_actor"](batch["next_obs"]).mode()
            action = smoothed(action, step.noise["target"], self.target_noise, self.noise_clip)
            next_value = nets["target_critics"](batch["next_obs"], action).amin(0)
        q = nets["critics"](batch["obs"], batch["action"])
        return Loss(td_loss(q, batch, next_value), metrics={"q_mean": q})

    def actor_loss(self, nets: Networks, batch: Batch, step: Step) -> Loss:
        action = nets["actor"](batch["obs"]).mode()
        q = nets["critics"](batch["obs"], action, copy=0)
        distance = (action - batch["action"]).square().mean(-1)
        return Loss(
            distance - self.alpha * relative_to_batch(q), metrics={"action_distance": distance}
        )
