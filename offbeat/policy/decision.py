"""What a policy makes of a batch of observations, from its networks' units to the log's."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from offbeat.algos.base import TAKEN_ACTION, State
from offbeat.algos.nets.distributions import Categorical, Distribution, Gaussian
from offbeat.core.offers import Offers
from offbeat.core.scalers import Affine
from offbeat.core.spaces import CandidateSet, Continuous, Discrete, Mixed, choices_of
from offbeat.core.spec import DataSpec
from offbeat.errors import InputError
from offbeat.policy.chunks import next_in_plan
from offbeat.policy.limiting import PREVIOUS, Limiter
from offbeat.policy.naming import codes_of, labels_at, with_codes, with_labels
from offbeat.policy.observations import category_text

_ON_BOUND = 1e-6  # of the range


@dataclass(frozen=True)
class Decision:
    """Actions here are arrays with a first axis of rows, whether or not the policy names them."""

    spec: DataSpec
    scaler: Affine | None
    limiter: Limiter
    distribution: Distribution
    state: State  # for the next step, but for the action that is yet to be chosen
    is_single: bool
    allowed: Tensor | None = None
    offers: Offers | None = None  # in the order of the distribution's places
    previous: np.ndarray | None = None

    def actions(self, chosen: Tensor) -> tuple[np.ndarray, State]:
        """What was drawn from the distribution, as raw actions, and the state after them."""
        chosen, state = played(self.spec, chosen, self.state)
        space, picks = self.spec.actions, chosen.numpy()
        if self.offers is not None:
            return np.array(self.offers.answers[self.offers.firsts + picks].tolist()), state
        if isinstance(space, Continuous):
            raw = self.scaler.invert(picks) if self.scaler else picks
            numbers = raw.astype(np.float32).clip(*self.limiter.bounds(raw, self.previous))
            actions = with_labels(space, numbers)
        else:
            numbers = actions = labels_at(space, picks)
        if self.previous is None:
            return actions, state
        taken = torch.tensor(numbers.astype(np.float32).reshape(self.previous.shape))
        return actions, {**state, PREVIOUS: taken}

    def log_chance(self, action: np.ndarray, clipped: bool) -> np.ndarray:
        space, rows = self.spec.actions, len(self.distribution.mode())
        if np.size(action) != rows * (len(choices_of(space)) or space.size):
            raise InputError(f"Actions of shape {np.shape(action)} do not fit {rows} observations.")
        if isinstance(space, Continuous):
            return self._log_density(space, with_codes(space, action), clipped)
        codes = codes_of(space, action) if self.offers is None else _places(self.offers, action)
        scores = self.distribution.log_prob(torch.tensor(codes.clip(0)).squeeze(1))
        return np.where((codes < 0).any(axis=1), -np.inf, scores.numpy())

    def ranking(self, top: int | None, as_chances: bool) -> tuple[list[list], list[list]]:
        """For each row, the allowed actions from the best down, and their scores."""
        space, distribution = self.spec.actions, self.distribution
        if not (
            isinstance(space, Discrete | CandidateSet) and isinstance(distribution, Categorical)
        ):
            raise InputError(
                f"Only the options of one choice can be ranked, and these are {space}."
            )
        logits = distribution.logits
        scores = (logits.softmax(-1) if as_chances else logits).numpy()
        allowed = np.broadcast_to(True if self.allowed is None else self.allowed, scores.shape)
        order = np.lexsort([-logits.numpy(), ~allowed])[:, :top]
        counts = allowed.sum(axis=1).tolist()
        if self.offers is None:
            labels = labels_at(space, order.ravel()).reshape(order.shape)
        else:
            labels = self.offers.answers.take(self.offers.firsts[:, None] + order, mode="clip")
        return tuple(  # type: ignore[return-value]
            [row[:count] for row, count in zip(each.tolist(), counts, strict=True)]
            for each in (labels, np.take_along_axis(scores, order, 1))
        )

    def _log_density(self, space: Continuous, raw: np.ndarray, clipped: bool) -> np.ndarray:
        scaled = torch.tensor(self.scaler.apply(raw) if self.scaler else raw)
        log_scale = np.log(self.scaler.scale) if self.scaler else np.zeros(space.size)
        low, high = self.limiter.bounds(raw, self.previous)
        margin = np.float32(_ON_BOUND * np.subtract(space.high, space.low))
        if clipped and isinstance(self.distribution, Gaussian):
            ends = raw <= low + margin, raw >= high - margin
            parts = self.distribution.clipped_log_probs(scaled, *map(torch.tensor, ends)).numpy()
            result = (parts - ~(ends[0] | ends[1]) * log_scale).sum(1)
        else:
            varies = np.ones(raw.shape, bool)
            if isinstance(space, Mixed):
                varies = np.isin(np.arange(space.size), space.amounts) & (high > low)
            result = self.distribution.log_prob(scaled).numpy() - varies @ log_scale
        if isinstance(space, Mixed) or (clipped and self.spec.limits):
            is_outside = (raw < low - margin) | (raw > high + margin)
            return np.where(is_outside.any(axis=1), -np.inf, result)
        return np.asarray(result)


def played(spec: DataSpec, chosen: Tensor, state: State) -> tuple[Tensor, State]:
    """This step's action, out of what the networks chose, and the state that knows of it."""
    if spec.chunk > 1:
        chosen, plan = next_in_plan(spec, chosen, state)
        return chosen, {**state, **plan}
    if TAKEN_ACTION in state:
        return chosen, {**state, TAKEN_ACTION: chosen.float().reshape(state[TAKEN_ACTION].shape)}
    return chosen, state


def _places(offers: Offers, action: np.ndarray) -> np.ndarray:
    """(rows, 1): where each row offers that candidate, or -1."""
    answers, wanted = offers.answers, np.ravel(np.array(action, object))
    if answers.dtype == object or any(isinstance(each, str) for each in wanted):
        answers, wanted = (np.array(list(map(category_text, each))) for each in (answers, wanted))
    is_it = answers == wanted[offers.rows]
    places = np.full((len(offers), 1), -1)
    places[offers.rows[is_it], 0] = offers.positions[is_it]
    return places
