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
from offbeat.algos.one_step.models.inputs import pairs
from offbeat.algos.one_step.models.rules import Rules
from offbeat.algos.one_step.settings import OneStep
from offbeat.core.spec import DataSpec

_PLACES, _CELLS = 2_000_000, 6_000_000  # that are scored, and that are searched
_MOST_ACTIONS = 32
_LUCKY_GAIN = 10  # in variances: about what the best split of pure noise explains
_FEWEST_IN_A_LEAF = 5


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
        log, rules = Log(source, self.folds), self._blank(source.spec)
        reward = RewardModel(log, self.models, self.hidden)
        logger = LoggingModel(log, self.min_support)
        columns = 1 if log.layout.actions else len(log.layout.context_names + log.layout.item_names)
        rows = log.sample.within(min(_PLACES, _CELLS // columns))
        scored = Scored.of(rows, reward, logger, self.max_weight)
        table, values = _problem(rows, scored)

        total = values[:, -1].sum()
        least = max(self.min_leaf, _FEWEST_IN_A_LEAF / len(values)) * total
        noise = float((scored.scores - scored.predicted)[rows.choices.mask].square().mean().sqrt())
        cuts = {at: _cuts(table[:, at], at, log) for at in range(table.shape[1])}
        if log.layout.actions:
            kept = [*_shortlist(scored), -1]
            grow(
                rules, cuts, values[:, kept], best_action, least, self.caution * noise * total**0.5
            )
        else:
            grow(rules, cuts, values, explained, least, self.caution * _LUCKY_GAIN * noise**2)

        sums = np.zeros((len(rules.leaves), values.shape[1]))
        np.add.at(sums, rules.leaf_of(torch.from_numpy(table)).numpy(), values)
        means = torch.tensor(sums[:, :-1] / sums[:, -1:].clip(1e-12)).float()
        if log.layout.actions:
            means[:, np.setdiff1d(range(log.layout.actions), kept)] -= 2 * means.abs().max()
        rules.holding(leaves=means, shares=torch.tensor(sums[:, -1] / total).float())
        return Fit({"actor": rules}, reward.metrics())

    def _blank(self, spec: DataSpec) -> Rules:
        has_few = spec.actions.kind == "discrete" and spec.actions.size <= 2**3
        return Rules(spec, self.depth or (3 if has_few else 4))


def _problem(rows: Rows, scored: Scored) -> tuple[np.ndarray, np.ndarray]:
    """What the tree sees, and the weighted scores beside the weights."""
    mask, weight, supported = rows.choices.mask, rows.weight.unsqueeze(1), scored.supported
    # Nothing speaks for an unsupported action, so it counts as the worst that was seen.
    scores = torch.where(supported, scored.scores, rows.reward.min()).double()
    usual = (scores * supported).sum(1, keepdim=True) / supported.sum(1, keepdim=True)
    scores = (scores - usual) * mask * weight  # in place of a forbidden action comes a usual one
    if rows.choices.items is None:
        return rows.choices.context.numpy(), torch.cat([scores, weight], 1).numpy()
    values = torch.stack([scores, weight.expand_as(scores)], 2)
    return pairs(rows.choices)[mask].numpy(), values[mask].numpy()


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
