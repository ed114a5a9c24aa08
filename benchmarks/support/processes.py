"""Small random decision processes, in which any policy's value is known exactly."""

from dataclasses import dataclass

import numpy as np

from offbeat.evaluation.candidates import Candidate


@dataclass(frozen=True)
class Process:
    """A policy is a table of chances, (states, actions). A state is seen as its `features`."""

    starts: np.ndarray
    moves: np.ndarray  # (states, actions, states)
    rewards: np.ndarray  # (states, actions), to which noise is added
    ends: np.ndarray  # (states, actions): the chance of a termination
    features: np.ndarray
    noise: float = 1.0

    @classmethod
    def random(cls, random: np.random.Generator, states: int, actions: int, end: float = 0):
        return cls(
            random.dirichlet(np.ones(states)),
            random.dirichlet(np.full(states, 0.5), (states, actions)),
            random.normal(random.normal(), 1, (states, actions)),
            random.uniform(0, 2 * end, (states, actions)),
            random.normal(size=(states, 4)).astype(np.float32),
        )

    def q(self, policy: np.ndarray, gamma: float, horizon: int) -> np.ndarray:
        q = np.zeros_like(self.rewards)
        for _ in range(horizon):
            q = self.rewards + gamma * (1 - self.ends) * (self.moves @ (policy * q).sum(1))
        return q

    def value(self, policy: np.ndarray, gamma: float, horizon: int) -> float:
        return float(self.starts @ (policy * self.q(policy, gamma, horizon)).sum(1))

    def log(self, policy: np.ndarray, episodes: int, horizon: int, random: np.random.Generator):
        """Columns that offbeat reads. An episode that does not terminate is cut at the horizon."""
        alive, rows = np.arange(episodes), []
        state = draw(np.tile(self.starts, (episodes, 1)), random)
        for step in range(horizon):
            action = draw(policy[state], random)
            following = draw(self.moves[state, action], random)
            ended = random.random(len(state)) < self.ends[state, action]
            rows.append(
                {
                    "episode_id": alive,
                    "step": np.full(len(alive), step),
                    "obs": self.features[state],
                    "action": action,
                    "reward": random.normal(self.rewards[state, action], self.noise),
                    "next_obs": self.features[following],
                    "terminated": ended,
                    "truncated": ~ended & (step == horizon - 1),
                    "propensity": policy[state, action],
                }
            )
            alive, state = alive[~ended], following[~ended]
        return {name: np.concatenate([each[name] for each in rows]) for name in rows[0]}


class Table(Candidate):
    def __init__(self, spec, process: Process, policy: np.ndarray) -> None:
        super().__init__(spec)
        self._features, self._policy = process.features, policy

    def choose(self, episodes, prefix, random):
        return draw(self._chances(episodes[f"{prefix}obs"]), random)

    def log_propensity(self, episodes):
        with np.errstate(divide="ignore"):
            return np.log(
                self._chances(episodes["obs"])[np.arange(len(episodes)), episodes["action"]]
            )

    def _chances(self, obs: np.ndarray) -> np.ndarray:
        return self._policy[np.square(obs[:, None] - self._features).sum(-1).argmin(1)]


def draw(chances: np.ndarray, random: np.random.Generator) -> np.ndarray:
    return (chances.cumsum(1)[:, :-1] < random.random((len(chances), 1))).sum(1)
