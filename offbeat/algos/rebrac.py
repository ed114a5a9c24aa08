"""ReBRAC (Tarasov et al. 2023): TD3+BC with a cloning penalty in the critics' target as well.

It follows CORL's form, with normalised layers in the critics only. Where the log has no next
action, the target has no penalty. The mean |Q| that scales the actor's loss is each learner's own.
The paper tunes both penalties for each dataset. By default the actor is held about as near to the
log as TD3+BC's is, and its rate falls, so that the last policy is a settled one.
"""

from dataclasses import dataclass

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
from offbeat.algos.losses import penalised_td3_loss, relative_to_batch
from offbeat.algos.nets.actors import DeterministicActor
from offbeat.algos.nets.networks import Critics
from offbeat.algos.suiting import Suited, for_penalised_td3
from offbeat.core.spec import DataSpec
from offbeat.core.traits import Traits


@dataclass(frozen=True, kw_only=True)
class ReBRAC(Algorithm):
    name = "rebrac"
    handles = ("continuous",)
    presets = {
        name: {"actor_penalty": actor, "critic_penalty": critic, "actor_schedule": "constant"}
        for name, actor, critic in (
            ("halfcheetah-medium", 0.001, 0.01),
            ("hopper-medium", 0.01, 0.01),
            ("walker2d-medium", 0.05, 0.1),
        )
    }

    hidden: tuple[int, ...] = setting((256, 256, 256), low=1)
    actor_penalty: float = setting(0.1)
    critic_penalty: float = setting(0.1)
    target_noise: float = setting(0.2)
    noise_clip: float = setting(0.5)
    actor_period: int = setting(2, low=1)
    tau: float = setting(0.005, high=1)
    actor_lr: float = setting(1e-3)
    actor_schedule: Schedule = "cosine"
    critic_lr: float = setting(1e-3)

    def suited_to(self, traits: Traits, spec: DataSpec) -> Suited:
        return for_penalised_td3(traits, spec, ReBRAC.actor_penalty)

    def columns(self) -> tuple[str, ...]:
        return ("obs", "action", "reward", "next_obs", "discount", "next_action", "has_next_action")

    def networks(self, spec: DataSpec) -> dict[str, nn.Module]:
        return {"actor": DeterministicActor(spec, self), "critics": Critics(spec, self, norm=True)}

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
        smoothing = step.noise["target"], self.target_noise, self.noise_clip
        return penalised_td3_loss(nets, batch, smoothing, self.critic_penalty)

    def actor_loss(self, nets: Networks, batch: Batch, step: Step) -> Loss:
        action = nets["actor"](batch["obs"]).mode()
        q = nets["critics"](batch["obs"], action).amin(0)
        distance = (action - batch["action"]).square().sum(-1)
        return Loss(
            self.actor_penalty * distance - relative_to_batch(q),
            metrics={"action_distance": distance},
        )
