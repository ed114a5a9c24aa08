"""Doubly robust policy learning with cross-fitting (Dudik et al. 2011; Athey and Wager 2021).

The policy is a softmax of the predicted reward plus a correction, which is trained to maximise the
mean doubly robust score. Those scores are noisy, so the correction is kept only if it gains on rows
that it did not see.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from offbeat.algos.base import setting
from offbeat.algos.fitted import Fit, Source
from offbeat.algos.one_step.fitting.descent import SmoothFit
from offbeat.algos.one_step.fitting.rewards import RewardModel
from offbeat.algos.one_step.fitting.rows import Log, Rows
from offbeat.algos.one_step.fitting.scores import Scored
from offbeat.algos.one_step.fitting.support import LoggingModel
from offbeat.algos.one_step.models.blend import Blend, Supported
from offbeat.algos.one_step.models.links import FORBIDDEN, Link, taken
from offbeat.algos.one_step.models.smooth import Linear, Network
from offbeat.algos.one_step.settings import OneStep
from offbeat.core.spec import DataSpec

_PLACES = 2_000_000  # that are scored
_LINEAR_PENALTIES, _NETWORK_PENALTIES, _HIDDEN = (10.0, 300.0, 10_000.0), (0.3, 3.0), (32, 16)


class Objective(Link):
    """Minus the policy's mean score and its entropy. Both count in units of the temperature.

    With the entropy, the best correction is the prediction's error, and so 0 if there is none.
    """

    def loss(self, out: Tensor, mask: Tensor, start: Tensor, action: Tensor, y: Tensor) -> Tensor:
        predicted, scores = y.unbind(-1)
        logs = (predicted + out[..., 0]).masked_fill(~mask, FORBIDDEN).log_softmax(-1)
        return -(logs.exp() * (scores - logs)).sum(-1)


@dataclass(frozen=True, kw_only=True)
class DoublyRobust(OneStep):
    name = "dr"

    max_weight: float = setting(10.0)  # times the weight of an even choice
    caution: float = setting(2.0)  # the standard errors that a correction has to gain by

    def networks(self, spec: DataSpec) -> dict[str, nn.Module]:
        return {"actor": Supported(spec)}

    def fit(self, source: Source) -> Fit:
        log, actor = Log(source, self.folds), Supported(source.spec)
        reward = RewardModel(log, self.models, self.hidden)
        logger = LoggingModel(log, self.min_support)
        actor.reward, actor.support = reward.shipped(), logger.shipped()
        rows = log.sample.within(_PLACES)
        scored = Scored.of(rows, reward, logger, self.max_weight)
        actor.correction, gain = self.correction(log, rows, scored)
        return Fit({"actor": actor}, reward.metrics() | {"gain_of_correction": gain})

    def correction(self, log: Log, rows: Rows, scored: Scored) -> tuple[Blend, float]:
        """The best correction, and what it adds to the mean score of held-out rows."""
        misses = rows.reward - taken(scored.predicted, rows.action)
        temperature = float(rows.mean(misses.square()).sqrt()) or 1.0
        level = taken(scored.predicted, rows.action).view(-1, 1, 1)  # it moves no choice
        target = (torch.stack([scored.predicted, scored.scores], -1) - level) / temperature
        rows = replace(rows, choices=rows.choices._replace(mask=scored.supported), target=target)

        def earned(correction: Tensor | float) -> Tensor:
            logits = (scored.predicted + correction).masked_fill(~scored.supported, -torch.inf)
            return taken(scored.scores, logits.argmax(1))

        fits = {
            "linear_plain": SmoothFit(Linear(Objective()), log, rows, _LINEAR_PENALTIES),
            "network_plain": SmoothFit(
                Network(Objective()), log, rows, _NETWORK_PENALTIES, _HIDDEN
            ),
        }
        gains = {n: earned(temperature * fit.held_out(rows)) - earned(0) for n, fit in fits.items()}
        sure = {n: float(rows.mean(g) - self.caution * rows.error(g)) for n, g in gains.items()}
        if sure[best := max(sure, key=sure.__getitem__)] <= 0:
            return Blend(), 0.0
        kept = Blend().of({best: (temperature, fits[best].shipped())}, torch.zeros(1))
        return kept, float(rows.mean(gains[best]))
