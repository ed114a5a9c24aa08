"""The logs that the learning table trains on."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from filelock import FileLock

from benchmarks.support import catch
from benchmarks.support.jobs import public_data
from benchmarks.support.reporting import WORK
from offbeat.core.environments import EnvFacts
from offbeat.evaluation import recording
from offbeat.evaluation.rollouts import Rollout, roll_out

HOPPER_ROWS, HOPPER_NOISES = 200_000, (0.1, 0.3, 0.6, 1.0)


@dataclass(frozen=True)
class Task:
    env: str
    updates: int
    log: Callable[[], Path]
    flags: tuple[object, ...] = ()


def kept_log(name: str, write: Callable[[Path], object]) -> Path:
    path = WORK / "logs" / name
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_suffix(".lock")):
        if not path.exists():
            write(path)
    return path


def _record_hopper(path: Path) -> None:
    """A quarter of the rows at each level of noise on an expert's actions, under D4RL's names."""
    expert = dict(np.load(next((public_data() / "mujoco-policies").glob("[Hh]opper*.npz"))))
    env, random, episodes = EnvFacts.read("Hopper-v5"), np.random.default_rng(0), []
    for level, noise in enumerate(HOPPER_NOISES):

        def control(rollouts: Sequence[Rollout], noise: float = noise) -> tuple[np.ndarray, None]:
            x = np.array([each.observations[-1] for each in rollouts])
            x = (x - expert["obs_mean"]) / expert["obs_std"]
            for layer in "01":
                x = np.tanh(x @ expert[f"W{layer}"] + expert[f"b{layer}"])
            action = x @ expert["W2"] + expert["b2"]
            return (action + random.normal(0, noise, action.shape)).clip(-1, 1), None

        left = HOPPER_ROWS // len(HOPPER_NOISES)
        for rollout in roll_out(env, control, HOPPER_ROWS, seed=(level + 1) * 10**6):
            steps = min(left, len(rollout.rewards))
            is_last = np.arange(steps) == steps - 1
            fell = rollout.terminated and steps == len(rollout.rewards)
            columns = rollout.observations, rollout.actions, rollout.rewards
            episodes.append(
                [*(each[:steps] for each in columns), is_last & fell, is_last & (not fell)]
            )
            if not (left := left - steps):
                break
    names = ("observations", "actions", "rewards", "terminals", "timeouts")
    arrays = (np.concatenate(parts, dtype=np.float32) for parts in zip(*episodes, strict=True))
    np.savez(path, **dict(zip(names, arrays, strict=True)))


def _record_catch(path: Path) -> None:
    env = EnvFacts.read(catch.ENV_ID)
    recording.record(env, recording.random_controller(env, 0), path, episodes=3000, seed=10**6)


def _record_unsteady(path: Path) -> None:
    random = np.random.default_rng(0)

    def control(rollouts: Sequence[Rollout]) -> tuple[np.ndarray, None]:
        """It watches the pole's angle but not its spin, and acts at random half of the time."""
        intended = np.array([each.observations[-1][2] > 0 for each in rollouts], int)
        is_random = random.random(len(intended)) < 0.5
        return np.where(is_random, random.integers(2, size=len(intended)), intended), None

    recording.record(EnvFacts.read("CartPole-v1"), control, path, episodes=2000, seed=10**6)


UNSTEADY_CARTPOLE = Task("CartPole-v1", 0, lambda: kept_log("unsteady.parquet", _record_unsteady))
TASKS = {
    "pendulum": Task("Pendulum-v1", 10_000, lambda: public_data() / "d3rlpy-v1/pendulum_v1.1.0.h5"),
    "cartpole": Task("CartPole-v1", 10_000, lambda: public_data() / "d3rlpy-v1/cartpole_v1.1.0.h5"),
    "hopper": Task("Hopper-v5", 50_000, lambda: kept_log("hopper.npz", _record_hopper)),
    "catch": Task(
        catch.ENV_ID,
        3000,
        lambda: kept_log("catch.parquet", _record_catch),
        ("--set", "prelearner.history=2"),
    ),
}
