"""Logs of any size, from a task whose policies can be scored exactly.

The best action is a fixed function of the observation, and the reward is minus the squared
distance from it. Each episode has its own skill, from -1 (the opposite action) to 1.
"""

from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from offbeat.datasets.columns.rows import to_arrow

OBSERVATIONS, ACTIONS = 17, 6
ROW_BYTES = 4 * (OBSERVATIONS + ACTIONS + 1) + 8
EPISODE_STEPS = 500
_EPISODES_A_GROUP = 200
_GAINS = np.random.default_rng(0).normal(0, 0.25, (OBSERVATIONS, ACTIONS)).astype(np.float32)


def rewards(obs: np.ndarray, action: np.ndarray) -> np.ndarray:
    return -np.square(action - np.tanh(obs @ _GAINS)).mean(axis=1)


def episode(seed: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Observations, actions and rewards."""
    random = np.random.default_rng([1, seed])
    obs = random.standard_normal((EPISODE_STEPS, OBSERVATIONS), np.float32)
    noise = 0.2 * random.standard_normal((EPISODE_STEPS, ACTIONS), np.float32)
    action = np.clip(random.uniform(-1, 1) * np.tanh(obs @ _GAINS) + noise, -1, 1)
    return obs, action, rewards(obs, action)


def seeds_for(rows: int) -> list[int]:
    return list(range(max(1, rows // EPISODE_STEPS)))


def by_return(seeds: Sequence[int]) -> list[int]:
    return sorted(seeds, key=lambda seed: episode(seed)[2].sum())


def write_log(path: Path, seeds: Sequence[int], one_episode: bool = False) -> None:
    """The episodes in this order, numbered by their position, a row group at a time."""

    def group(first: int) -> pa.Table:
        episodes = map(episode, seeds[first : first + _EPISODES_A_GROUP])
        obs, action, reward = map(np.concatenate, zip(*episodes, strict=True))
        number = (first + np.arange(len(obs)) // EPISODE_STEPS) * (not one_episode)
        columns = {"episode": number, "obs": obs, "action": action, "reward": reward}
        return pa.table({name: to_arrow(values) for name, values in columns.items()})

    with pq.ParquetWriter(path, group(0).schema, use_dictionary=["episode"]) as writer:
        for first in range(0, len(seeds), _EPISODES_A_GROUP):
            writer.write(group(first))


def write_arrays(path: Path, seeds: Sequence[int]) -> None:
    """The same episodes under D4RL's names, for the peers."""
    obs, action, reward = map(np.concatenate, zip(*map(episode, seeds), strict=True))
    ends = np.arange(1, len(obs) + 1) % EPISODE_STEPS == 0
    flags = {"terminals": np.zeros(len(obs), np.float32), "timeouts": ends.astype(np.float32)}
    np.savez(path, observations=obs, actions=action, rewards=reward, **flags)


def write_frames(path: Path, rows: int = 20_000) -> None:
    """Random 84 x 84 frames and discrete actions, under D4RL's names. It teaches nothing."""
    random, ends = np.random.default_rng(0), np.arange(1, rows + 1) % EPISODE_STEPS == 0
    arrays = {"observations": random.integers(256, size=(rows, 1, 84, 84), dtype=np.uint8)}
    arrays |= {"actions": random.integers(ACTIONS, size=rows), "rewards": random.random(rows, "f")}
    np.savez(path, **arrays, terminals=np.zeros(rows, np.float32), timeouts=ends.astype(np.float32))


def write_rllib_log(path: Path, seeds: Sequence[int]) -> None:
    """The same episodes under RLlib's names."""
    obs, action, reward = map(np.concatenate, zip(*map(episode, seeds), strict=True))
    row = np.arange(len(obs))
    columns = {"eps_id": row // EPISODE_STEPS, "obs": obs, "actions": action, "rewards": reward}
    columns |= {"new_obs": np.roll(obs, -1, 0), "terminateds": np.zeros(len(obs), bool)}
    columns["truncateds"] = (row + 1) % EPISODE_STEPS == 0
    pq.write_table(pa.table({name: to_arrow(v) for name, v in columns.items()}), path, 50_000)


def score(act: Callable[[np.ndarray], np.ndarray]) -> float:
    """A policy's expected episode return, on observations that no log holds."""
    obs = np.random.default_rng([2, 0]).standard_normal((20_000, OBSERVATIONS), np.float32)
    return EPISODE_STEPS * float(rewards(obs, act(obs)).mean())
