"""Specs, batches and an algorithm for tests of the learner. Needs only torch and NumPy."""

from dataclasses import dataclass

import numpy as np
import torch

from offbeat.algos import ALGORITHMS
from offbeat.algos.base import Adam, Algorithm, Loss, Noise, Phase, Target
from offbeat.algos.networks import Actor, Critics
from offbeat.spaces import Continuous, Discrete, ObservationSpace
from offbeat.spec import DataSpec

SPECS = {
    "discrete": DataSpec(ObservationSpace.vector(4), Discrete((0, 1, 2))),
    "continuous": DataSpec(ObservationSpace.vector(4), Continuous.unit(2)),
}


@dataclass(frozen=True, kw_only=True)
class Delayed(Algorithm):
    """Uses what no shipped algorithm does: noise, periods, a warm-up, two networks a phase."""

    name = "delayed"
    warm_up: int = 3

    def columns(self):
        return ("obs", "action", "reward")

    def networks(self, spec):
        return {name: Critics(spec, self.hidden) for name in ("critics", "spare")} | {
            "actor": Actor(spec, self.hidden)
        }

    def phases(self, spec):
        critics = {"critics": Adam(1e-3), "spare": Adam(1e-2, weight_decay=0.1)}
        return (
            Phase("critic", self.critic_loss, critics, noise={"jitter": Noise(())}),
            Phase("actor", self.actor_loss, {"actor": Adam(1e-3)}, period=2),
        )

    def targets(self):
        return {"target_critics": Target("critics", 1.0, period=4)}

    def critic_loss(self, nets, batch, step):
        q = nets["critics"](batch["obs"], batch["action"]) + nets["spare"](
            batch["obs"], batch["action"]
        )
        error = q - batch["reward"] - step.noise["jitter"]
        return Loss(error.square().mean(0), metrics={"warm": (step.count >= self.warm_up).float()})

    def actor_loss(self, nets, batch, step):
        return Loss(-nets["actor"](batch["obs"]).log_prob(batch["action"]))


CASES = [(name, space) for name in (*ALGORITHMS, "delayed") for space in SPECS]


def small(name, **settings):
    return {**ALGORITHMS, "delayed": Delayed}[name](hidden=(16, 16), **settings)


def random_batches(space, count, rows=8, seed=0):
    random = np.random.default_rng(seed)

    def batch():
        is_discrete = space == "discrete"
        return {
            **{name: random.normal(size=(rows, 4)) for name in ("obs", "next_obs", "final_obs")},
            **{name: random.normal(size=rows) for name in ("reward", "return_to_go")},
            **{name: random.choice([0, 0.9], rows) for name in ("discount", "tail_discount")},
            "action": random.integers(3, size=rows)
            if is_discrete
            else random.uniform(-1, 1, (rows, 2)),
        }

    return [batch() for _ in range(count)]


def share_of(batches, rank, ranks):
    return [{name: np.split(v, ranks)[rank] for name, v in batch.items()} for batch in batches]


class InOrder:
    """Batches that a learner cannot shuffle."""

    def __init__(self, batches):
        self.batches = batches

    def __iter__(self):
        return iter(self.batches)


def assert_states_close(first, second, tolerance):
    assert first.tensors.keys() == second.tensors.keys()
    for name, values in first.tensors.items():
        torch.testing.assert_close(
            values.copy(),  # Ray's arrays are read-only, which torch warns of
            second.tensors[name].copy(),
            rtol=tolerance,
            atol=tolerance,
            msg=lambda m, n=name: f"{n}: {m}",
        )
