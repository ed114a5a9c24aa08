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
from offbeat.algos.one_step.fitting.rewards import RewardModel
from offbeat.algos.one_step.fitting.rows import Log, Rows
from offbeat.algos.one_step.fitting.scores import Scored
from offbeat.algos.one_step.fitting.search import Search, Split, best_action, explained
from offbeat.algos.one_step.fitting.support import LoggingModel
from offbeat.algos.one_step.models.inputs import pairs
from offbeat.algos.one_step.models.rules import Rules
from offbeat.algos.one_step.settings import OneStep
from offbeat.core.spec import DataSpec

_PLACES, _CELLS = 2_000_000, 6_000_000  # that are scored, and that are searched
_MOST_COLUMNS = 24  # the search takes time as their square
_FEWEST_IN_A_LEAF = 5


@dataclass(frozen=True, kw_only=True)
class PolicyTree(OneStep):
    name = "tree"

    depth: int = setting(3, low=1, high=6)
    min_leaf: float = setting(0.02, high=0.5)  # the least share of the rows
    max_weight: float = setting(2.0)  # times the weight of an even choice
    caution: float = setting(1.0)  # the standard errors that a split has to gain

    def networks(self, spec: DataSpec) -> dict[str, nn.Module]:
        return {"actor": Rules(spec, self.depth)}

    def describe(self, nets: Networks, spec: DataSpec) -> str:
        return str(nets["actor"].text(spec))

    def fit(self, source: Source) -> Fit:
        log, rules = Log(source, self.folds), Rules(source.spec, self.depth)
        reward = RewardModel(log, self.models, self.hidden)
        logger = LoggingModel(log, self.min_support)
        layout = log.layout
        columns = 1 if layout.actions else len(layout.context_names + layout.item_names)
        rows = log.sample.within(min(_PLACES, _CELLS // columns))
        scored = Scored.of(rows, reward, logger, self.max_weight)
        table, values, noise = _problem(rows, scored)
        cuts = [_cuts(table[:, at], at, log) for at in range(table.shape[1])]
        worth = best_action if layout.actions else explained
        total = values[:, -1].sum()
        least = max(self.min_leaf, _FEWEST_IN_A_LEAF / len(values)) * total
        price = self.caution * (noise * total**0.5 if layout.actions else 10 * noise**2)

        def search(used: list[int]) -> Search:
            bins = np.stack([cuts[at].bins(table[:, at]) for at in used], 1)
            kinds = np.array([cuts[at].is_category for at in used])
            return Search(bins, kinds, values, worth, least, price)

        used = _promising(table, values, cuts)
        _write(rules, search(used).best(self.depth), 1, used, cuts)
        sums = np.zeros((len(rules.leaves), values.shape[1]))
        np.add.at(sums, rules.leaf_of(torch.from_numpy(table)).numpy(), values)
        means = sums[:, :-1] / sums[:, -1:].clip(1e-12)
        rules.holding(leaves=torch.tensor(means).float(), shares=torch.tensor(sums[:, -1] / total))
        return Fit({"actor": rules}, reward.metrics())


def _problem(rows: Rows, scored: Scored) -> tuple[np.ndarray, np.ndarray, float]:
    """What the tree sees, the weighted scores beside the weights, and the noise in a score."""
    mask, weight = rows.choices.mask, rows.weight.unsqueeze(1)
    # Nothing speaks for an unsupported action, so it counts as the worst that was seen.
    scores = torch.where(scored.supported, scored.scores, rows.reward.min()).double()
    usual = (scores * scored.supported).sum(1, keepdim=True) / scored.supported.sum(1, keepdim=True)
    scores = (scores - usual) * mask  # in place of a forbidden action comes a usual one
    noise = float((scored.scores - scored.predicted)[mask].square().mean().sqrt())
    if rows.choices.items is None:
        return rows.choices.context.numpy(), torch.cat([scores * weight, weight], 1).numpy(), noise
    values = torch.stack([scores * weight, weight.expand_as(scores)], 2)
    return pairs(rows.choices)[mask].numpy(), values[mask].numpy(), noise


def _cuts(values: np.ndarray, at: int, log: Log) -> Cuts:
    if at in log.layout.levels:
        return Cuts.of_category(values)
    if (scaler := log.source.scalers.obs) and at < len(scaler.shift):
        return Cuts.of_number(values, scaler.shift[at], scaler.scale[at])
    return Cuts.of_number(values)


def _promising(table: np.ndarray, values: np.ndarray, cuts: list[Cuts]) -> list[int]:
    """Of many columns, those whose best single split explains most of the scores."""
    if len(cuts) <= _MOST_COLUMNS:
        return list(range(len(cuts)))

    def spread(sums: np.ndarray) -> np.ndarray:
        return np.asarray(np.square(sums[..., :-1]).sum(-1) / sums[..., -1].clip(1e-12))

    bins = np.stack([each.bins(table[:, at]) for at, each in enumerate(cuts)], 1)
    kinds = np.array([each.is_category for each in cuts])
    gains = Search(bins, kinds, values, spread, 0.02 * values[:, -1].sum()).gains(
        np.arange(len(bins))
    )
    return sorted(np.argsort(-gains.max(1), kind="stable")[:_MOST_COLUMNS].tolist())


def _write(rules: Rules, split: Split | None, node: int, used: list[int], cuts: list[Cuts]) -> None:
    if split is None:
        return
    own = cuts[used[split.column]]
    rules.column[node] = used[split.column]
    rules.high[node], rules.shown[node] = float(own.edges[split.at]), float(own.shown[split.at])
    if own.is_category:
        rules.low[node] = rules.high[node] - 0.5
    _write(rules, split.left, 2 * node, used, cuts)
    _write(rules, split.right, 2 * node + 1, used, cuts)
