"""Worlds in which action 1 wins over a few steps and loses over a whole episode."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
from scipy.special import expit

from benchmarks.worlds.episodic import Episodic, State
from benchmarks.worlds.parts import DAY, Columns, always, only, timestamps


def pushy(state: State, action: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Action 1 earns more today, and drives customers away."""
    return 1 + 0.4 * action, state.happens(np.where(action, 0.16, 0.01))


def discount(state: State, action: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Action 1 sells sooner, at half the price."""
    is_sold = state.happens(np.where(action, 0.3, 0.07))
    return is_sold * (1 - 0.5 * action), is_sold


def annoying(state: State, action: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Leaving depends on the observed annoyance alone, which action 1 raises for later."""
    has_left = state.happens(0.5 * expit(3 * (state.x[:, 0] - 2)))
    state.x[:, 0] = 0.8 * state.x[:, 0] + 0.65 * action
    return 1 + 0.2 * action, has_left


def window(days: int, limit: int = 12) -> Callable[[np.random.Generator, Columns], Columns]:
    """Only so many days are exported, which cuts episodes at both ends."""

    def export(random: np.random.Generator, columns: Columns) -> Columns:
        episode = columns["episode_id"]
        day = random.integers(1 - limit, days, episode.max() + 1)[episode] + columns["step"]
        return only(columns | {"timestamp": timestamps(DAY * day)}, (day >= 0) & (day < days))

    return export


PUSHY = Episodic(pushy, policy=always(1))

WORLDS = {
    "window": replace(PUSHY, episodes=3_000, export=window(18)),
    "window_shorter_than_limit": replace(PUSHY, episodes=6_000, export=window(4)),
    "window_sale": Episodic(discount, policy=always(1), episodes=5_000, noise=0, export=window(18)),
    "churn_unflagged": replace(PUSHY, without=("terminated",)),
    "churn_declared": replace(
        PUSHY, without=("terminated",), more_flags=("--episode-end", "terminated")
    ),
    "churn_by_state": Episodic(annoying, policy=always(1), without=("terminated",)),
}
