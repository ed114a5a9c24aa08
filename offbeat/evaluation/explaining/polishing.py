"""Making a grown tree both truer and easier to read.

Each question in turn is asked anew, given what lies below it. A rounder number or a branch less is
taken if it costs less than chance would.
"""

from dataclasses import replace

import numpy as np

from offbeat.evaluation.explaining.rounding import round_numbers
from offbeat.evaluation.explaining.tree import Leaf, Leaves, Question, Split, Tree, losses_of

_NOISE = 1e-9
_ROUNDING = 0.25  # of what chance would cost
_TRIFLE = 0.001  # of the rows: a question that sets fewer right is not worth reading


def polished(tree: Tree, leaves: Leaves, rows: np.ndarray) -> Tree:
    for allowance in (0, 0, _ROUNDING):
        tree = _asked_anew(tree, leaves, rows, allowance)
        trifle = min(_TRIFLE * len(rows), losses_of(tree, leaves, rows).sum() / 10)
        tree = _pruned(tree, leaves, rows, trifle)
    return _turned(tree, rows)


def _chance(loss: float) -> float:
    """It is 0 for a tree that is exact, which therefore stays so."""
    return float(min(np.sqrt(loss), loss)) + _NOISE


def _pruned(tree: Tree, leaves: Leaves, rows: np.ndarray, trifle: float) -> Tree:
    """With its leaves fitted to the rows that now reach them."""
    if isinstance(tree, Leaf):
        return Leaf(leaves.fit(rows))
    yes, no = tree.parted(rows)
    if not (len(yes) and len(no)):
        return _pruned(tree.yes if len(yes) else tree.no, leaves, rows, trifle)
    below = (_pruned(t, leaves, r, trifle) for t, r in ((tree.yes, yes), (tree.no, no)))
    tree = Split(tree.question, *below)
    loss = losses_of(tree, leaves, rows).sum()
    for simpler in (Leaf(leaves.fit(rows)), tree.no, tree.yes):
        if losses_of(simpler, leaves, rows).sum() <= loss + max(_chance(loss), trifle):
            return simpler
    return tree


def _asked_anew(tree: Tree, leaves: Leaves, rows: np.ndarray, allowance: float) -> Tree:
    if isinstance(tree, Leaf) or not len(rows):
        return tree
    question = tree.question
    if_yes, if_no = losses_of(tree.yes, leaves, rows), losses_of(tree.no, leaves, rows)
    costs, values = if_yes - if_no, question.feature.values[rows]  # of answering yes
    is_known = ~np.isnan(values)
    if question.feature.words is not None:
        sums = np.bincount(values[is_known].astype(int), costs[is_known])
        better, worse = (np.flatnonzero(sign * sums > _NOISE).tolist() for sign in (-1, 1))
        question = replace(question, codes=question.codes.union(better).difference(worse))
    elif question.threshold is not None and is_known.any():
        loss = np.where(question.answers(rows), if_yes, if_no).sum()
        question = _moved(question, values[is_known], costs[is_known], allowance * _chance(loss))
    if abs(cost := costs[~is_known].sum()) > _NOISE:
        question = replace(question, missing=bool(cost < 0))
    yes, no = replace(tree, question=question).parted(rows)
    below = (_asked_anew(t, leaves, r, allowance) for t, r in ((tree.yes, yes), (tree.no, no)))
    return Split(question, *below)


def _moved(question: Question, values: np.ndarray, costs: np.ndarray, slack: float) -> Question:
    """To the roundest threshold that costs no more than `slack` above the best."""
    steps, step = np.unique(values, return_inverse=True)
    # What it costs to answer yes from each step on, and lastly for none.
    totals = np.append(np.cumsum(np.bincount(step, costs)[::-1])[::-1], 0)
    best = np.flatnonzero(totals <= totals.min() + _NOISE)
    at = best[np.abs(best - np.searchsorted(steps, question.threshold or 0, "right")).argmin()]
    middle = float(steps[max(at - 1, 0) : at + 1].mean())
    for pair in round_numbers(middle, np.abs(steps).max()):
        options = [(number, inclusive) for inclusive in (False, True) for number in pair]
        firsts = [np.searchsorted(steps, n, "left" if too else "right") for n, too in options]
        if totals[firsts].min() <= totals[at] + slack + _NOISE:
            threshold, inclusive = options[totals[firsts].round(6).argmin()]
            return replace(question, threshold=threshold, inclusive=inclusive)
    return question


def _turned(tree: Tree, rows: np.ndarray) -> Tree:
    """Each question names as few words as it can, and none that never reaches it."""
    if isinstance(tree, Leaf):
        return tree
    question, (yes, no) = tree.question, tree.parted(rows)
    if not (len(yes) and len(no)):
        return _turned(tree.yes if len(yes) else tree.no, rows)
    feature, sides = question.feature, [_turned(tree.yes, yes), _turned(tree.no, no)]
    named, others = (values[~np.isnan(values)] for values in map(feature.values.take, (yes, no)))
    missing = len(named) < len(yes)
    if feature.words is None:
        if len(named) and len(others):
            return Split(replace(question, missing=missing), *sides)
        return Split(Question(feature, missing=True), *(sides[::-1] if len(named) else sides))
    codes, rest = (frozenset(each.astype(int).tolist()) for each in (named, others))
    rare = len(feature.words)  # they can only be what is not named
    if rare in codes or (rare not in rest and (len(rest), len(no)) < (len(codes), len(yes))):
        return Split(Question(feature, codes=rest, missing=len(others) < len(no)), *sides[::-1])
    return Split(Question(feature, codes=codes, missing=missing), *sides)
