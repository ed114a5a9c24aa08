"""People's demonstrations of Push-T, with the reward that the simulator would have paid."""

from pathlib import Path

import gymnasium
import numpy as np

from benchmarks.hard.playing import Actor, played

TESTS, ENOUGH_COVERAGE = 100, 0.95


def convert(source: Path, path: Path) -> None:
    """Under D4RL's names. An episode's last row is only its final observation."""
    with np.load(source) as demos:
        state, action, coverage = demos["state"], demos["action"], demos["coverage"]
        is_last = np.isin(np.arange(len(state)) + 1, demos["episode_ends"])
    rows = np.flatnonzero(~is_last)
    arrays = {
        "observations": state[rows],
        "actions": action[rows],
        "rewards": np.minimum(1, coverage[rows + 1] / ENOUGH_COVERAGE),
        "next_observations": state[rows + 1],
        "terminals": np.zeros(len(rows)),
        "timeouts": is_last[rows + 1],
    }
    np.savez(path, **{name: each.astype(np.float32) for name, each in arrays.items()})


def score(actor: Actor) -> float:
    """The mean of each episode's best reward."""
    import gym_pusht  # noqa: F401  (it registers the environment)

    episodes = played(lambda: gymnasium.make("gym_pusht/PushT-v0"), actor, TESTS)
    return float(np.mean([max(each.rewards) for each in episodes]))
