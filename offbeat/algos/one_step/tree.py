"""A shallow policy tree on doubly robust scores (Zhou, Athey and Wager 2018).

For a fixed set of actions it maximises the sum of the chosen actions' scores. For candidates it is
a tree of a context and a candidate, fitted to how far each one's score is above its row's mean.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import nn

from offbeat.algos.base import Networks, setting
from offbeat.algos.fitted import Fit, Source
from offbeat.algos.one_step.fitting.binning import Cuts
from offbeat.algos.one_step.fitting.growing import grow
from offbeat.algos.one_step.fitting.rewards import RewardModel
from offbeat.algos.one_step.fitting.rows import Log, Rows
from offbeat.algos.one_step.fitting.scores import Scored
from offbeat.algos.one_step.fitting.search import best_action, explained
from offbeat.algos.one_step.fitting.support import LoggingModel
from offbeat.algos.one_step.models.inputs import in_pieces, pairs
from offbeat.algos.one_step.models.links import taken
from offbeat.algos.one_step.models.rules import Rules
from offbeat.algos.one_step.settings import OneStep
from offbeat.core.spec import DataSpec

_PLACES, _CELLS = 2_000_000, 6_000_000  # that are scored, and that are searched
_MOST_ACTIONS = 32
_LUCKY_GAIN = 10  # in variances: about what the best split of pure noise explains
_FEWEST_IN_A_LEAF = 5
_ASTRAY = 0.1  # the share of rows with an unsupported choice from which a second tree is grown
_MENDED = 0.25  # that tree is kept if it leaves less than this much of them


@dataclass(frozen=True, kw_only=True)
class PolicyTree(OneStep):
    name = "tree"

    depth: int | None = setting(None, low=1, high=6)  # 3, or 4 for candidates or over 8 actions
    min_leaf: float = setting(0.02, high=0.5)  # the least share of the rows
    max_weight: float = setting(2.0)  # times the weight of an even choice
    caution: float = setting(1.0)  # the standard errors that a split has to gain

    def networks(self, spec: DataSpec) -> dict[str, nn.Module]:
        return {"actor": self._blank(spec)}

    def describe(self, nets: Networks, spec: DataSpec) -> str:
        return str(nets["actor"].text(spec))

    def fit(self, source: Source) -> Fit:
        log = Log(source, self.folds)
        reward = RewardModel(log, self.models, self.hidden)
        logger = LoggingModel(log, self.min_support)
        columns = 1 if log.layout.actions else len(log.layout.context_names + log.layout.item_names)
        rows = log.sample.within(min(_PLACES, _CELLS // columns))
        scored = Scored.of(rows, reward, logger, self.max_weight)
        # Nothing speaks for an unsupported action, so it counts as the worst that was seen.
        worst, best = float(rows.reward.min()), float(rows.reward.max())
        rules = self._grown(log, rows, scored, worst)
        if (astray := _unsupported(rules, rows, scored)) > _ASTRAY:
            # Where the worst reward is the usual one, as with clicks, that does not deter.
            wary = self._grown(log, rows, scored, worst - (best - worst or abs(worst) or 1))
            if _unsupported(wary, rows, scored) < astray * _MENDED:
                rules = wary
        return Fit({"actor": rules}, reward.metrics())

    def _grown(self, log: Log, rows: Rows, scored: Scored, if_unsupported: float) -> Rules:
        rules = self._blank(log.source.spec)
        table, values = _problem(rows, scored, if_unsupported)
        total = values[:, -1].sum()
        least = max(self.min_leaf, _FEWEST_IN_A_LEAF / len(values)) * total
        noise = float((scored.scores - scored.predicted)[rows.choices.mask].square().mean().sqrt())
        cuts = {at: _cuts(table[:, at], at, log) for at in range(table.shape[1])}
        if log.layout.actions:
            kept = _shortlist(scored)
            price = self.caution * noise * total**0.5
            grow(rules, cuts, values[:, [*kept, -1]], best_action, least, price)
        else:
            grow(rules, cuts, values, explained, least, self.caution * _LUCKY_GAIN * noise**2)

        sums = np.zeros((len(rules.leaves), values.shape[1]))
        np.add.at(sums, leaf := rules.leaf_of(torch.from_numpy(table)).numpy(), values)
        means = torch.tensor(sums[:, :-1] / sums[:, -1:].clip(1e-12)).float()
        if log.layout.actions:
            if not (mask := rows.choices.mask.numpy()[:, kept]).all():
                for at in np.unique(leaf):
                    own = leaf == at
                    means[at, kept] = _head_to_head(values[own][:, [*kept, -1]], mask[own])
            means[:, np.setdiff1d(range(log.layout.actions), kept)] -= 2 * means.abs().max()
        return rules.holding(leaves=means, shares=torch.tensor(sums[:, -1] / total).float())

    def _blank(self, spec: DataSpec) -> Rules:
        has_few = spec.actions.kind == "discrete" and spec.actions.size <= 2**3
        return Rules(spec, self.depth or (3 if has_few else 4))


def _problem(rows: Rows, scored: Scored, if_unsupported: float) -> tuple[np.ndarray, np.ndarray]:
    """What the tree sees, and the weighted scores beside the weights."""
    mask, weight, supported = rows.choices.mask, rows.weight.unsqueeze(1), scored.supported
    scores = torch.where(supported, scored.scores, if_unsupported).double()
    usual = (scores * supported).sum(1, keepdim=True) / supported.sum(1, keepdim=True)
    scores = (scores - usual) * mask * weight  # in place of a forbidden action comes a usual one
    if rows.choices.items is None:
        return rows.choices.context.numpy(), torch.cat([scores, weight], 1).numpy()
    values = torch.stack([scores, weight.expand_as(scores)], 2)
    return pairs(rows.choices)[mask].numpy(), values[mask].numpy()


def _unsupported(rules: Rules, rows: Rows, scored: Scored) -> float:
    """The share of the rows in which the tree's choice lacks support."""
    chosen = in_pieces(rules.logits, rows.choices).argmax(1)
    return float(rows.mean(~taken(scored.supported, chosen)))


def _head_to_head(values: np.ndarray, mask: np.ndarray) -> torch.Tensor:
    """A leaf's scores, whose differences fit those of actions that are allowed in the same row.

    By its sum, the best action would lose to a worse one that is allowed more often.
    """
    scores, weight, count = values[:, :-1], values[:, -1:], mask.sum(1, keepdims=True).clip(1)
    leads = (scores - scores.sum(1, keepdims=True) / count * mask).sum(0)
    meetings = np.diag((weight * mask).sum(0)) - (mask * weight / count).T @ mask
    found = np.linalg.solve(meetings + 1e-6 * np.eye(len(leads)), leads)  # with a mean of 0
    found[~mask.any(0)] = -2 * np.abs(found).max()  # nothing is known of those here
    return torch.tensor(found).float()


def _shortlist(scored: Scored) -> list[int]:
    """Of many actions, those that are most often predicted to be best."""
    best = scored.predicted.masked_fill(~scored.supported, -torch.inf).argmax(1)
    counts = torch.bincount(best, minlength=scored.predicted.shape[1])
    return sorted(counts.argsort(descending=True, stable=True)[:_MOST_ACTIONS].tolist())


def _cuts(values: np.ndarray, at: int, log: Log) -> Cuts:
    if at in log.layout.levels:
        return Cuts.of_category(values)
    if (scaler := log.source.scalers.obs) and at < len(scaler.shift):
        return Cuts.of_number(values, scaler.shift[at], scaler.scale[at])
    return Cuts.of_number(values)
