"""TD3-AWR (Jackson et al. 2025): ReBRAC, drawn more strongly to logged actions that did well.

V only feeds that weight. Advantages are divided by their running root mean square, so `beta` does
not depend on the rewards' scale. Layers are normalised in the critics only, as in ReBRAC.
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
    Step,
    Target,
    setting,
)
from offbeat.algos.losses import (
    ADVANTAGE_SIZE,
    advantage_weights,
    implicit_value_loss,
    penalised_td3_loss,
    relative_advantage,
    relative_to_batch,
)
from offbeat.algos.nets.actors import DeterministicActor
from offbeat.algos.nets.networks import Critics, Value
from offbeat.algos.suiting import Suited, for_penalised_td3
from offbeat.core.spec import DataSpec
from offbeat.core.traits import Traits


@dataclass(frozen=True, kw_only=True)
class TD3AWR(Algorithm):
    name = "td3awr"
    handles = ("continuous",)

    hidden: tuple[int, ...] = setting((256, 256, 256), low=1)
    actor_penalty: float = setting(0.1)
    critic_penalty: float = setting(0.01)
    expectile: float = setting(0.7, high=1)
    beta: float = setting(1.0)  # multiplies the advantage
    weight_cap: float = setting(100.0, low=1)
    target_noise: float = setting(0.2)
    noise_clip: float = setting(0.5)
    actor_period: int = setting(2, low=1)
    tau: float = setting(0.005, high=1)
    actor_lr: float = setting(1e-3)
    critic_lr: float = setting(1e-3)

    def suited_to(self, traits: Traits, spec: DataSpec) -> Suited:
        return for_penalised_td3(traits, spec, TD3AWR.actor_penalty)

    def columns(self) -> tuple[str, ...]:
        return ("obs", "action", "reward", "next_obs", "discount", "next_action", "has_next_action")

    def networks(self, spec: DataSpec) -> dict[str, nn.Module]:
        return {
            "actor": DeterministicActor(spec, self),
            "critics": Critics(spec, self, norm=True),
            "value": Value(spec, self),
        }

    def phases(self, spec: DataSpec) -> tuple[Phase, ...]:
        noise, period = {"target": Noise((spec.actions.size,))}, self.actor_period
        critic, actor = Adam(self.critic_lr), Adam(self.actor_lr, "cosine")
        return (
            Phase("critic", self.critic_loss, {"critics": critic}, noise=noise),
            Phase("value", self.value_loss, {"value": critic}, period, running=ADVANTAGE_SIZE),
            Phase("actor", self.actor_loss, {"actor": actor}, period),
        )

    def targets(self) -> dict[str, Target]:
        return {
            f"target_{name}": Target(name, self.tau, self.actor_period)
            for name in ("actor", "critics")
        }

    def critic_loss(self, nets: Networks, batch: Batch, step: Step) -> Loss:
        smoothing = step.noise["target"], self.target_noise, self.noise_clip
        return penalised_td3_loss(nets, batch, smoothing, self.critic_penalty)

    def value_loss(self, nets: Networks, batch: Batch, step: Step) -> Loss:
        return implicit_value_loss(nets, batch, self.expectile)

    def actor_loss(self, nets: Networks, batch: Batch, step: Step) -> Loss:
        weight = advantage_weights(self.beta * relative_advantage(batch, step), self.weight_cap)
        action = nets["actor"](batch["obs"]).mode()
        q = nets["critics"](batch["obs"], action).amin(0)
        distance = (action - batch["action"]).square().sum(-1)
        return Loss(
            self.actor_penalty * weight * distance - relative_to_batch(q),
            metrics={"action_distance": distance, "advantage_weight_mean": weight},
        )
