"""Transforms that sum rewards along an episode."""

from dataclasses import dataclass, replace

import numpy as np

from offbeat.core.spaces import OBSERVATION_PARTS, parts_of
from offbeat.core.spec import DataSpec
from offbeat.errors import InputError
from offbeat.prelearners.episodes import Episodes, Tail
from offbeat.prelearners.transforms import Transform, refuse_after

_TAKEN_FROM_LAST_STEP = (*parts_of("next_obs"), "terminated", "next_action", "has_next_action")


@dataclass(frozen=True)
class NStep(Transform):
    """Make each row span up to `n` steps, stopping at its episode's end.

    `reward` becomes the discounted sum, `discount` the product, and `steps` the number spanned.
    """

    n: int

    def __post_init__(self) -> None:
        if self.n < 1:
            raise InputError(f"n_step must be at least 1, not {self.n}.")

    def __call__(self, episodes: Episodes, spec: DataSpec) -> Episodes:
        index = np.arange(len(episodes))
        last = np.minimum(index + self.n - 1, episodes.last_of(episodes.transition))
        reward, discount = episodes["reward"].astype(np.float64), episodes["discount"].copy()
        for ahead in range(1, int((last - index).max(initial=0)) + 1):
            reaches = (index + ahead <= last)[:-ahead]
            reward[:-ahead] += reaches * discount[:-ahead] * episodes["reward"][ahead:]
            discount[:-ahead] *= np.where(reaches, episodes["discount"][ahead:], 1)
        moved = {name: episodes[name][last] for name in _TAKEN_FROM_LAST_STEP if name in episodes}
        steps = (last - index + 1).astype(np.int32)
        return episodes.with_columns(reward=reward, discount=discount, steps=steps, **moved)


@dataclass(frozen=True)
class ReturnToGo(Transform):
    """Add `return_to_go`, the discounted rewards from each row to the end of its episode.

    `return_to_go + tail_discount * V(final_obs)` is the full return: `tail_discount` is 0 in an
    episode that terminates.
    """

    def __call__(self, episodes: Episodes, spec: DataSpec) -> Episodes:
        refuse_after(episodes, "steps", "ReturnToGo", "NStep")
        own = episodes.transition & ~episodes.overlap
        last = episodes.last_of(own)
        value, discount = discounted_sums(episodes["reward"], episodes["discount"], last)
        final = {
            f"final_{part}": episodes[f"next_{part}"].take(last, axis=0)
            for part in OBSERVATION_PARTS
            if f"next_{part}" in episodes
        }

        unfinished = episodes.unfinished
        if unfinished.any():
            if episodes.tail is None:
                raise InputError(
                    "Episodes this long need ReturnToGo in the pre-learner's list of transforms."
                )
            value[unfinished] += discount[unfinished] * episodes.tail.value
            discount[unfinished] *= episodes.tail.discount
            for name, row in (episodes.tail.final or {}).items():
                final[name][unfinished] = row

        head = None
        if own.any():
            first = int(own.argmax())
            rows = {name: values[first].copy() for name, values in final.items()}
            head = Tail(value[first], discount[first], None if unfinished[first] else rows)
        # Far from the end the product is denormal in float32, which slows arithmetic on it.
        discount[discount < 1e-20] = 0
        return replace(episodes, head=head).with_columns(
            return_to_go=value.astype(np.float32),
            tail_discount=discount.astype(np.float32),
            **final,
        )


def discounted_sums(
    reward: np.ndarray, discount: np.ndarray, last: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Each row's discounted sum up to row `last[row]`, and the product of those discounts.

    Every round doubles the rows that a sum covers. Nothing is divided by a power of gamma, so
    episodes of any length stay accurate.
    """
    value, product = reward.astype(np.float64), discount.astype(np.float64)
    remaining, covered = last - np.arange(len(last)), 1
    while covered <= remaining.max(initial=0):
        extends = remaining[:-covered] >= covered
        value[:-covered] += np.where(extends, product[:-covered] * value[covered:], 0)
        product[:-covered] *= np.where(extends, product[covered:], 1)
        covered *= 2
    return value, product
