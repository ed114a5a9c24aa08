"""Worlds with a clear gain and nothing amiss, most with something at which a check may cry wolf."""

from dataclasses import replace

import numpy as np
from scipy.special import expit, softmax

from benchmarks.worlds.drift import dated
from benchmarks.worlds.ends import annoying, pushy
from benchmarks.worlds.episodic import Episodic
from benchmarks.worlds.one_step import Cases, Clustered, OneStep, choice, coin, dose
from benchmarks.worlds.parts import Columns, Fixed, above, always, only

ITEMS = 20


def helps_half(cases: Cases, action: np.ndarray) -> np.ndarray:
    return 0.6 * cases.x[:, 1] + 0.5 * np.tanh(3 * cases.x[:, 0]) * action


def with_clutter(cases: Cases, columns: Columns) -> Columns:
    """One of these predicts the reward, one copies a feature, and none sways the action."""
    random, count = cases.random, len(cases.x)
    return dated(cases, columns) | {
        "request_id": np.char.mod("r%07d", random.permutation(count)),
        "row_number": np.arange(count),
        "browser": random.choice(["edge", "firefox", "safari"], count),
        "server_id": random.integers(6, size=count),
        "past_spend": cases.hidden,
        "age": (40 + 12 * cases.x[:, 1]).round(),
    }


def with_results(cases: Cases, columns: Columns) -> Columns:
    """They predict both the action and the reward, since they follow from them."""
    action, reward = columns["action"], columns["reward"]
    return columns | {
        "seconds_on_page": cases.random.normal(30 + 8 * action + 5 * reward, 4),
        "variant": np.array(["old", "new"])[action],
    }


def as_clicks(cases: Cases, columns: Columns) -> Columns:
    return columns | {"reward": 1.0 * (cases.random.random(len(cases.x)) < columns["reward"])}


def as_revenue(cases: Cases, columns: Columns) -> Columns:
    """One in five buys, and the largest orders are some thirty times the usual one."""
    count = len(cases.x)
    luck = 5 * (cases.random.random(count) < 0.2) * cases.random.lognormal(-0.5, 1, count)
    return columns | {"reward": columns["reward"] * luck}


def censored(random: np.random.Generator, columns: Columns) -> Columns:
    """The record of three episodes in ten stops at a random step."""
    episode = columns["episode_id"]
    count, longest = episode.max() + 1, columns["step"].max() + 1
    length = np.where(random.random(count) < 0.3, random.integers(2, longest, count), longest)
    return only(columns, columns["step"] < length[episode])


def best_item(obs: np.ndarray) -> np.ndarray:
    return np.floor(4 * obs[:, 0] + 10).clip(0, ITEMS - 1).astype(int)


PLAIN = OneStep(helps_half, policy=above(0))
SWAYED = replace(PLAIN, logger=coin(lambda c: 0.05 + 0.9 * expit(1.5 * c.x[:, 1] + c.x[:, 2])))
USERS = Clustered(
    lambda c, action: helps_half(c, action) + 0.5 * c.hidden, policy=above(0), units=1_000
)

WORLDS = {
    "control": replace(PLAIN, policy=None),
    "control_small_effect": OneStep(
        lambda c, action: 0.15 * action, policy=always(1), has_propensities=False
    ),
    "control_clutter": replace(
        SWAYED,
        payoff=lambda c, action: helps_half(c, action) + 0.5 * c.hidden,
        has_propensities=False,
        export=with_clutter,
    ),
    "control_results_logged": replace(PLAIN, export=with_results),
    "control_users": replace(USERS, policy=None),
    "control_users_sticky": replace(USERS, shared=("x", "hidden", "draw")),
    "control_swayed": SWAYED,
    "control_swayed_no_propensities": replace(SWAYED, has_propensities=False),
    "control_two_loggers": replace(
        PLAIN,
        logger=coin(lambda c: np.where(c.when < 0.5, 0.15, expit(1 + c.x[:, 1]))),
        export=lambda c, columns: columns | {"model": np.where(c.when < 0.5, "v1", "v2")},
    ),
    "control_growing_business": replace(
        PLAIN, payoff=lambda c, action: 2 * c.era + helps_half(c, action), export=dated
    ),
    "control_many_actions": OneStep(
        lambda c, action: np.exp(-np.abs(action - best_item(c.x)) / 2),
        choice(lambda c: softmax(np.outer(c.x[:, 1], np.linspace(-0.7, 0.7, ITEMS)), axis=1)),
        Fixed(f"rule:least(greatest(floor(4 * obs_0 + 10), 0), {ITEMS - 1})::INTEGER", best_item),
        rows=12_000,
    ),
    "control_noiseless": replace(PLAIN, noise=0),
    "control_rare_clicks": OneStep(
        lambda c, action: 0.005 + 0.007 * action,
        policy=always(1),
        rows=30_000,
        noise=0,
        export=as_clicks,
    ),
    "control_skewed_revenue": OneStep(
        lambda c, action: 8.0 + 4 * action,
        policy=always(1),
        rows=20_000,
        noise=0,
        export=as_revenue,
    ),
    "control_continuous": OneStep(
        lambda c, action: -2 * (action - 0.5 * np.tanh(c.x[:, 0])) ** 2,
        dose(lambda c: 0, 0.5),
        noise=0.5,
        has_propensities=False,
        algo="iql",
    ),
    "control_episodes": Episodic(pushy),
    "control_episodes_no_propensities": Episodic(
        annoying,
        lambda state: 0.6 + 0.3 * np.tanh(state.x[:, 1]),
        always(0),
        without=("propensity",),
    ),
    "control_random_censoring": Episodic(pushy, policy=always(0), export=censored),
}
