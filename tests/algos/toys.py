"""Specs, batches and an algorithm for tests of the learner. Needs only torch and NumPy."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pytest
import torch

from offbeat.algos import ALGORITHMS, IQL
from offbeat.algos.base import Adam, Algorithm, Loss, Noise, Phase, Target
from offbeat.algos.nets.encoders import Features
from offbeat.algos.nets.networks import Actor, Critics
from offbeat.core.spaces import (
    CandidateSet,
    Choice,
    Continuous,
    Discrete,
    Field,
    Mixed,
    MultiDiscrete,
    ObservationSpace,
)
from offbeat.core.spec import DataSpec

WATCHED = ObservationSpace((Field("at", (2,)),), (Field("view", (8, 9, 3)),), history=2)
ITEM = (
    Field("price"),
    Field("genre", categories=("a", "b")),
    Field("brand", categories=tuple("cdefghijklmnopqrstuv")),
)
# A choice of "off", "pill" or "drip" in the middle. Nothing is dosed with "off".
DOSE = Choice(
    1,
    ("off", "pill", "drip"),
    ((-1, 0, 0), (-1, 1, 1), (0, 2, 4)),
    ((1, 0, 0), (1, 1, 3), (1, 2, 10)),
)
SPECS = {
    "discrete": DataSpec(ObservationSpace.vector(4), Discrete((0, 1, 2))),
    "continuous": DataSpec(ObservationSpace.vector(4), Continuous.unit(2)),
    "multi-discrete": DataSpec(
        ObservationSpace.vector(4), MultiDiscrete((Discrete((0, 1)), Discrete((5, 6, 7))))
    ),
    "masked": DataSpec(ObservationSpace.vector(4), Discrete((0, 1, 2)), has_masks=True),
    "images": DataSpec(WATCHED, Discrete((0, 1, 2))),
    "images, continuous": DataSpec(WATCHED, Continuous.unit(2)),
    "candidates": DataSpec(
        ObservationSpace.vector(4),
        CandidateSet(ITEM, "items", "sku", 3, 2.5, (5.0, 0.0, 0.0), (2.0, 1.0, 1.0), gaps=(0,)),
    ),
    "mixed": DataSpec(
        ObservationSpace.vector(4), Mixed((3,), (-1, 0, 0), (1, 2, 10), choices=(DOSE,))
    ),
}
PLAIN_SPACES = ("discrete", "continuous")


@dataclass(frozen=True, kw_only=True)
class Delayed(Algorithm):
    """Uses what no shipped algorithm does: noise, periods, a warm-up, two networks a phase."""

    name = "delayed"
    warm_up: int = 3

    def columns(self):
        return ("obs", "action", "reward")

    def networks(self, spec):
        return {name: Critics(spec, self) for name in ("critics", "spare")} | {
            "actor": Actor(spec, self)
        }

    def phases(self, spec):
        critics = {"critics": Adam(1e-3), "spare": Adam(2e-3, weight_decay=0.1)}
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


class Dropping(Features):
    def forward(self, obs):
        return torch.nn.functional.dropout(super().forward(obs), 0.2, self.training)


@dataclass(frozen=True, kw_only=True)
class Wide(IQL):
    """Uses the rest of the contract: a sampler, dropout, clipping, a warm-up and timetables."""

    hidden: tuple[int, ...] = (16,)
    encoder: Any = Dropping

    def sample(self, window, index, rng):
        batch = window.rows(index)
        jitter = torch.randn(batch["obs"].shape, generator=rng, device=index.device)
        return batch | {"obs": batch["obs"] + 0.1 * jitter}

    def phases(self, spec):
        critic, value, actor = super().phases(spec)
        late = replace(actor, start=2, trains={"actor": Adam(1e-3, "cosine", warmup=3)})
        return replace(critic, stop=8), replace(value, clip_norm=0.05), late


KINDS = {**ALGORITHMS, "delayed": Delayed}
CASES = [
    (name, space)
    for name, kind in KINDS.items()
    for space, spec in SPECS.items()
    if spec.actions.kind in kind.handles and (name, space) != ("spibb", "images")
]
# For the slower tests. The quick suite has each algorithm on plain spaces, and IQL on every space.
GRADED_CASES = [
    pytest.param(
        *case, marks=[pytest.mark.slow] * (case[1] not in PLAIN_SPACES and case[0] != "iql")
    )
    for case in CASES
]
SHIPPED_CASES = [case for case in CASES if case[0] in ALGORITHMS]
USE_A_BATCH_STATISTIC = ("td3bc", "rebrac", "td3awr", "fql")
FLOWS = ("flowbc", "ifql", "fql")  # they have no density
_SMALL = {"dt": {"width": 8, "context": 3, "warm_up": 0}, "spibb": {"states": 16}}
_SMALL |= {name: {"draws": 4, "flow_steps": 3} for name in FLOWS}


def small(name, **settings):
    return KINDS[name](hidden=(16, 16), **_SMALL.get(name, {}) | settings)


def random_batches(space, count, rows=8, seed=0):
    random = np.random.default_rng(seed)

    spec = SPECS[space]

    def action():
        if spec.actions.kind == "mixed":
            codes = random.integers(3, size=rows)
            raw = random.uniform(np.take(DOSE.low, codes, 0), np.take(DOSE.high, codes, 0))
            return raw / (1, 1, 5) - (0, 1, 1)
        if spec.actions.kind == "continuous":
            return random.uniform(-1.2, 1.2, (rows, 2)).clip(-1, 1)  # some lie on their bounds
        return (
            random.integers(3, size=rows)
            if spec.actions.size == 3
            else random.integers((2, 3), size=(rows, 2))
        )

    def batch():
        columns = {
            **{name: random.normal(size=(rows, 4)) for name in ("obs", "next_obs", "final_obs")},
            **{name: random.normal(size=rows) for name in ("reward", "return_to_go")},
            **{name: random.choice([0, 0.9], rows) for name in ("discount", "tail_discount")},
            **{name: action() for name in ("action", "next_action")},
            "has_next_action": random.integers(2, size=rows),
            "episode_number": np.arange(rows) // 4,
            "step_number": np.arange(rows) % 4,
        }
        for prefix in ("", "next_", "final_"):
            if spec.observations.images:
                columns[f"{prefix}pixels"] = random.integers(256, size=(rows, 432), dtype=np.uint8)
            if spec.actions.kind == "candidates":
                items = random.integers((0, -1, -1), (10, 2, 20), (rows, 3, 3)).astype(float)
                columns[f"{prefix}candidates"] = np.where(items == (0, 9, 99), np.nan, items)
            if spec.has_masks or spec.actions.kind == "candidates":
                sure = np.eye(3, dtype=bool)[action() if prefix else columns["action"]]
                columns[f"{prefix}mask"] = sure | (random.random((rows, 3)) < 0.4)
        return columns

    return [batch() for _ in range(count)]


def raw_observations(space, count):
    """As a policy's caller has them."""
    random = np.random.default_rng(0)
    if space == "candidates":
        return [
            {"obs": random.normal(size=4).tolist(), "items": raw_items(random, 1 + row % 5)}
            for row in range(count)
        ]
    if not SPECS[space].observations.images:
        return random.normal(size=(count, 4)).tolist()
    return [
        [{"at": random.normal(size=2), "view": random.integers(256, size=(8, 9, 3))} for _ in "ab"]
        for _ in range(count)
    ]


def raw_items(random, count):
    return [
        {
            "sku": f"s{sku}",
            "price": 10 * random.random(),
            "genre": "ab"[sku % 2],
            "brand": "cv"[sku > 9],
        }
        for sku in random.permutation(20)[:count].tolist()
    ]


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
