"""Worlds in which the policy does what the log never tried, and the log's trend does not hold."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from benchmarks.worlds.episodic import Episodic, State
from benchmarks.worlds.one_step import Cases, OneStep, choice, coin, dose
from benchmarks.worlds.parts import Fixed, above, always, one_where

Score = Callable[[np.ndarray], np.ndarray]


def rule_payoff(is_due: np.ndarray, action: np.ndarray) -> np.ndarray:
    """Those who are due action 1 pay more whatever is done, and any departure costs."""
    return 1.5 * is_due - 0.8 * (action != is_due)


def ruled(score: Score, policy: Fixed | None, features: int = 4) -> OneStep:
    """Action 1 is logged exactly where the score is above 0."""
    return OneStep(
        lambda c, action: rule_payoff(score(c.x) > 0, action),
        coin(lambda c: score(c.x) > 0),
        policy,
        features=features,
        noise=0.5,
        has_propensities=False,
    )


def loosened_sum(features: int, threshold: float) -> OneStep:
    total = " + ".join(f"obs_{n}" for n in range(features))
    policy = one_where(f"{total} > {threshold}", lambda obs: obs.sum(1) > threshold)
    return ruled(lambda x: x.sum(1), policy, features)


def ruled_step(state: State, action: np.ndarray) -> tuple[np.ndarray, bool]:
    reward = rule_payoff(state.x[:, 0] > 0.3, action)
    state.wander()
    return reward, False


def in_stock(cases: Cases) -> np.ndarray:
    return cases.hidden > -0.5


THRESHOLD = ruled(lambda x: x[:, 0] - 0.3, above(0.15))

WORLDS = {
    "rule": THRESHOLD,
    "rule_true_propensities": replace(THRESHOLD, has_propensities=True),
    "rule_learned": replace(THRESHOLD, policy=None, algo="cql"),
    "rule_oblique": loosened_sum(2, -0.2),
    "rule_of_many_features": loosened_sum(12, -0.6),
    # The frail, 7% of all, are never given action 1. It helps the others a little.
    "rule_in_part": OneStep(
        lambda c, action: action * np.where(c.x[:, 2] > 1.5, -4, 0.3),
        coin(lambda c: 0.5 * (c.x[:, 2] <= 1.5)),
        always(1),
        has_propensities=False,
    ),
    "rule_continuous": OneStep(
        lambda c, action: c.x[:, 0] - 3 * np.abs(action - 0.4 * c.x[:, 0]),
        dose(lambda c: 0.4 * c.x[:, 0], 0),
        Fixed("rule:0.4 * obs_0 + 0.1", lambda obs: 0.4 * obs[:, 0] + 0.1),
        noise=0.5,
        has_propensities=False,
    ),
    "rule_episodes": Episodic(
        ruled_step, lambda state: state.x[:, 0] > 0.3, above(0.15), without=("propensity",)
    ),
    # Action 2 is the best, but is only tried while in stock. Promising it otherwise costs.
    "not_on_offer": OneStep(
        lambda c, action: (action == 2) * np.where(in_stock(c), 0.6, -1.6),
        choice(lambda c: np.where(in_stock(c)[:, None], [1 / 3] * 3, [0.5, 0.5, 0])),
        always(2),
        export=lambda c, columns: columns | {"in_stock": in_stock(c)},
    ),
}
