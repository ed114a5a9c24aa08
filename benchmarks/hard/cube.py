"""OGBench's cube-single-play, recorded here, with the rewards of its task 2."""

from pathlib import Path
from typing import Any

import gymnasium
import numpy as np

from benchmarks.hard.playing import Actor, played

EPISODES, STEPS, TESTS = 1000, 1001, 50
FLAGS = ("--column", "terminated=-masks", "--column", "truncated=terminals")
TASK = "cube-single-singletask-task2-v0"


def _make(name: str, **options: Any) -> gymnasium.Env:
    import ogbench  # noqa: F401  (it registers the environments)

    return gymnasium.make(name, **options)


def _episode(env: Any, oracle: Any, seed: int) -> dict[str, np.ndarray]:
    np.random.seed(seed)  # the oracle's noise
    obs, info = env.reset(seed=seed)
    oracle.reset(obs, info)
    steps = []
    for _ in range(STEPS):
        action = np.clip(oracle.select_action(obs, info), -1, 1)
        following, _, _, _, info = env.step(action)
        steps.append((obs, action, info["prev_qpos"]))
        if oracle.done:
            oracle.reset(*env.unwrapped.set_new_target(p_stack=0))
        obs = following
    seen, actions, positions = (np.array(each, np.float32) for each in zip(*steps, strict=True))
    return {
        "observations": seen[:-1],
        "actions": actions[:-1],
        "next_observations": seen[1:],
        "terminals": np.float32(np.arange(1, STEPS) == STEPS - 1),
        "qpos": positions[:-1],
    }


def record(path: Path) -> None:
    """The arrays that OGBench gives for the task. It takes some 30 minutes of one core."""
    from ogbench.manipspace.oracles.plan.cube_plan import CubePlanOracle
    from ogbench.relabel_utils import relabel_dataset

    options = {"terminate_at_goal": False, "mode": "data_collection", "max_episode_steps": STEPS}
    env = _make("cube-single-v0", **options)
    oracle = CubePlanOracle(env=env, noise=0.1, noise_smoothing=0.5)
    episodes = [_episode(env, oracle, seed) for seed in range(EPISODES)]
    arrays = {name: np.concatenate([each[name] for each in episodes]) for name in episodes[0]}
    relabel_dataset(TASK, _make(TASK), arrays)
    del arrays["qpos"]
    np.savez(path, **arrays)


def score(actor: Actor) -> float:
    """The share of the episodes that end in success."""
    episodes = played(lambda: _make(TASK), actor, TESTS)
    return float(np.mean([each.info["success"] for each in episodes]))
