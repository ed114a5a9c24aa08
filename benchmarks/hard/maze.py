"""D4RL's maze2d-medium, recorded here: a ball wanders, and the task is to reach one cell."""

from collections import deque
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np

from benchmarks.hard.playing import Actor, played

ROWS, HORIZON, TESTS = 1_000_000, 600, 50
GOAL, RANDOM_RETURN, CONTROLLER_RETURN = np.array([2.5, -2.5]), 13.13, 277.39

Cell = tuple[int, int]


class Maze(gymnasium.Wrapper):
    """It shows the ball alone, and pays 1 near the fixed goal."""

    def __init__(self, steps: int = HORIZON) -> None:
        import gymnasium_robotics  # noqa: F401  (it registers the environments)

        options = {"continuing_task": True, "reset_target": False, "max_episode_steps": steps}
        super().__init__(gymnasium.make("PointMaze_Medium-v3", **options))
        self.observation_space = self.env.observation_space["observation"]

    def reset(self, **options: Any) -> Any:
        obs, info = self.env.reset(**options)
        return obs["observation"], info

    def step(self, action: np.ndarray) -> Any:
        obs, _, _, truncated, info = self.env.step(action)
        ball = obs["observation"]
        return ball, float(np.hypot(*(ball[:2] - GOAL)) <= 0.5), False, truncated, info


def _route(free: list[Cell], start: Cell, end: Cell) -> list[Cell]:
    """A shortest path of cells, without its first unless that is its last too."""
    towards, waiting = {end: end}, deque([end])
    while waiting:
        row, column = cell = waiting.popleft()
        for near in ((row + 1, column), (row - 1, column), (row, column + 1), (row, column - 1)):
            if near in free and near not in towards:
                towards[near] = cell
                waiting.append(near)
    route = [towards[start]]
    while route[-1] != end:
        route.append(towards[route[-1]])
    return route


def record(path: Path) -> None:
    """One unbroken walk between random cells, under D4RL's names."""
    env, random, steps = Maze(2 * ROWS), np.random.default_rng(0), []
    walls = np.array(env.unwrapped.maze.maze_map) == 1
    free = [(int(row), int(column)) for row, column in np.argwhere(~walls)]
    obs, _ = env.reset(seed=0)
    while len(steps) < ROWS:
        here = round(3.5 - obs[1]), round(obs[0] + 3.5)
        rows, columns = np.array(_route(free, here, free[random.integers(len(free))])).T
        waypoints = np.column_stack([columns - 3.5, 3.5 - rows])
        waypoints[:-1] += random.uniform(-0.2, 0.2, waypoints[:-1].shape)
        for _ in range(HORIZON):
            push = np.clip(10 * (waypoints[0] - obs[:2]) - obs[2:], -1, 1)
            action = np.clip(push + random.normal(0, 0.5, 2), -1, 1)
            following, reward, *_ = env.step(action)
            if np.hypot(*(waypoints[0] - following[:2])) <= 0.1:
                waypoints = waypoints[1:]
            steps.append((obs, action, reward, following, 0, len(steps) == ROWS - 1))
            obs = following
            if not len(waypoints):
                break
    names = ("observations", "actions", "rewards", "next_observations", "terminals", "timeouts")
    arrays = (np.array(each, np.float32) for each in zip(*steps[:ROWS], strict=True))
    np.savez(path, **dict(zip(names, arrays, strict=True)))


def score(actor: Actor) -> float:
    mean = np.mean([sum(each.rewards) for each in played(Maze, actor, TESTS)])
    return float(100 * (mean - RANDOM_RETURN) / (CONTROLLER_RETURN - RANDOM_RETURN))
