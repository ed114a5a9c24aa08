"""Behaviour cloning: maximise the likelihood of the logged actions.

With `top_fraction` it is the %BC of Chen et al. 2021, which clones only the best episodes.
"""

from dataclasses import dataclass

from torch import nn

from offbeat.algos.base import Adam, Algorithm, Batch, Loss, Networks, Phase, Step, setting
from offbeat.algos.nets.networks import Actor
from offbeat.core.spec import DataSpec


@dataclass(frozen=True, kw_only=True)
class BC(Algorithm):
    name = "bc"
    handles = ("discrete", "multi-discrete", "continuous", "mixed", "candidates")

    lr: float = setting(1e-3)
    top_fraction: float = setting(1.0, low=1e-9, high=1)  # of the episodes, by their returns

    def columns(self) -> tuple[str, ...]:
        return ("obs", "action")

    def networks(self, spec: DataSpec) -> dict[str, nn.Module]:
        return {"actor": Actor(spec, self)}

    def phases(self, spec: DataSpec) -> tuple[Phase, ...]:
        return (Phase("actor", self.actor_loss, {"actor": Adam(self.lr, "cosine")}),)

    def actor_loss(self, nets: Networks, batch: Batch, step: Step) -> Loss:
        return Loss(-nets["actor"](batch["obs"]).log_prob(batch["action"]))
