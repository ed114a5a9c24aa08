"""The hard tasks: where each one's log comes from, and how a policy for it is scored."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.parquet as pq

from benchmarks.hard import cube, maze, pusht
from benchmarks.hard.playing import Act, Actor
from benchmarks.judging import icu, sepsis
from benchmarks.support.jobs import public_data
from benchmarks.support.tasks import kept_log
from offbeat import Policy
from offbeat.algos.base import RECEIVED_REWARD


@dataclass(frozen=True)
class Task:
    log: Callable[[int], Path]  # for a seed, which only the sepsis logs follow
    score: Callable[[Actor], float]
    best_named: float  # the targets
    auto: float
    flags: tuple[str, ...] = ()


def _recorded(name: str, record: Callable[[Path], None]) -> Callable[[int], Path]:
    return lambda seed: kept_log(f"{name}.npz", record)


def _drawn(name: str, table: Callable[[int], Any]) -> Callable[[int], Path]:
    return lambda seed: kept_log(
        f"{name}-{seed}.parquet", lambda to: pq.write_table(table(seed), to)
    )


def _exactly(
    states: np.ndarray, actions: int, value: Callable[[np.ndarray], float], actor: Actor
) -> float:
    """It holds for a policy that carries no state."""
    chosen = actor()(states, np.full(len(states), np.nan))
    return value(np.eye(actions)[np.ravel(chosen)])


def _in_icu(actor: Actor) -> float:
    return _exactly(icu.the_unit().features, icu.ACTIONS, icu.the_unit().value, actor)


def _on_ward(actor: Actor) -> float:
    return _exactly(sepsis.VIEWS["full"], sepsis.ACTIONS, sepsis.the_ward().value, actor)


def _convert_pusht(path: Path) -> None:
    pusht.convert(public_data() / "pusht" / "demos.npz", path)


TASKS = {
    "pusht": Task(_recorded("pusht", _convert_pusht), pusht.score, 0.75, 0.70),
    "maze": Task(_recorded("maze", maze.record), maze.score, 100, 80),
    "cube": Task(_recorded("cube", cube.record), cube.score, 0.8, 0.65, cube.FLAGS),
    "icu": Task(
        _drawn("icu", lambda seed: icu.the_unit().log(icu.the_unit().play(seed, 0))),
        _in_icu,
        0.82,
        0.81,
    ),
    "gumbel": Task(
        _drawn("gumbel", lambda seed: sepsis.the_ward().log("full", seed)), _on_ward, 0.41, 0.39
    ),
}


def actor_of(policy: Policy) -> Actor:
    """Its greedy actions, with the state carried on."""

    def begin() -> Act:
        state: dict[str, np.ndarray] = {}

        def act(obs: np.ndarray, rewards: np.ndarray) -> np.ndarray:
            told = {RECEIVED_REWARD: rewards} if RECEIVED_REWARD in policy.first_state else {}
            actions, later = policy.step(obs, state=state | told)
            state.update(later)
            return actions

        return act

    return begin
