"""Record the demo's log: a CartPole controller that knows what to do, and often does not do it."""

from pathlib import Path

import numpy as np

from offbeat.core.environments import EnvFacts
from offbeat.evaluation.recording import record

RANDOM_SHARE = 0.7
random = np.random.default_rng(0)


def mediocre_controller(rollouts) -> tuple[np.ndarray, np.ndarray]:
    obs = np.array([rollout.observations[-1] for rollout in rollouts])
    # It watches only the pole's angle and spin, so even at its best it drifts off the track.
    intended = (obs[:, 2] + 0.05 * obs[:, 3] > 0).astype(int)
    is_random = random.random(len(obs)) < RANDOM_SHARE
    actions = np.where(is_random, random.integers(2, size=len(obs)), intended)
    return actions, np.log(RANDOM_SHARE / 2 + (1 - RANDOM_SHARE) * (actions == intended))


if __name__ == "__main__":
    out = Path(__file__).with_name("cartpole.parquet")
    out.unlink(missing_ok=True)
    print(record(EnvFacts.read("CartPole-v1"), mediocre_controller, out, episodes=150, seed=1000))
