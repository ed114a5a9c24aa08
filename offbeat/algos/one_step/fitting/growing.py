"""From a table and its rows' scores to the splits of a `Rules`."""

from collections.abc import Mapping

import numpy as np

from offbeat.algos.one_step.fitting.binning import Cuts
from offbeat.algos.one_step.fitting.search import Search, Split, Worth
from offbeat.algos.one_step.models.rules import Rules

_MOST_COLUMNS = 24  # the search takes time as their square


def grow(
    rules: Rules,
    cuts: Mapping[int, Cuts],
    values: np.ndarray,
    worth: Worth,
    least: float,
    price: float,
) -> None:
    """Search among coarse bins, and then among fine ones around the splits that were found."""
    depth = len(rules.column).bit_length() - 1
    if len(cuts) > _MOST_COLUMNS:
        gains = _search(cuts, values, _spread, least).gains(np.arange(len(values))).max(1)
        kept = np.argsort(-gains, kind="stable")[:_MOST_COLUMNS]
        cuts = {at: each for n, (at, each) in enumerate(cuts.items()) if n in kept}
    if coarse := _search(cuts, values, worth, least, price).best(depth):
        places = {at: [s.at for s in coarse.all() if s.column == n] for n, at in enumerate(cuts)}
        cuts = {at: cuts[at].around(own) for at, own in places.items() if own}
        _write(rules, _search(cuts, values, worth, least, price).best(depth), 1, cuts)


def _search(
    cuts: Mapping[int, Cuts], values: np.ndarray, worth: Worth, least: float, price: float = 0
) -> Search:
    bins = np.stack([each.bins() for each in cuts.values()], 1)
    kinds = np.array([each.is_category for each in cuts.values()])
    return Search(bins, kinds, values, worth, least, price)


def _spread(sums: np.ndarray) -> np.ndarray:
    """It rises with any bearing of a column on the scores, even one that changes no choice."""
    return np.asarray(np.square(sums[..., :-1]).sum(-1) / sums[..., -1].clip(1e-12))


def _write(rules: Rules, split: Split | None, node: int, cuts: Mapping[int, Cuts]) -> None:
    if split is None:
        return
    rules.column[node] = column = list(cuts)[split.column]
    own = cuts[column]
    rules.high[node], rules.shown[node] = float(own.edges[split.at]), float(own.shown[split.at])
    if own.is_category:
        rules.low[node] = rules.high[node] - 0.5
    _write(rules, split.left, 2 * node, cuts)
    _write(rules, split.right, 2 * node + 1, cuts)
