"""The model of the reward: linear, neural and boosted parts, blended by cross-validation."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from offbeat.algos.one_step.fitting.boosting import TreesFit
from offbeat.algos.one_step.fitting.descent import SmoothFit
from offbeat.algos.one_step.fitting.rows import Log, Rows
from offbeat.algos.one_step.models.blend import Blend
from offbeat.algos.one_step.models.links import LINKS, Link, taken
from offbeat.algos.one_step.models.smooth import Linear, Network

MODELS = ("linear", "network", "trees")
_LINEAR_PENALTIES = (0.1, 1.0, 10.0, 100.0, 1000.0)
_NETWORK_PENALTIES = (0.3, 3.0, 15.0)
_OFTEN = 0.2  # the share of zeros from which a reward is taken in two parts
_FEW_ACTIONS = 16
_LEAST_SHARE = 0.1  # a part with less is not worth its time in acting


class RewardModel:
    def __init__(self, log: Log, models: tuple[str, ...], hidden: tuple[int, ...]) -> None:
        self._log = log
        links, self._shift, self._scale = _links_for(log.sample, log.layout.actions)
        rows = self._prepared(log.sample)
        self._mean = float(rows.mean(rows.target))
        parts: dict[str, SmoothFit | TreesFit] = {}
        for link in links:
            if "linear" in models:
                parts[f"linear_{link.name}"] = SmoothFit(Linear(link), log, rows, _LINEAR_PENALTIES)
            if "network" in models:
                fit = SmoothFit(Network(link), log, rows, _NETWORK_PENALTIES, hidden)
                parts[f"network_{link.name}"] = fit
        if "trees" in models:
            parts["trees_shared"] = TreesFit(log, self._centred(rows), each_action=False)
            if 1 < log.layout.actions <= _FEW_ACTIONS:
                parts["trees_each"] = TreesFit(log, self._centred(rows), each_action=True)
        self._parts = parts
        self._settle_shares(rows)
        if not log.is_whole:
            self._absorb_all()
            self._settle_shares(rows)

    def held_out(self, rows: Rows) -> Tensor:
        """(rows, places) in the log's units, each row by models that did not see it."""
        total = sum(share * self._part(name, rows) for name, share in self.shares.items())
        return torch.as_tensor(total * self._scale + self._shift)

    def shipped(self) -> Blend:
        parts = {n: (s * self._scale, self._parts[n].shipped()) for n, s in self.shares.items()}
        of_trees = sum(share for name, share in self.shares.items() if name.startswith("trees"))
        return Blend().of(parts, torch.tensor([self._shift + of_trees * self._mean * self._scale]))

    def metrics(self) -> dict[str, float]:
        found = {"reward_loss": self._loss * self._scale**2}
        for kind in MODELS:
            own = (share for name, share in self.shares.items() if name.startswith(kind))
            found[f"share_of_{kind}"] = sum(own, 0.0)
        return found

    def _prepared(self, rows: Rows) -> Rows:
        return replace(rows.thinned(1), target=(rows.reward - self._shift) / self._scale)

    def _centred(self, rows: Rows) -> Rows:
        return replace(rows, target=rows.target - self._mean)

    def _part(self, name: str, rows: Rows) -> Tensor:
        return self._parts[name].held_out(rows) + self._mean * name.startswith("trees")

    def _settle_shares(self, rows: Rows) -> None:
        misses = {}
        for name in self._parts:
            seen = rows.at_action() if name == "trees_shared" else rows
            misses[name] = taken(self._part(name, seen), seen.action) - rows.target
        self.shares = best_shares(misses, rows.weight)
        self._parts = {name: self._parts[name] for name in self.shares}
        blended = torch.stack([share * misses[name] for name, share in self.shares.items()]).sum(0)
        self._loss = float(rows.mean(blended.square()))

    def _absorb_all(self) -> None:
        done = 0.0
        for piece in self._log.pieces():
            span = done, (done := min(done + len(piece) / self._log.source.rows, 1))
            rows = self._prepared(piece)
            for name, part in self._parts.items():
                part.absorb(self._centred(rows) if name.startswith("trees") else rows, span)


def best_shares(misses: dict[str, Tensor], weight: Tensor) -> dict[str, float]:
    """The shares that add up to 1 and leave the least squared error. Small ones are dropped."""
    from scipy.optimize import nnls

    names = list(misses)
    while True:
        columns = (
            torch.stack([misses[name] for name in names], 1) * weight.sqrt()[:, None]
        ).double()
        columns /= columns.norm(dim=0).min().clamp(min=1e-12)
        # With a last row that asks for a sum of 1, the solution is a multiple of the one sought.
        system = np.vstack([columns.numpy(), np.ones(len(names))])
        shares = nnls(system, np.append(np.zeros(len(columns)), 1))[0]
        shares /= shares.sum()
        if shares.min() >= _LEAST_SHARE:
            return dict(zip(names, shares.tolist(), strict=True))
        del names[shares.argmin()]


def _links_for(rows: Rows, actions: int) -> tuple[list[Link], float, float]:
    """The links that suit these rewards, and the shift and the scale that those expect."""
    values, mean = rows.reward.unique().tolist(), float(rows.mean(rows.reward))
    if len(values) == 2:
        could_be_one = actions > 1 and 2 * actions * (mean - values[0]) >= values[1] - values[0]
        links = [LINKS["chance"], *[LINKS["contest"]] * could_be_one]
        return links, values[0], values[1] - values[0]
    spread = float(rows.mean((rows.reward - mean).square()).sqrt()) or 1.0
    if len(values) > 2 and (rows.reward == 0).float().mean() >= _OFTEN:
        return [LINKS["hurdle"]], 0.0, spread
    return [LINKS["plain"]], mean, spread
