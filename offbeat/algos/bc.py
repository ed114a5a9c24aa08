"""Behaviour cloning: maximise the likelihood of the logged actions."""

from dataclasses import dataclass

from torch import nn

from offbeat.algos.base import Adam, Algorithm, Batch, Loss, Networks, Phase, Step, setting
from offbeat.algos.networks import Actor
from offbeat.spec import DataSpec


@dataclass(frozen=True, kw_only=True)
class BC(Algorithm):
    name = "bc"

    lr: float = setting(1e-3)

    def columns(self) -> tuple[str, ...]:
        return ("obs", "action")

    def networks(self, spec: DataSpec) -> dict[str, nn.Module]:
        return {"actor": Actor(spec, self.hidden)}

    def phases(self, spec: DataSpec) -> tuple[Phase, ...]:
        return (Phase("actor", self.actor_loss, {"actor": Adam(self.lr, "cosine")}),)

    def actor_loss(self, nets: Networks, batch: Batch, step: Step) -> Loss:
        return Loss(-nets["actor"](batch["obs"]).log_prob(batch["action"]))
