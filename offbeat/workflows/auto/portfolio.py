"""Which algorithms are worth trying on a log, the most cautious first.

A policy is the more cautious, the less it relies on values of actions that the log has not tried.
Fitted Q evaluation flatters those that stray far from the log, so none such is entered.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from offbeat.algos import ONE_STEP
from offbeat.algos.auto import Auto
from offbeat.core.spec import DataSpec
from offbeat.core.traits import Traits
from offbeat.training.config.job import Job
from offbeat.workflows.auto.habits import Habits

_DEEP, _WIDE = (128, 128, 128), (256, 256)
_FLOW: dict[str, Any] = {"name": "flowbc", "hidden": (256, 256, 256)}
_BRISK = {"tau": 0.02, "critic_lr": 1e-3}  # values have few updates in which to settle
_MOSTLY = 0.5  # of the rows
_SOME_VARIETY, _MUCH_VARIETY, _MANY_MODED = 0.01, 0.1, 0.15
_PERSISTENT = 0.5
_CHUNK, _CHUNKS_AN_EPISODE = 8, 5  # at the most, and at the least


@dataclass(frozen=True)
class Entry:
    algo: dict[str, Any]
    why: str
    passes: int  # through a network, in one update: one forwards and two backwards
    chunk: int = 1
    enough: float = math.inf  # updates, for one that has little to learn by them
    unless_suited: dict[str, Any] = field(default_factory=dict)  # more of the algorithm's settings


def portfolio(job: Job, spec: DataSpec, traits: Traits, habits: Habits | None) -> list[Entry]:
    if habits and (chunk := _chunk(job, traits, habits)) > 1:
        entries = _in_chunks(chunk, traits)
    elif _can_be_fitted(job, spec, traits) and learns_from_rewards(job, spec, traits):
        why = "Each decision stands alone, so it models the reward, by cross-validation."
        entries = [Entry({"name": "regression"}, why, passes=0)]
    else:
        entries = list(_step_by_step(job, spec, traits, habits))
    return entries if learns_from_rewards(job, spec, traits) else entries[:1]


def learns_from_rewards(job: Job, spec: DataSpec, traits: Traits) -> bool:
    """Rewards that never vary still teach something if episodes can end."""
    settings = job.prelearner
    if settings.module_use == "reward" or (
        spec.has_rewards and (settings.transforms or settings.subclass)
    ):
        return True
    can_end = traits.terminates and not traits.is_one_step and traits.reward_mean
    return spec.has_rewards and bool(traits.reward_spread or can_end)


def _can_be_fitted(job: Job, spec: DataSpec, traits: Traits) -> bool:
    is_table = not spec.observations.images or job.prelearner.module_use == "embed"
    needs_updates = job.learners or job.gpus_per_learner or job.profile or job.algo.encoder
    is_plain = (
        is_table and not needs_updates and job.prelearner.history == job.prelearner.chunk == 1
    )
    return traits.is_one_step and is_plain and spec.actions.kind in ONE_STEP["regression"].handles


def _chunk(job: Job, traits: Traits, habits: Habits) -> int:
    """Above 1 if the log steers smoothly by aims that it does not show, in a predictable world.

    A fixed rule gains nothing by chunks, and among a few jittery ones none is good at every step.
    """
    assert isinstance(job.algo, Auto)
    is_settled = not job.algo.chunks or job.prelearner.n_step or job.prelearner.chunk > 1
    has_aims = habits.persistence > _PERSISTENT or traits.is_far_sighted
    is_steered = has_aims and habits.variety > _SOME_VARIETY and not traits.is_jittery
    if is_settled or not is_steered or habits.chance > _MOSTLY:
        return 1
    return max(min(_CHUNK, int(traits.length / _CHUNKS_AN_EPISODE)), 1)


def _in_chunks(chunk: int, traits: Traits) -> list[Entry]:
    """Such a log never shows what comes of changing course at every step. A policy that does so
    averages the log's aims or stalls between them, and yet gets the higher estimate."""
    cloning = "The log keeps to courses that it does not show, so it clones whole chunks."
    choosing = "It takes the best of several chunks like the log's, which carry values far."
    draws = 12 if traits.is_far_sighted else 4  # where most are good, more only find Q's errors
    ifql = {"name": "ifql", "critic_hidden": _DEEP, "draws": draws, "flow_steps": 5}
    return [Entry(_FLOW, cloning, 3, chunk), Entry(_FLOW | ifql, choosing, 9, chunk)]


def _step_by_step(
    job: Job, spec: DataSpec, traits: Traits, habits: Habits | None
) -> Iterator[Entry]:
    kind, is_chunked = spec.actions.kind, job.prelearner.chunk > 1
    is_counted = kind == "discrete" and traits.repeated_share > _MOSTLY and not is_chunked
    if is_counted and learns_from_rewards(job, spec, traits):
        why = "Observations repeat, so it counts them, and clones the log where counts are low."
        yield Entry({"name": "spibb", "hidden": _DEEP[:2], "lr": 3e-3}, why, 3, enough=3000)
    else:
        if habits and habits.variety > _SOME_VARIETY and habits.many_moded > _MANY_MODED:
            yield Entry(_FLOW, "The log acts in several ways, which a flow does not average.", 3)
        yield Entry({"name": "bc", "hidden": _WIDE}, "It clones the log, without its noise.", 3)
    if kind in ("discrete", "candidates") and not is_chunked:
        why = "It learns the values of the choices, and marks down those that were seldom made."
        yield Entry({"name": "cql", "hidden": _DEEP}, why, 6, unless_suited=_BRISK)
    why = "It clones the log, and favours the actions that did better than others."
    # An amount is a weighted mean of noisy actions, and sharp weights leave few rows in that mean.
    beta = 1.0 if habits and not traits.is_far_sighted else 2.0
    own = {"relative_advantage": True, "beta": beta, "value_lr": 1e-3, "actor_lr": 1e-3}
    yield Entry({"name": "iql", "hidden": _DEEP}, why, 15, unless_suited=_BRISK | own)
    if habits and habits.variety > _MUCH_VARIETY and not traits.is_far_sighted:
        why = "The log tries varied actions, so it may follow the slope of their values."
        yield Entry({"name": "rebrac", "hidden": _DEEP}, why, 19, unless_suited=_BRISK)


def in_words(spec: DataSpec, traits: Traits, habits: Habits | None) -> list[str]:
    """What the rules went by."""
    shape = (
        "single decisions"
        if traits.is_one_step
        else f"episodes of about {traits.length:,.0f} steps"
    )
    said = [f"The log has {traits.rows:,} training rows, in {shape}. Actions are {spec.actions}."]
    if not spec.has_rewards:
        said.append("It has no rewards. If a column holds them, pass --column reward=NAME.")
    elif traits.is_far_sighted:
        said.append(f"Rewards are sparse: the next is {traits.wait:,.0f} steps away on average.")
    if traits.repeated_share > _MOSTLY:
        said.append(
            f"{traits.repeated_share:.0%} of the rows have an observation that recurs often."
        )
    if habits:
        said.append(
            f"Observations leave {habits.variety:.0%} of the actions' variance unexplained. "
            f"That part correlates by {habits.persistence:.2f} from step to step, and has several "
            f"modes in {habits.many_moded:.0%} of the rows."
        )
        if not (traits.is_one_step or spec.observations.images):
            said.append(
                f"Of a step's change in the observation, {habits.chance:.0%} looks like chance."
            )
    return said
