"""Implicit flow Q-learning (Park et al. 2025, after IDQL by Hansen-Estruch et al. 2023).

IQL's critics, and a flow that clones the log. The policy draws several actions from the flow and
takes the one with the highest Q, so it has no setting in the rewards' units. Unlike the
paper's, its critics are histograms, unless `bins` is 0.
"""

from dataclasses import dataclass, replace

import torch
from torch import nn

from offbeat.algos.base import Adam, Algorithm, Batch, Loss, Networks, Phase, Step, Target, setting
from offbeat.algos.losses import flow_noise, implicit_critic_loss, implicit_value_loss
from offbeat.algos.nets.distributions import Distribution
from offbeat.algos.nets.flows import Flow
from offbeat.algos.nets.histograms import PADDING, HistogramCritics, possible_values
from offbeat.algos.nets.networks import Critics, Value
from offbeat.algos.nets.observation import Observation
from offbeat.algos.sampling import WholeLog
from offbeat.algos.suiting import Suited, for_values
from offbeat.core.spec import DataSpec
from offbeat.core.traits import Traits
from offbeat.errors import SettingError


@dataclass(frozen=True, kw_only=True)
class IFQL(Algorithm):
    name = "ifql"
    handles = ("continuous",)
    fixed_settings = ("critic_hidden", "bins", "draws")

    hidden: tuple[int, ...] = setting((256, 256, 256), low=1)
    critic_hidden: tuple[int, ...] | None = setting(None, low=1)  # by default, as the flow's
    bins: int = setting(51, high=1001)
    expectile: float = setting(0.9, high=1)
    draws: int = setting(32, low=1, high=256)  # 1 is cloning; many would exploit Q's errors
    flow_steps: int = setting(10, low=1, high=100)
    tau: float = setting(0.03, high=1)
    actor_lr: float = setting(2e-3)
    critic_lr: float = setting(1e-3)

    def __post_init__(self) -> None:
        if self.critic_hidden is not None:
            object.__setattr__(self, "critic_hidden", tuple(self.critic_hidden))
        super().__post_init__()
        if 0 < self.bins <= 2 * PADDING:
            raise SettingError(("bins",), f"it should be 0, or more than {2 * PADDING}.")

    def suited_to(self, traits: Traits, spec: DataSpec) -> Suited:
        # Few of a wandering log's actions lead towards a far reward.
        rare = {"algo.expectile": 0.95, "algo.tau": 0.05} if traits.is_far_sighted else {}
        return for_values(traits) | rare

    def columns(self) -> tuple[str, ...]:
        return ("obs", "action", "reward", "next_obs", "discount")

    def networks(self, spec: DataSpec) -> dict[str, nn.Module]:
        sizes = replace(self, hidden=self.critic_hidden or self.hidden)
        critics = HistogramCritics(spec, sizes, self.bins) if self.bins else Critics(spec, sizes)
        return {"actor": Flow(spec, self), "critics": critics, "value": Value(spec, sizes)}

    def prepare_networks(self, nets: Networks, log: WholeLog) -> None:
        if self.bins and not nets["critics"].is_fitted:  # or the earlier run's weights rely on it
            values = possible_values(log)
            for name in ("critics", "target_critics"):
                nets[name].cover(*values)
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
        if not self.bins:
            return implicit_critic_loss(nets, batch)
        with torch.no_grad():
            target = batch["reward"] + batch["discount"] * nets["value"](batch["next_obs"])
        critics = nets["critics"]
        logits = critics.logits(batch["obs"], batch["action"])
        return Loss(critics.cross_entropy(logits, target), {"q_mean": critics.mean_of(logits)})

    def value_loss(self, nets: Networks, batch: Batch, step: Step) -> Loss:
        return implicit_value_loss(nets, batch, self.expectile)

    def actor_loss(self, nets: Networks, batch: Batch, step: Step) -> Loss:
        return Loss(nets["actor"].loss(batch["obs"], batch["action"], step.noise))
