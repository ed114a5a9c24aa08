"""An algorithm of your own: reward-weighted regression, with an encoder of your own too.

From this folder:

    offbeat train demo/cartpole.parquet --env CartPole-v1 --updates 1000 \\
        --algo custom_algorithm:RWR --set algo.encoder=custom_algorithm:WithSquares
"""

from dataclasses import dataclass

import torch

from offbeat.algos.base import Adam, Algorithm, Loss, Phase, setting
from offbeat.algos.losses import advantage_weights
from offbeat.algos.nets.encoders import Encoder
from offbeat.algos.nets.networks import Actor


@dataclass(frozen=True, kw_only=True)
class RWR(Algorithm):
    """Clone the log, favouring actions that a high return followed."""

    name = "rwr"

    hidden: tuple[int, ...] = setting((64, 64), low=1)
    temperature: float = setting(10.0, low=1e-6)
    lr: float = setting(1e-3)

    def columns(self):
        return ("obs", "action", "return_to_go")

    def networks(self, spec):
        return {"actor": Actor(spec, self)}

    def phases(self, spec):
        # The learner keeps the running mean, and averages it over the ranks.
        adam, running = Adam(self.lr, "cosine"), {"usual_return": 0.01}
        return (Phase("actor", self.actor_loss, {"actor": adam}, running=running),)

    def actor_loss(self, nets, batch, step):
        gain = batch["return_to_go"] - step.running["usual_return"]
        weight = advantage_weights(gain / self.temperature, cap=20)
        return Loss(
            -weight * nets["actor"](batch["obs"]).log_prob(batch["action"]),
            observed={"usual_return": batch["return_to_go"]},
        )


class WithSquares(Encoder):
    def __init__(self, space):
        super().__init__(space)
        self.size = 2 * space.history * space.size

    def forward(self, obs):
        return torch.cat([obs.numbers, obs.numbers.square()], -1)
