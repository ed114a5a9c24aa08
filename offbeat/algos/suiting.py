"""Defaults that follow from the log, for the algorithms that learn values.

The papers' defaults suit rewards of about 1 that come within some 100 steps. Rewards are divided by
their size in any case. These rules see to logs that depart from that in other ways.
"""

import math
from typing import Any

from offbeat.core.spec import DataSpec
from offbeat.core.traits import Traits

Suited = dict[str, Any]  # by a job's dotted keys

WAVES = "offbeat.algos.nets.encoders:Waves"
_SHORTEST, _LONGEST = 100, 1000  # steps that the discount looks ahead
_WANDERING = 20  # times as long as a good policy takes to reach a reward, at a guess
_FEW_NUMBERS, _MANY_ROWS, _NEARLY_ALL = 8, 100_000, 0.9


def for_rewards(traits: Traits) -> Suited:
    """A constant that is added to every reward changes no policy's rank unless episodes can end."""
    ends_matter = traits.terminates and not traits.is_one_step
    if ends_matter or not 0 < traits.reward_spread < abs(traits.reward_mean):
        return {}
    shift, scale = traits.reward_mean, traits.reward_spread
    return {"prelearner.reward_shift": shift, "prelearner.reward_scale": scale}


def for_values(traits: Traits, *, spans_steps: bool = False) -> Suited:
    """Far rewards need a longer discount, and targets that move fast enough to carry them back.

    Rare rewards also come in runs, which at a root mean square of 1 would add up to hundreds.
    `spans_steps` is for an algorithm whose targets may take the next few logged actions as its own.
    """
    suited = for_rewards(traits)
    if not traits.is_far_sighted:
        return suited
    # An episode that ends in its reward went there on purpose. Other logs come upon it by chance.
    steps = traits.wait if traits.ending_share > _NEARLY_ALL else traits.wait / _WANDERING
    ahead = min(max(steps, _SHORTEST), _LONGEST)
    size = math.hypot(traits.reward_spread, traits.reward_mean * (not suited))
    suited |= {"algo.gamma": round(1 - 1 / ahead, 4), "algo.tau": 0.03}
    suited["prelearner.reward_scale"] = (size or 1) * ahead / 10
    if spans_steps:
        suited["prelearner.n_step"] = round(ahead / 30)
    if traits.numbers <= _FEW_NUMBERS and traits.rows >= _MANY_ROWS:
        suited["algo.encoder"] = WAVES
    return suited


def for_td3(traits: Traits) -> tuple[Suited, float]:
    """With how many times looser the actor's tie to the log is to be.

    The tie is weighed against Q over its own size. When the reward is far off, one action changes
    that by a hundredth or so, and the usual tie leaves nothing but cloning. It can be loosened only
    if the log tries very different actions from step to step, so that Q knows them all.
    """
    suited = for_values(traits)
    if not traits.is_far_sighted:
        return suited, 1
    suited.pop("algo.encoder", None)  # an actor that follows Q's slope would follow the ripples
    suited["algo.tau"] = 0.1  # these targets move at every other update, and by a single step
    return suited, 60 if traits.is_jittery else 1


def for_penalised_td3(traits: Traits, spec: DataSpec, usual_penalty: float) -> Suited:
    """The more dimensions an action has, the fewer of its directions the log has tried."""
    suited, looser = for_td3(traits)
    if (penalty := usual_penalty * spec.actions.size / looser) != usual_penalty:
        suited["algo.actor_penalty"] = round(penalty, 6)
    return suited | ({"algo.critic_penalty": 0.0} if looser > 1 else {})
