"""What the logging policy does: the chance of each logged action, and which others it tries.

A model of the logged action ranks the alternatives, but cannot tell "rarely" from "never". The log
can. Among alternatives that are tried at all, the inverse propensities of those that were taken add
up to their number. So the unsupported ones are the low end of the ranking where that sum is short.
"""

import logging

import torch
from torch import Tensor

from offbeat.algos.one_step.fitting.boosting import TreesFit
from offbeat.algos.one_step.fitting.descent import SmoothFit
from offbeat.algos.one_step.fitting.rows import Log, Rows
from offbeat.algos.one_step.models.blend import Blend, Support, against_even
from offbeat.algos.one_step.models.links import FORBIDDEN, LINKS, taken
from offbeat.algos.one_step.models.smooth import Linear, Network

logger = logging.getLogger(__name__)

_LINEAR_PENALTIES, _NETWORK_PENALTIES, _HIDDEN = (0.1, 10.0, 1000.0), (1.0,), (32,)
_FEW_ACTIONS = 100
_MOST_ROWS, _WIDTH, _PLACES, _CELLS = 30_000, 6, 150_000, 6_000_000  # to learn from
_SCORED_PLACES = 1_000_000
_SHORT, _BY_LUCK = 0.5, 2.5  # a sum is short if it misses this share by that many tries
_COVERED = 0.75  # the share that it has to reach for the alternatives to count as supported again
_NEVER = 1e-30
_ALWAYS = 0.5  # of an even share: an action that is this likely is supported
_UNLOGGED = 2.0  # how much more often an action has to be tried if its propensity is not known
_STANDARD_ERRORS, _SLACK = 4.0, 0.1
_FEWEST_TRIES = 50  # that can vouch for all rows, without propensities
_SHARES = (0.0, 0.25, 0.5, 0.75, 1.0, 1.25, 1.5)
_WORTH_A_PART = 2e-3  # of the log-likelihood of a row


class LoggingModel:
    def __init__(self, log: Log, min_support: float) -> None:
        rows, actions = log.sample, log.layout.actions
        self.is_logged = are_sound(rows)
        self._shift = torch.zeros(actions or 1)
        if actions:
            self._shift[torch.bincount(rows.action, minlength=actions) == 0] = FORBIDDEN
        rows = rows.take(slice(_MOST_ROWS)).thinned(_WIDTH)
        link, each_action = LINKS["choice"], 1 < actions <= _FEW_ACTIONS
        self._parts: dict[str, SmoothFit | TreesFit] = {
            "linear_choice": SmoothFit(Linear(link), log, rows, _LINEAR_PENALTIES),
            "network_choice": SmoothFit(Network(link), log, rows, _NETWORK_PENALTIES, _HIDDEN),
        }
        columns = len(log.layout.context_names) + len(log.layout.item_names)
        rows = rows.within(min(_PLACES, _CELLS // columns))
        self._parts["trees_choice"] = TreesFit(log, rows, each_action, is_choice=True)
        logits = torch.stack([part.held_out(rows) for part in self._parts.values()], -1)
        tried = torch.cartesian_prod(*[torch.tensor(_SHARES)] * len(self._parts))
        losses = torch.stack([-rows.mean(_log_chances(logits @ each, rows)) for each in tried])
        best = tried[(losses + _WORTH_A_PART * (tried > 0).sum(1)).argmin()].tolist()
        self._shares = {name: s for name, s in zip(self._parts, best, strict=True) if s}
        self._least = torch.zeros(actions or 1)
        if min_support:
            self._least = self._thresholds(log.sample.within(_SCORED_PLACES), min_support)

    def propensities(self, rows: Rows) -> Tensor:
        return rows.propensity if self.is_logged else _log_chances(self._logits(rows), rows).exp()

    def supported(self, rows: Rows) -> Tensor:
        mask = rows.choices.mask
        return mask & (against_even(self._logits(rows), mask) >= self._least)

    def shipped(self) -> Support:
        parts = {name: (share, self._parts[name].shipped()) for name, share in self._shares.items()}
        return Support().of(Blend().of(parts, self._shift), self._least)

    def _thresholds(self, rows: Rows, min_support: float) -> Tensor:
        """One for each action, or one for all candidates."""
        mask = rows.choices.mask
        chances, weight = against_even(self._logits(rows), mask), mask.sum(1) / min_support
        if self.is_logged:
            weight = weight.minimum(1 / rows.propensity)
        else:
            weight = (weight / _UNLOGGED).clamp(max=len(rows) / _FEWEST_TRIES)
        counts = torch.zeros(mask.shape).scatter(1, rows.action[:, None], weight[:, None])
        if rows.choices.items is not None:
            return threshold(chances[mask], counts[mask]).view(1)
        sides = zip(chances.T, counts.T, mask.T, strict=True)
        return torch.stack([threshold(own[is_on], count[is_on]) for own, count, is_on in sides])

    def _logits(self, rows: Rows) -> Tensor:
        total = torch.zeros(rows.choices.mask.shape) + self._shift
        for name, share in self._shares.items():
            total += share * self._parts[name].held_out(rows)
        return total


def threshold(chances: Tensor, counts: Tensor) -> Tensor:
    """The chance below which the alternatives' `counts` fall furthest short of their number."""
    levels, level = chances.clamp(max=_ALWAYS).unique(return_inverse=True)
    number, total = (
        torch.bincount(level, each)[levels < _ALWAYS].cumsum(0) for each in (None, counts.double())
    )
    one_try = counts.square().sum() / counts.sum().clamp(min=1)
    if not len(number) or (_SHORT * number - total).max() <= _BY_LUCK * one_try:
        return torch.tensor(_NEVER)
    edges = torch.cat([levels, torch.tensor([_ALWAYS])])
    return edges[int((_COVERED * number - total).argmax()) :][:2].mean()


def are_sound(rows: Rows) -> bool:
    """Whether every row has a propensity, and no action is taken more often than those allow."""
    is_usable = (rows.propensity > 0) & (rows.propensity <= 1 + 1e-6)
    if not is_usable.all():
        if not rows.propensity.isnan().all():
            logger.warning("Some rows have no usable propensity, so all propensities are fitted.")
        return False
    # Each of these has a mean of 1 at most, and of just 1 where nothing lacks support.
    tests = [1 / (rows.propensity * rows.choices.mask.sum(1))]
    if rows.choices.items is None:
        tests += [(rows.action == each) / rows.propensity for each in rows.action.unique()]
    if any(rows.mean(each) - _STANDARD_ERRORS * rows.error(each) > 1 + _SLACK for each in tests):
        logger.warning(
            "Some actions are taken more often than the logged propensities allow, so those are "
            "set aside and propensities are fitted. Check --column propensity=NAME."
        )
        return False
    return True


def _log_chances(logits: Tensor, rows: Rows) -> Tensor:
    return taken(logits.masked_fill(~rows.choices.mask, -torch.inf).log_softmax(1), rows.action)
