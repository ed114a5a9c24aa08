"""What a log's lists of candidates show of how it chose, where it has no propensities."""

from collections.abc import Iterator

import numpy as np

from offbeat.core.offers import Offers, joined_keys
from offbeat.datasets.columns.keeping import FIRST_LISTED, KEPT
from offbeat.evaluation.arms import EVERY_ESTIMATOR, Arm
from offbeat.evaluation.checks.base import Check, share
from offbeat.evaluation.design.clustered import CLEAR, numbered, standard_errors_above_0

_MORE_OFTEN = 0.05  # of the rows
_LOG_THEM = "Log each choice's propensity, as serve --explore does."


def lists(arm: Arm) -> Iterator[Check]:
    if "candidates" not in arm.rows or arm.support.propensities.source != "fitted":
        return
    offers = Offers.of(arm.rows["candidates"])
    chances = arm.support.propensities.model.every_chance(arm.rows)
    yield from _order(arm, offers, chances)
    if (keys := joined_keys(offers.values)).any():
        yield from _never_chosen(arm, offers, chances, numbered(keys))


def _order(arm: Arm, offers: Offers, chances: np.ndarray) -> Iterator[Check]:
    """A ranker's order may hold all that it knew of the items, and the features none of it."""
    first = arm.evidence.side.get(KEPT + FIRST_LISTED)
    if first is None or not np.isfinite(first).all():
        return
    is_first, expected = arm.rows["action"] == first, chances[offers.firsts + first.astype(int)]
    excess = is_first - expected
    if excess.mean() > _MORE_OFTEN and standard_errors_above_0(excess, arm.rows["unit"]) > CLEAR:
        message = (
            f"The log chooses the first of its list in {share(is_first.mean())} of the rows, where "
            f"the features account for {share(expected.mean())}. If the lists were ranked before "
            "the choice, it went by something that the log leaves out."
        )
        advice = f"{_LOG_THEM} If the chosen one was only written first, pass --assume lists."
        yield Check("lists", "failed", message, advice, EVERY_ESTIMATOR)


def _never_chosen(
    arm: Arm, offers: Offers, chances: np.ndarray, items: np.ndarray
) -> Iterator[Check]:
    """In a long tail, no one item is listed often enough to show that it is blocked."""
    rows, count = arm.rows, items.max() + 1
    is_unchosen = np.bincount(items[offers.firsts + rows["action"]], minlength=count) == 0
    by_chance = np.exp(np.bincount(items, np.log1p(-chances.clip(max=1 - 1e-9))))
    wanted = (offers.firsts + rows["own_action"])[~rows["follows_log"]]
    picks = np.bincount(items[wanted], minlength=count)
    excess = picks @ (is_unchosen - by_chance)
    spread = np.sqrt(np.square(picks) @ (by_chance * (1 - by_chance)))
    if excess > max(CLEAR * spread, _MORE_OFTEN / 2 * len(offers)):
        found, usual = (float(picks @ each) / len(offers) for each in (is_unchosen, by_chance))
        message = (
            f"In {share(found)} of the rows the policy picks an item "
            f"that the log lists but never chooses, where chance accounts for "
            f"{share(usual)}. Some items were probably not on offer."
        )
        advice = f"List only the items that could be chosen. {_LOG_THEM}"
        yield Check("lists", "failed", message, advice, EVERY_ESTIMATOR)
