"""Behaviour cloning by flow matching (Lipman et al. 2022), in the form that FQL gives it.

Where the log does one thing in several ways, a Gaussian averages them, and a flow keeps them apart.
"""

from dataclasses import dataclass

from torch import nn

from offbeat.algos.base import Adam, Algorithm, Batch, Loss, Networks, Phase, Step, setting
from offbeat.algos.losses import flow_noise
from offbeat.algos.nets.flows import Flow
from offbeat.algos.sampling import WholeLog
from offbeat.core.spec import DataSpec


@dataclass(frozen=True, kw_only=True)
class FlowBC(Algorithm):
    name = "flowbc"
    handles = ("continuous",)
    fixed_settings = ("draws",)

    hidden: tuple[int, ...] = setting((256, 256, 256), low=1)
    flow_steps: int = setting(10, low=1, high=100)
    draws: int = setting(8, low=1, high=256)  # of which the most typical is the greedy action
    lr: float = setting(2e-3)
    weight_decay: float = setting(0.0)
    top_fraction: float = setting(1.0, low=1e-9, high=1)  # of the episodes, by their returns

    def columns(self) -> tuple[str, ...]:
        return ("obs", "action")

    def networks(self, spec: DataSpec) -> dict[str, nn.Module]:
        return {"actor": Flow(spec, self)}

    def prepare_networks(self, nets: Networks, log: WholeLog) -> None:
        nets["actor"].frame.fit(log)

    def phases(self, spec: DataSpec) -> tuple[Phase, ...]:
        adam = Adam(self.lr, "cosine", self.weight_decay)
        return (Phase("actor", self.actor_loss, {"actor": adam}, noise=flow_noise(spec)),)

    def actor_loss(self, nets: Networks, batch: Batch, step: Step) -> Loss:
        return Loss(nets["actor"].loss(batch["obs"], batch["action"], step.noise))
