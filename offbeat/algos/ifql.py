"""Implicit flow Q-learning (Park et al. 2025, after IDQL by Hansen-Estruch et al. 2023).

IQL's critics, and a flow that clones the log. The policy draws several actions from the flow and
takes the one with the highest Q, so it has no setting in the rewards' units.
"""

from dataclasses import dataclass

from torch import nn

from offbeat.algos.base import Adam, Algorithm, Batch, Loss, Networks, Phase, Step, Target, setting
from offbeat.algos.losses import flow_noise, implicit_critic_loss, implicit_value_loss
from offbeat.algos.nets.distributions import Distribution
from offbeat.algos.nets.flows import Flow
from offbeat.algos.nets.networks import Critics, Value
from offbeat.algos.nets.observation import Observation
from offbeat.algos.sampling import WholeLog
from offbeat.algos.suiting import Suited, for_values
from offbeat.core.spec import DataSpec
from offbeat.core.traits import Traits


@dataclass(frozen=True, kw_only=True)
class IFQL(Algorithm):
    name = "ifql"
    handles = ("continuous",)

    expectile: float = setting(0.9, high=1)
    draws: int = setting(32, low=1, high=256)  # 1 is cloning; many would exploit Q's errors
    flow_steps: int = setting(10, low=1, high=100)
    tau: float = setting(0.02, high=1)
    actor_lr: float = setting(2e-3)
    critic_lr: float = setting(1e-3)

    def suited_to(self, traits: Traits, spec: DataSpec) -> Suited:
        return for_values(traits)

    def columns(self) -> tuple[str, ...]:
        return ("obs", "action", "reward", "next_obs", "discount")

    def networks(self, spec: DataSpec) -> dict[str, nn.Module]:
        return {
            "actor": Flow(spec, self),
            "critics": Critics(spec, self),
            "value": Value(spec, self),
        }

    def prepare_networks(self, nets: Networks, log: WholeLog) -> None:
        nets["actor"].frame.fit(log)

    def phases(self, spec: DataSpec) -> tuple[Phase, ...]:
        actor, critic = Adam(self.actor_lr, "cosine"), Adam(self.critic_lr, "cosine")
        return (
            Phase("critic", self.critic_loss, {"critics": critic}),
            Phase("value", self.value_loss, {"value": critic}),
            Phase("actor", self.actor_loss, {"actor": actor}, noise=flow_noise(spec)),
        )

    def targets(self) -> dict[str, Target]:
        return {"target_critics": Target("critics", self.tau)}

    def acts_with(self, spec: DataSpec) -> tuple[str, ...]:
        return ("actor", "critics")

    def act(self, nets: Networks, obs: Observation) -> Distribution:
        return nets["actor"](obs, lambda actions: nets["critics"](obs, actions).amin(0))

    def critic_loss(self, nets: Networks, batch: Batch, step: Step) -> Loss:
        return implicit_critic_loss(nets, batch)

    def value_loss(self, nets: Networks, batch: Batch, step: Step) -> Loss:
        return implicit_value_loss(nets, batch, self.expectile)

    def actor_loss(self, nets: Networks, batch: Batch, step: Step) -> Loss:
        return Loss(nets["actor"].loss(batch["obs"], batch["action"], step.noise))
