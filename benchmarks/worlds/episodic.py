"""A world of episodes with two actions, described by what one step does."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from benchmarks.worlds.parts import TRUTH_SEED, Columns, Fixed, observed, only


@dataclass
class State:
    """One row for each episode. A step may change it."""

    x: np.ndarray  # two numbers, at first standard normal. A policy sees them and the time
    hidden: np.ndarray  # another, which no policy sees
    taken: np.ndarray  # how often action 1 has been taken before, which none sees either
    random: np.random.Generator

    def happens(self, chance: Any) -> np.ndarray:
        return self.random.random(len(self.x)) < chance

    def wander(self) -> None:
        self.x = 0.6 * self.x + 0.8 * self.random.normal(size=self.x.shape)


Step = Callable[[State, np.ndarray], tuple[np.ndarray, Any]]  # mean rewards, and terminations


@dataclass(frozen=True)
class Episodic:
    step: Step
    chance_of_one: Callable[[State], Any] = lambda state: 0.5  # the logging policy
    policy: Fixed | None = None
    episodes: int = 2_000
    limit: int = 12
    noise: float = 0.4
    without: tuple[str, ...] = ()  # columns that are not logged
    export: Callable[[np.random.Generator, Columns], Columns] = lambda random, columns: columns
    more_flags: tuple[str, ...] = ()
    algo: str = "bcq"

    @property
    def flags(self) -> tuple[str, ...]:
        return "--time-limit", str(self.limit), *self.more_flags

    def play(self, random: np.random.Generator, count: int, policy: Any) -> Iterator[Columns]:
        """With no policy the logging one acts. All get the same random numbers."""
        x, hidden = random.normal(size=(count, 2)), random.normal(size=count)
        state, alive = State(x, hidden, np.zeros(count), random), np.ones(count, bool)
        for step in range(self.limit):
            obs = np.column_stack([state.x, np.full(count, step / self.limit)]).astype(np.float32)
            chance = self.chance_of_one(state) * np.ones(count)
            action = 1 * state.happens(chance)
            action = np.asarray(policy.act(obs)).reshape(-1) if policy else action
            reward, ended = self.step(state, action)
            state.taken = state.taken + action
            columns = {
                "episode_id": np.arange(count),
                "step": np.full(count, step),
                **observed(obs),
                "action": action,
                "reward": reward + self.noise * random.normal(size=count),
                "propensity": np.where(action, chance, 1 - chance),
                "terminated": alive & ended,
            }
            yield only(columns, alive)
            alive = alive & ~columns["terminated"]

    def log(self, seed: int) -> pa.Table:
        random = np.random.default_rng(seed)
        steps = list(self.play(random, self.episodes, None))
        columns = {name: np.concatenate([step[name] for step in steps]) for name in steps[0]}
        columns = only(columns, np.argsort(columns["episode_id"], kind="stable"))
        return pa.table(self.export(random, columns)).drop_columns(list(self.without))

    def value(self, policy: Any, count: int = 20_000) -> float:
        steps = self.play(np.random.default_rng(TRUTH_SEED), count, policy)
        return float(sum(step["reward"].sum() for step in steps) / count)

    def logged_value(self) -> float:
        return self.value(None)
