"""What the logging policy does: its propensities, and which actions the log supports."""

from collections.abc import Iterator
from copy import deepcopy
from typing import Any

import numpy as np
import torch

from offbeat.algos.estimators.behaviour import Behaviour
from offbeat.algos.nets.distributions import Distribution
from offbeat.core.spaces import Continuous, choices_of
from offbeat.evaluation.candidates import Candidate, Uniform, log_unit_size
from offbeat.evaluation.evidence import Columns, Evidence
from offbeat.evaluation.fitting import ModelRows, batches, learner_and_stream, random_for
from offbeat.policy.policy import torch_generator
from offbeat.prelearners.episodes import Episodes

_UPDATES, _CHECK_PERIOD, _PATIENCE, _PROBE_ROWS = 1500, 100, 3, 8192
_RARE = 0.03  # of a discrete action's chance under a uniform policy
_RAREST_LOGGED = 0.01  # a continuous action is unsupported if rarer than all but this share


class BehaviourModel:
    """A row is judged by a copy that has not seen its episode. Overfitting ends the training."""

    def __init__(self, evidence: Evidence, history: int, seed: int) -> None:
        self.history, self._space = history, evidence.data.spec.actions
        rows = ModelRows(evidence, None, history)
        algorithm = Behaviour(gamma=evidence.yardstick.gamma)
        learner, stream = learner_and_stream(algorithm, evidence, rows, _UPDATES, seed)
        probe, scores, kept = stream.peek(_PROBE_ROWS), [], []
        for _ in range(_UPDATES // _CHECK_PERIOD):
            learner.update_from_iterator(stream, _CHECK_PERIOD)
            self._network = deepcopy(learner.networks["actor"])
            scores.append(self._log_prob(probe, "action").mean())
            kept.append(self._network)
            if len(scores) - 1 - np.argmax(scores) >= _PATIENCE:
                break
        learner.close()
        self._network = kept[np.argmax(scores)]
        if choices := choices_of(self._space):
            self._threshold = np.log(_RARE) - np.log([choice.size for choice in choices]).sum()
        else:
            self._threshold = np.quantile(self._log_prob(probe, "action"), _RAREST_LOGGED)

    def log_propensity(self, rows: Columns) -> np.ndarray:
        return self._log_prob(rows, "action") - log_unit_size(self._space)

    def is_unsupported(self, rows: Columns) -> np.ndarray:
        """Whether the log hardly ever takes the candidate's action at such an observation."""
        own = rows["own_action"]
        if isinstance(self._space, Continuous):
            return np.asarray(self._log_prob(rows, "own_action") < self._threshold)
        flat = own.reshape(len(own), -1)
        is_rare = self._log_prob(rows | {"own_action": own.clip(0)}, "own_action") < self._threshold
        return np.asarray(is_rare | (flat < 0).any(axis=1))

    def sample(self, rows: Columns, prefix: str, generator: torch.Generator) -> np.ndarray:
        drawn = torch.cat([each.sample(generator) for each, _ in self._policies(rows, prefix)])
        return (drawn.clamp(-1, 1) if isinstance(self._space, Continuous) else drawn).numpy()

    def _log_prob(self, rows: Columns, name: str) -> np.ndarray:
        found = [policy.log_prob(batch[name]) for policy, batch in self._policies(rows, "", name)]
        return torch.cat(found).double().numpy()

    def _policies(
        self, rows: Columns, prefix: str, *more: str
    ) -> Iterator[tuple[Distribution, Any]]:
        names = f"{prefix}obs", f"{prefix}clock", "fold"
        for batch in batches(rows, [*names, *more]):
            yield self._network(*(batch[name] for name in names)), batch


class ImitatedRows(ModelRows):
    """With the behaviour model as the candidate, whose value ought to be the logged return."""

    def __init__(self, evidence: Evidence, model: BehaviourModel) -> None:
        super().__init__(evidence, Uniform(evidence.data.spec), model.history)
        self._model = model

    def of_candidate(self, candidate: Candidate, raw: Episodes, scaled: Episodes) -> Columns:
        generator, rows = torch_generator(random_for(raw)), dict(scaled.columns)
        return {
            "own_action": self._model.sample(rows, "", generator),
            "next_action": self._model.sample(rows, "next_", generator),
        }
