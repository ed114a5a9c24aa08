"""A world of single decisions, described by how actions are logged and what they pay."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
from scipy.special import ndtri

from benchmarks.worlds.parts import DAY, TRUTH_SEED, Columns, Fixed, observed, timestamps


@dataclass(frozen=True)
class Cases:
    """One row for each decision, in the order of time."""

    x: np.ndarray  # what a policy sees: standard normal numbers
    hidden: np.ndarray  # another, which no policy sees
    draw: np.ndarray  # the uniform number by which the logging policy chooses
    when: np.ndarray  # from 0 to 1 over the log, for a logging policy that changes
    era: np.ndarray  # the same for a world that changes. True values are taken at 1
    random: np.random.Generator


Logger = Callable[[Cases], tuple[np.ndarray, np.ndarray]]  # actions, and their propensities


def choice(chances: Callable[[Cases], np.ndarray]) -> Logger:
    def choose(cases: Cases) -> tuple[np.ndarray, np.ndarray]:
        table = chances(cases)
        action = (table.cumsum(1)[:, :-1] <= cases.draw[:, None]).sum(1)
        return action, table[np.arange(len(table)), action]

    return choose


def coin(chance_of_one: Callable[[Cases], Any]) -> Logger:
    def chances(cases: Cases) -> np.ndarray:
        one = chance_of_one(cases) * np.ones(len(cases.x))
        return np.column_stack([1 - one, one])

    return choice(chances)


def dose(mean: Callable[[Cases], Any], spread: float) -> Logger:
    return lambda c: (mean(c) + spread * ndtri(c.draw), np.full(len(c.x), np.nan))


FAIR_COIN = coin(lambda cases: 0.5)


def timed(cases: Cases, days: int = 60) -> Columns:
    return {"timestamp": timestamps(days * DAY * cases.when)}


@dataclass(frozen=True)
class OneStep:
    payoff: Callable[[Cases, np.ndarray], np.ndarray]  # the mean reward of each action
    logger: Logger = FAIR_COIN
    policy: Fixed | None = None
    rows: int = 8_000
    features: int = 4
    noise: float = 1.0
    has_propensities: bool = True
    export: Callable[[Cases, Columns], Columns] = lambda cases, columns: columns
    blank: tuple[int, ...] = ()  # features that are still 0 when the decision is made
    shows_nothing: bool = False  # no check of the log could find its fault
    algo: str = "bcq"
    flags: tuple[str, ...] = ("--one-step",)

    def cases(self, random: np.random.Generator, count: int) -> Cases:
        x, when = random.normal(size=(count, self.features)), np.arange(count) / count
        x[:, list(self.blank)] = 0
        hidden, draw = random.normal(size=count), random.random(count)
        return Cases(x.astype(np.float32), hidden, draw, when, when, random)

    def columns(self, cases: Cases) -> Columns:
        action, propensity = self.logger(cases)
        reward = self.payoff(cases, action) + self.noise * cases.random.normal(size=len(action))
        columns = observed(cases.x) | {"action": action, "reward": reward}
        return columns | ({"propensity": propensity} if self.has_propensities else {})

    def log(self, seed: int) -> pa.Table:
        cases = self.cases(np.random.default_rng(seed), self.rows)
        return pa.table(self.export(cases, self.columns(cases)))

    def value(self, policy: Any) -> float:
        return self._mean_payoff(lambda cases: np.asarray(policy.act(cases.x)).reshape(-1))

    def logged_value(self) -> float:
        return self._mean_payoff(lambda cases: self.logger(cases)[0])

    def _mean_payoff(self, act: Callable[[Cases], np.ndarray], count: int = 100_000) -> float:
        cases = replace(self.cases(np.random.default_rng(TRUTH_SEED), count), era=np.ones(count))
        return float(self.payoff(cases, act(cases)).mean())


@dataclass(frozen=True)
class Clustered(OneStep):
    """Rows come from a few units, such as users or days. True values are over fresh units."""

    units: int = 150
    shared: tuple[str, ...] = ("x", "hidden")  # what a unit's rows have in common
    id_column: str | None = "user_id"  # without one, units are stretches of time

    def log(self, seed: int) -> pa.Table:
        random = np.random.default_rng(seed)
        cases, units = self.cases(random, self.rows), self.cases(random, self.units)
        unit = (cases.when * self.units).astype(int)
        unit = random.permutation(unit) if self.id_column else unit
        cases = replace(cases, **{name: getattr(units, name)[unit] for name in self.shared})
        ids = {self.id_column: 70_000 + unit} if self.id_column else timed(cases, self.units)
        return pa.table(self.export(cases, ids | self.columns(cases)))
