"""Episodes in a simulator, for offbeat's policies and for a peer's. It needs only NumPy."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

FIRST_SEED = 10**6  # no log is recorded from these starts
_AT_ONCE = 10

Act = Callable[[np.ndarray, np.ndarray], np.ndarray]  # from observations and the last rewards
Actor = Callable[[], Act]  # begins a batch of episodes


@dataclass
class Played:
    obs: np.ndarray
    info: dict[str, Any]  # the last step's
    rewards: list[float] = field(default_factory=list)
    is_over: bool = False


def played(make: Callable[[], Any], actor: Actor, episodes: int) -> list[Played]:
    envs, results = [make() for _ in range(_AT_ONCE)], []
    for first in range(FIRST_SEED, FIRST_SEED + episodes, _AT_ONCE):
        act, batch = actor(), [Played(*env.reset(seed=first + n)) for n, env in enumerate(envs)]
        while not all(each.is_over for each in batch):
            rewards = np.array([each.rewards[-1] if each.rewards else np.nan for each in batch])
            actions = act(np.array([each.obs for each in batch], np.float32), rewards)
            for env, each, action in zip(envs, batch, actions, strict=True):
                if not each.is_over:
                    each.obs, reward, *ends, each.info = env.step(action)
                    each.rewards.append(float(reward))
                    each.is_over = any(ends)
        results += batch
    return results[:episodes]
