"""Fitting the estimators' models: the rows that they take, and the model of the logging policy."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from copy import deepcopy
from dataclasses import replace
from typing import Any
from zlib import crc32

import numpy as np
import torch

from offbeat.algos.base import Algorithm
from offbeat.algos.estimators.behaviour import Behaviour
from offbeat.algos.estimators.folds import CLOCK_SIZE
from offbeat.algos.nets.distributions import Distribution
from offbeat.algos.nets.observation import with_observations
from offbeat.core.offers import Offers
from offbeat.core.scalers import unit_actions
from offbeat.core.spaces import (
    CandidateSet,
    Continuous,
    Mixed,
    ObservationSpace,
    choices_of,
    parts_of,
)
from offbeat.core.spec import DataSpec
from offbeat.datasets.streaming.stream import Stream
from offbeat.evaluation.candidates import Candidate, Uniform, log_unit_size
from offbeat.evaluation.design.blocks import decisions, lacks_next
from offbeat.evaluation.design.offered import compacted, for_actors, for_critics, with_items
from offbeat.evaluation.evidence import Columns, Evidence
from offbeat.learners.learner import TorchLearner
from offbeat.policy.limiting import Limiter
from offbeat.policy.policy import torch_generator
from offbeat.prelearners import History, OfflinePreLearner, ScaleActions, ScaleObservations
from offbeat.prelearners.episodes import Episodes

BATCH_SIZE = 256
_ROWS_AT_ONCE, _PLACES_AT_ONCE, _SEEDING_ROWS = 4096, 1 << 15, 1000
# For the model of the logging policy:
_UPDATES, _CHECK_PERIOD, _PATIENCE, _PROBE_ROWS = 1500, 100, 3, 8192
_PLACES_LEARNED = 16  # of a row's candidates, which leaves the fit unbiased
_MISFIT = 0.1  # in the mean log-likelihood
_NEAR_RANGE = 0.05  # of the range of a choice's amounts
_RARE = 0.03  # of a discrete action's chance under a uniform policy
_RAREST_LOGGED = 0.01  # a continuous action is unsupported if rarer than all but this share


class ModelRows(OfflinePreLearner):
    """The steps within the horizon, with the time and with what `candidate` would do there.

    Rewards are divided by `unit`, which makes values about 1. A step that was cut off before its
    next observation cannot be learned from. One that terminated there still could, and so
    terminations count for less, lest they seem commoner than they are.
    """

    def __init__(self, evidence: Evidence, candidate: Candidate | None, history: int) -> None:
        spec, self.yardstick, self.candidate = evidence.data.spec, evidence.yardstick, candidate
        scaling = [ScaleObservations(), ScaleActions(), History(history)]
        super().__init__(spec, scaling, gamma=self.yardstick.gamma)
        rewards = evidence.rewards.moments
        self.unit = (float(np.hypot(rewards.mean[0], rewards.std[0])) or 1) * self.yardstick.span
        self.plan_size = candidate.plan_size if candidate else 0
        self._lacking = evidence.survey.share_lacking_next

    def transform(self, episodes: Episodes) -> Episodes:
        step, definition = episodes.step, self.yardstick
        is_last = step == definition.horizon - 1
        timed = episodes.with_columns(
            step=step,
            clock=definition.clock(step),
            next_clock=definition.clock(step + 1),
            raw_reward=episodes["reward"],
            reward=episodes["reward"] / self.unit,
            discount=episodes["discount"] * ~is_last,
        )
        scaled = super().transform(timed)
        if self.candidate:
            scaled = scaled.with_columns(**self.of_candidate(self.candidate, timed, scaled))
        lacking = lacks_next(episodes, definition.horizon)
        counts = 1 - episodes["terminated"] * self._lacking[step.clip(max=definition.horizon - 1)]
        columns = {name: values for name, values in scaled.columns.items() if name != "weight"}
        if self._lacking.any():
            columns["weight"] = np.where(lacking, 0, counts)
        return replace(scaled, columns=columns, keep=decisions(episodes, definition.horizon))

    def of_candidate(self, candidate: Candidate, raw: Episodes, scaled: Episodes) -> Columns:
        decided = candidate.decisions(raw, random_for(raw))
        own = decided["own_action"]
        rows = {"own_action": own, "next_action": decided["next_action"]}
        for at in ("", "next_") if candidate.plan_size else ():  # Q takes both as they are
            rows[f"{at}clock"] = np.hstack([raw[f"{at}clock"], decided[f"{at}plan"]])
        if not (candidate.is_random and candidate.has_density):
            is_same = (own == raw["action"]).reshape(len(raw), -1).all(axis=1)
            return rows | {"log_target": np.where(is_same, 0, -np.inf)}
        if own.dtype.kind != "f":
            rows["log_drawn"] = candidate.log_propensity(raw.with_columns(action=own.clip(0)))
        return rows | {"log_target": candidate.log_propensity(raw)}

    def __call__(self, episodes: Episodes) -> Columns:
        if len(episodes) and "candidates" not in episodes:
            return super().__call__(episodes)
        if not len(episodes) or not len((rows := self.scored(episodes))["key"]):
            return {"key": np.zeros(0)}
        width = min(self.spec.actions.size, _PLACES_LEARNED)
        rows = for_critics(rows) if self.candidate else for_actors(rows, width)
        return {name: self._typed(name, values) for name, values in rows.items()}

    def scored(self, episodes: Episodes) -> Columns:
        """As a call, but in full precision."""
        done = self.process(episodes)
        rows = with_items(dict(done.columns))
        return compacted({name: values[done.keep] for name, values in rows.items()})


def random_for(episodes: Episodes) -> np.random.Generator:
    """A block gets the same draws whenever it is read, and another log with its ids does not."""
    content = crc32(episodes["action"][:_SEEDING_ROWS].tobytes())
    return np.random.default_rng([int(episodes["key"][0]) % 2**63, int(episodes.step[0]), content])


def learner_and_stream(
    algorithm: Algorithm, evidence: Evidence, rows: ModelRows, updates: int, seed: int
) -> tuple[TorchLearner, Stream]:
    data = evidence.data
    stream = Stream(
        [*evidence.scored, *evidence.extra],
        rows,
        batch_size=BATCH_SIZE,
        window_rows=max(data.memory_budget // (4 * data.standard_row_bytes(rows)), BATCH_SIZE),
        seed=seed,
        on_ray=evidence.on_ray,
    )
    options: dict[str, Any] = {"total_updates": updates, "backend": evidence.backend}
    return TorchLearner(algorithm, rows.spec, seed=seed, device=evidence.device, **options), stream


def batches(rows: Columns, names: Sequence[str]) -> Iterator[dict[str, Any]]:
    """The columns as networks take them, a bounded number of rows at a time."""
    parts = [part for name in names for part in parts_of(name) if part in rows]
    count, lists = len(rows["obs"]), [name for name in parts if rows[name].dtype == object]
    offers = {name: Offers.of(rows[name]) for name in lists}
    spans = [slice(first, first + _ROWS_AT_ONCE) for first in range(0, count, _ROWS_AT_ONCE)]
    for span in offers[lists[0]].parts(_PLACES_AT_ONCE) if lists else spans:
        arrays = {name: rows[name][span] for name in parts}
        for name, own in offers.items():
            mask = name.replace("candidates", "mask")
            arrays[name], arrays[mask] = own.take(span).padded(ids=True)
        tensors = {name: torch.tensor(values) for name, values in arrays.items()}
        yield with_observations(
            {name: t.float() if t.is_floating_point() else t for name, t in tensors.items()}
        )


class BehaviourModel:
    """A row is judged by a copy that has not seen its episode. Overfitting ends the training."""

    def __init__(self, evidence: Evidence, history: int, seed: int) -> None:
        self.history, self._space = history, evidence.data.spec.actions
        seen = evidence.data.spec.observations
        self.is_cross_fitted = not (seen.images or seen.vocabularies)  # the copies share an encoder
        self.is_cross_fitted &= not isinstance(self._space, CandidateSet)
        rows = ModelRows(evidence, None, history)
        algorithm = Behaviour(gamma=evidence.yardstick.gamma)
        learner, stream = learner_and_stream(algorithm, evidence, rows, _UPDATES, seed)
        probe, scores, kept = stream.peek(_PROBE_ROWS), [], []
        with closing(learner):
            for _ in range(_UPDATES // _CHECK_PERIOD):
                learner.update_from_iterator(stream, _CHECK_PERIOD)
                self._network = deepcopy(learner.networks["actor"]).cpu()
                scores.append(self._log_prob(probe, "action").mean())
                kept.append(self._network)
                if len(scores) - 1 - np.argmax(scores) >= _PATIENCE:
                    break
        self._network = kept[np.argmax(scores)]
        if choices_of(self._space):
            self._threshold = self.log_rare
        else:
            self._threshold = np.quantile(self._log_prob(probe, "action"), _RAREST_LOGGED)

    @property
    def log_rare(self) -> float:
        """Of the chance below which a discrete action is hardly ever taken."""
        if isinstance(self._space, CandidateSet):
            return float(np.log(_RARE / self._space.mean_count))
        return float(np.log(_RARE) - np.log([each.size for each in choices_of(self._space)]).sum())

    def log_propensity(self, rows: Columns) -> np.ndarray:
        [fitted] = self.log_chances(rows, "action")
        if not isinstance(space := self._space, Mixed) or "log_propensity" not in rows:
            return fitted
        # A log may give the chance of a mixed action's choices alone, or a density in its units.
        of_choices, stretches = [], []
        policy: Any
        for policy, batch in self._policies(rows, "", "action"):
            codes = policy.coder.split(batch["action"])[0]
            of_choices.append(policy.choices.log_prob(codes).numpy())
            stretches.append(policy.coder.ranges(codes)[1].numpy())
        chances, logged = np.concatenate(of_choices), rows["log_propensity"]
        gaps = (logged - chances)[np.isfinite(logged)]
        if len(gaps) and np.nanmax(logged) <= 1e-9 and gaps.mean() > -_MISFIT:
            return chances
        reach = np.concatenate(stretches) * np.take(unit_actions(space).scale, space.amounts)
        return np.asarray(fitted + log_unit_size(space) - np.log(reach + (reach == 0)).sum(1))

    def every_chance(self, rows: Columns) -> np.ndarray:
        """Of all the rows' candidates, laid end to end."""
        policies: Any = self._policies(rows, "")
        found = [each.logits.softmax(-1)[batch["obs"].mask] for each, batch in policies]
        return torch.cat(found).double().numpy()

    def log_chances(self, rows: Columns, *names: str) -> list[np.ndarray]:
        """Of the actions in each of these columns, in the log's units."""
        if isinstance(self._space, Continuous):
            found = self._log_probs(rows, names) - log_unit_size(self._space)
            is_new = [self._is_never_logged(rows[name]) & (name != "action") for name in names]
            return list(np.where(is_new, -np.inf, found))
        found = self._log_probs(rows | {name: rows[name].clip(0) for name in names}, names)
        unknown = [(rows[name].reshape(found.shape[1], -1) < 0).any(axis=1) for name in names]
        return list(np.where(unknown, -np.inf, found))

    def is_unsupported(self, rows: Columns) -> np.ndarray:
        """Whether the log hardly ever takes the candidate's action at such an observation."""
        [own] = self.log_chances(rows, "own_action")
        return np.asarray(own + log_unit_size(self._space) < self._threshold)

    def likeliest(self, rows: Columns) -> np.ndarray:
        return torch.cat([each.mode() for each, _ in self._policies(rows, "")]).numpy()

    def expected(self, rows: Columns) -> tuple[np.ndarray, np.ndarray]:
        """What it expects of amounts, and by how much the logged ones exceed that.

        A mixed action's choices count as a share for each label, since their codes have no order.
        """
        if not isinstance(self._space, Mixed):
            return (likeliest := self.likeliest(rows)), rows["action"] - likeliest
        pairs = []
        policy: Any
        for policy, batch in self._policies(rows, "", "action"):
            codes, amounts = policy.coder.split(batch["action"])
            shares = torch.cat([part.logits.softmax(-1) for part in policy.choices.parts], -1)
            mixture = policy.given(codes)
            means = (mixture.logits.softmax(-1).unsqueeze(-1) * mixture.mean).sum(-2)
            missed = (amounts - means) * mixture.vary, policy.coder.one_hot(codes) - shares
            # The checks test the first few, so one amount comes before the labels.
            pairs.append((shares, torch.cat([missed[0][:, :1], missed[1], missed[0][:, 1:]], -1)))
        expected, surprises = (torch.cat(each).numpy() for each in zip(*pairs, strict=True))
        return expected, surprises

    def sample(self, rows: Columns, prefix: str, generator: torch.Generator) -> np.ndarray:
        drawn = torch.cat([each.sample(generator) for each, _ in self._policies(rows, prefix)])
        return (drawn.clamp(-1, 1) if isinstance(self._space, Continuous) else drawn).numpy()

    def _is_never_logged(self, actions: np.ndarray) -> np.ndarray:
        """A mixed action with an unknown label, or an amount that never went with its choices."""
        if not isinstance(space := self._space, Mixed):
            return np.zeros(len(actions), bool)
        raw = unit_actions(space).invert(actions)
        low, high = Limiter(DataSpec(ObservationSpace(()), space)).bounds(raw, None)
        slack = _NEAR_RANGE * (high - low) + 1e-5 * np.subtract(space.high, space.low)
        return np.asarray(((raw < low - slack) | (raw > high + slack)).any(axis=1))

    def _log_prob(self, rows: Columns, name: str) -> np.ndarray:
        return np.asarray(self._log_probs(rows, [name])[0])

    def _log_probs(self, rows: Columns, names: Sequence[str]) -> np.ndarray:
        found = [
            torch.stack([policy.log_prob(batch[name]) for name in names])
            for policy, batch in self._policies(rows, "", *names)
        ]
        return torch.cat(found, 1).double().numpy()

    def _policies(
        self, rows: Columns, prefix: str, *more: str
    ) -> Iterator[tuple[Distribution, Any]]:
        names = f"{prefix}obs", f"{prefix}clock", "fold"
        for batch in batches(rows, [*names, *more]):
            obs, clock, fold = (batch[name] for name in names)
            yield self._network(obs, clock[:, :CLOCK_SIZE], fold), batch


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
