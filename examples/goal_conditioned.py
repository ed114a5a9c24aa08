"""Goal-conditioned behaviour cloning: learn to reach any place from a log of aimless wandering.

Each step is cloned as if it had been aiming for a place that its episode reached later. From this
folder:

    python goal_conditioned.py wander.parquet runs/goals

That writes the log, trains, and sends the policy to 50 random goals. On a log of your own:

    offbeat train LOG --algo goal_conditioned:GoalBC --set algo.goal=COLUMN
"""

import sys
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from torch import nn

from offbeat import Job, Trainer, load_policy
from offbeat.algos.base import Adam, Algorithm, Column, Dropout, Loss, Phase, setting
from offbeat.algos.nets.distributions import Gaussian
from offbeat.algos.nets.layers import MLP
from offbeat.algos.nets.networks import make_encoder

ROOM_METRES = 10


@dataclass(frozen=True, kw_only=True)
class GoalBC(Algorithm):
    name = "goal_bc"
    handles = ("continuous",)

    goal: str = "position"  # the observation column that goals are given in
    hidden: tuple[int, ...] = setting((64, 64), low=1)
    reach: int = setting(10, low=1)  # the most steps that a goal lies ahead
    dropout: float = setting(0.05, high=1)
    lr: float = setting(3e-3)

    def goal_shape(self, spec):
        shapes = {field.name: field.shape for field in spec.observations.fields}
        return shapes.get(self.goal, ())  # the pre-learner refuses a name that is not there

    def columns(self):
        return ("obs", "action")

    def extra_columns(self, spec):
        # In the log's own units, as the user will give a goal.
        return {"place": Column(self.goal_shape(spec), source=self.goal)}

    def sample(self, window, index, rng):
        ahead = torch.randint(1, self.reach + 1, index.shape, generator=rng, device=index.device)
        later = torch.minimum(index + ahead, window.last[index])
        return window.rows(index) | {"goal": window["place"][later]}

    def networks(self, spec):
        return {"actor": GoalActor(spec, self)}

    def phases(self, spec):
        adam = Adam(self.lr, "cosine", warmup=50)
        return (Phase("actor", self.actor_loss, {"actor": adam}, clip_norm=10),)

    def actor_loss(self, nets, batch, step):
        return Loss(-nets["actor"](batch["obs"], batch["goal"]).log_prob(batch["action"]))

    def initial_state(self, spec):
        return {"goal": torch.zeros(self.goal_shape(spec))}

    def act(self, nets, obs, state):
        return nets["actor"](obs, state["goal"]), state


class GoalActor(nn.Module):
    def __init__(self, spec, algorithm):
        super().__init__()
        *widths, last = algorithm.hidden
        self.features = make_encoder(spec, algorithm)
        inputs = self.features.size + int(np.prod(algorithm.goal_shape(spec)))
        self.body = nn.Sequential(
            MLP(inputs, widths, last),
            nn.ReLU(),
            Dropout(algorithm.dropout),
            MLP(last, (), spec.actions.size),
        )
        self.log_std = nn.Parameter(torch.zeros(spec.actions.size))

    def forward(self, obs, goal):
        inputs = torch.cat([self.features(obs), goal.reshape(obs.numbers.shape[0], -1)], -1)
        return Gaussian(self.body(inputs).tanh(), self.log_std)


def move(position, action):
    return np.clip(position + 0.5 * action, 0, ROOM_METRES)


def write_log(path, episodes=300, steps=50):
    """A robot that wanders about a room. It has no goal and earns no reward."""
    random = np.random.default_rng(0)
    position, heading = random.uniform(0, ROOM_METRES, (episodes, 2)), np.zeros((episodes, 2))
    rows = []
    for step in range(steps):
        heading = np.clip(0.8 * heading + random.normal(0, 0.5, heading.shape), -1, 1)
        rows += [
            {"episode": n, "step": step, "position": position[n], "action": heading[n]}
            for n in range(episodes)
        ]
        position = move(position, heading)
    pq.write_table(pa.Table.from_pylist(rows), path)


def share_of_goals_reached(policy, goals=50):
    random, reached = np.random.default_rng(1), 0
    for position, goal in random.uniform(1, ROOM_METRES - 1, (goals, 2, 2)):
        episode = policy.episode(state={"goal": goal})
        for _ in range(40):
            position = move(position, episode.act(position))
        reached += np.linalg.norm(position - goal) < 0.5
    return reached / goals


if __name__ == "__main__":
    log, out = sys.argv[1:]
    write_log(log)
    data = {"source": log, "columns": {"obs": "position"}}
    Trainer(Job(data=data, algo="goal_conditioned:GoalBC", updates=1500, out=out)).fit()
    print(f"It reaches {share_of_goals_reached(load_policy(out)):.0%} of the goals.")
