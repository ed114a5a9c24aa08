"""Reward regression: predict each action's reward, and take the best that the log supports."""

from dataclasses import dataclass

from torch import nn

from offbeat.algos.fitted import Fit, Source
from offbeat.algos.one_step.fitting.rewards import RewardModel
from offbeat.algos.one_step.fitting.rows import Log
from offbeat.algos.one_step.fitting.support import LoggingModel
from offbeat.algos.one_step.models.blend import Supported
from offbeat.algos.one_step.settings import OneStep
from offbeat.core.spec import DataSpec


@dataclass(frozen=True, kw_only=True)
class Regression(OneStep):
    name = "regression"
    scores_are_rewards = True

    def networks(self, spec: DataSpec) -> dict[str, nn.Module]:
        return {"actor": Supported(spec)}

    def fit(self, source: Source) -> Fit:
        log, actor = Log(source, self.folds), Supported(source.spec)
        reward = RewardModel(log, self.models, self.hidden)
        actor.reward = reward.shipped()
        if self.min_support:
            actor.support = LoggingModel(log, self.min_support).shipped()
        return Fit({"actor": actor}, reward.metrics())
