"""Flow Q-learning (Park et al. 2025): a one-step policy that is distilled from a flow and raises Q.

Q is divided by the batch's mean |Q|, as the authors advise for new tasks, so `alpha` does not
depend on the rewards' scale. The distance from the flow is in units of the logged actions' spread.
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
    WholeLog,
    setting,
)
from offbeat.algos.losses import flow_noise, relative_to_batch, td_loss
from offbeat.algos.nets.flows import Flow, FromNoise
from offbeat.algos.nets.networks import Critics
from offbeat.algos.nets.observation import Observation
from offbeat.algos.suiting import Suited, for_values
from offbeat.core.spec import DataSpec
from offbeat.core.traits import Traits


@dataclass(frozen=True, kw_only=True)
class FQL(Algorithm):
    name = "fql"
    handles = ("continuous",)
    fixed_settings = ("draws",)

    alpha: float = setting(0.3)  # the weight of staying near the flow, against Q
    flow_steps: int = setting(10, low=1, high=100)
    draws: int = setting(8, low=1, high=256)  # of which the most typical is the greedy action
    tau: float = setting(0.02, high=1)
    actor_lr: float = setting(1e-3)
    critic_lr: float = setting(1e-3)

    def suited_to(self, traits: Traits, spec: DataSpec) -> Suited:
        return for_values(traits)

    def columns(self) -> tuple[str, ...]:
        return ("obs", "action", "reward", "next_obs", "discount")

    def networks(self, spec: DataSpec) -> dict[str, nn.Module]:
        return {
            "flow": Flow(spec, self),
            "actor": FromNoise(spec, self),
            "critics": Critics(spec, self, norm=True),
        }

    def prepare_networks(self, nets: Networks, log: WholeLog) -> None:
        nets["flow"].frame.fit(log)
        nets["actor"].frame.load_state_dict(nets["flow"].frame.state_dict())

    def phases(self, spec: DataSpec) -> tuple[Phase, ...]:
        actor, start = Adam(self.actor_lr, "cosine"), {"start": Noise((spec.actions.size,))}
        return (
            Phase("critic", self.critic_loss, {"critics": Adam(self.critic_lr)}, noise=start),
            Phase("flow", self.flow_loss, {"flow": actor}, noise=flow_noise(spec)),
            Phase("actor", self.actor_loss, {"actor": actor}, noise=start),
        )

    def targets(self) -> dict[str, Target]:
        return {"target_critics": Target("critics", self.tau)}

    def critic_loss(self, nets: Networks, batch: Batch, step: Step) -> Loss:
        with torch.no_grad():
            _, action = _acted(nets["actor"], batch["next_obs"], step.noise["start"])
            next_value = nets["target_critics"](batch["next_obs"], action).mean(0)
        q = nets["critics"](batch["obs"], batch["action"])
        return Loss(td_loss(q, batch, next_value), metrics={"q_mean": q})

    def flow_loss(self, nets: Networks, batch: Batch, step: Step) -> Loss:
        return Loss(nets["flow"].loss(batch["obs"], batch["action"], step.noise))

    def actor_loss(self, nets: Networks, batch: Batch, step: Step) -> Loss:
        with torch.no_grad():
            taught, _ = _acted(nets["flow"], batch["obs"], step.noise["start"])
        own, action = _acted(nets["actor"], batch["obs"], step.noise["start"])
        distance = (own - taught).square().mean(-1)
        q = nets["critics"](batch["obs"], action).mean(0)
        return Loss(self.alpha * distance - relative_to_batch(q), {"action_distance": distance})


def _acted(actor: FromNoise, obs: Observation, start: Tensor) -> tuple[Tensor, Tensor]:
    """In the frame's units, and as an action."""
    moved = actor.moved(actor.features(obs), start)
    return moved, actor.frame.action(obs, moved)
