"""Worlds in which something besides the observation sways both the action and the reward."""

from dataclasses import replace

import numpy as np
from scipy.special import expit

from benchmarks.worlds.episodic import Episodic, State
from benchmarks.worlds.one_step import Cases, OneStep, coin
from benchmarks.worlds.parts import Columns, always, only


def claims_a_fair_coin(cases: Cases, columns: Columns) -> Columns:
    return columns | {"propensity": np.full(len(cases.x), 0.5)}


def names_the_branch(cases: Cases, columns: Columns) -> Columns:
    branch = 2 * (cases.hidden > 0) + cases.random.integers(2, size=len(cases.x))
    return columns | {"branch": np.array(["docks", "mill", "park", "spa"])[branch]}


def loses_bad_outcomes(cases: Cases, columns: Columns) -> Columns:
    """Action 1 crashes the page of many who dislike it, before their row is written."""
    is_bad = (columns["action"] == 1) & (columns["reward"] < 0)
    return only(columns, ~is_bad | (cases.random.random(len(is_bad)) < 0.45))


def keen_customers(state: State, action: np.ndarray) -> tuple[np.ndarray, bool]:
    state.wander()
    return 1.0 * (state.hidden > 0) - 0.2 * action, False


def fatigue(state: State, action: np.ndarray) -> tuple[np.ndarray, bool]:
    """Action 1 pays now, and lowers every later reward."""
    state.wander()
    return 1 + 0.5 * action - 0.14 * state.taken, False


# Action 1 only costs, but goes to those who pay anyway. Its odds are off by a factor of 3.5.
FAVOURITES = OneStep(
    lambda c, action: 1.6 * (c.hidden > 0) - 0.25 * action,
    coin(lambda c: np.where(c.hidden > 0, 0.78, 0.22)),
    always(1),
    has_propensities=False,
)
# The same, but what marks them out is observed. Only a wrong propensity can mislead.
TARGETED = OneStep(
    lambda c, action: 1.5 * c.x[:, 1] - 0.25 * action,
    coin(lambda c: expit(1.5 * c.x[:, 1])),
    always(1),
    has_propensities=False,
)

WORLDS = {
    "confounded": replace(FAVOURITES, shows_nothing=True),
    "overridden": replace(FAVOURITES, export=claims_a_fair_coin, shows_nothing=True),
    "confounded_true_propensities": replace(FAVOURITES, has_propensities=True),
    "confounder_left_out": replace(FAVOURITES, export=names_the_branch),
    "confounder_left_out_overridden": replace(
        FAVOURITES, export=lambda c, columns: claims_a_fair_coin(c, names_the_branch(c, columns))
    ),
    # Adjusting for the proxy removes too little of the bias to mend the sign.
    "noisy_proxy": replace(
        FAVOURITES, export=lambda c, columns: columns | {"rating": c.random.normal(c.hidden, 1.2)}
    ),
    "stale_propensities": replace(TARGETED, export=claims_a_fair_coin),
    "treatment_score": replace(
        TARGETED, export=lambda c, columns: columns | {"propensity_score": expit(1.5 * c.x[:, 1])}
    ),
    "missing_rows": OneStep(
        lambda c, action: -0.12 * action, policy=always(1), export=loses_bad_outcomes
    ),
    "hidden_state": Episodic(
        keen_customers,
        lambda state: np.where(state.hidden > 0, 0.8, 0.3),
        always(1),
        without=("propensity",),
    ),
    "delayed_harm": Episodic(fatigue, policy=always(1)),
}
