"""A trained policy, as it would act on a log's rows."""

import logging
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple
from zlib import crc32

import numpy as np

from offbeat.core.scalers import unit_actions
from offbeat.core.spaces import (
    CandidateSet,
    Continuous,
    Mixed,
    choices_of,
)
from offbeat.core.spec import DataSpec
from offbeat.datasets.columns.keeping import KEPT
from offbeat.errors import InputError
from offbeat.evaluation.candidate import Candidate, is_unit
from offbeat.evaluation.matching import MatchingFeatures, check_same_actions, matching_columns
from offbeat.policy.limiting import PREVIOUS
from offbeat.policy.naming import with_codes
from offbeat.policy.observations import Rows, in_parts, positions
from offbeat.policy.policy import Policy, codes_of, labels_at
from offbeat.policy.written.columns import columns_of
from offbeat.prelearners.episodes import Episodes
from offbeat.prelearners.observing import History
from offbeat.prelearners.refilling import Refilling

logger = logging.getLogger(__name__)

Arrays = dict[str, np.ndarray]

_REMEMBERED_BYTES = 64 << 20


class Trained(Candidate):
    """A policy as it will be deployed: greedy, unless it is to `sample`, and within its limits.

    Its `max_change` is measured from the log's previous action.
    """

    follows_state = False  # if not, a policy with chunks gives the first action of a new one

    def __init__(self, policy: Policy, spec: DataSpec, sample: bool, name: str) -> None:
        super().__init__(spec)
        if policy.initial_state and not self.follows_state:
            raise InputError(
                f"{name}: it carries a state from step to step, and here each row is taken alone."
            )
        self._told, policy = policy.limiter, policy.unnamed
        self._policy, self.is_random = policy, sample
        self._decided: dict[tuple[int, ...], Arrays] = {}
        self.previous_columns = tuple(self._told.previous_fields)
        self.history = policy.spec.observations.history
        mine, logged = policy.spec.actions, spec.actions
        self.has_density = policy.has_density and not isinstance(mine, Mixed)
        check_same_actions(mine, logged, name)
        if isinstance(mine, CandidateSet) and isinstance(logged, CandidateSet):
            self._features = MatchingFeatures(mine, logged, name)
        if isinstance(mine, Continuous) and isinstance(logged, Continuous):
            self._to_unit = unit_actions(mine if logged.logged_normalized else logged)
            lacks_flag = mine.logged_normalized and not logged.logged_normalized
            if lacks_flag and is_unit(logged) and not is_unit(mine):
                raise InputError(
                    f"{name} was trained with --normalized-actions, and this log's actions lie "
                    "in [-1, 1] too. Pass that flag, or --env to show that they are raw."
                )
        columns, self._vocabularies = matching_columns(policy.spec, spec, name)
        own, wanted = spec.observations.filling, policy.spec.observations.filling
        self._refilling = Refilling(own, wanted, columns)
        if own and not wanted and set(own.marked) & set(columns):
            logger.warning(
                "%s was trained without --on-missing, and refuses an observation with a missing "
                "value. It is judged as if those were first filled by this log's rules.",
                name,
            )

    def decisions(self, episodes: Episodes, random: np.random.Generator) -> Arrays:
        """The estimators read a block many times, and a flow takes long to act."""
        if self._policy.has_density and not self._policy.initial_state:
            return self._decisions(episodes, random)
        told = (
            episodes[name] for name in ("obs", "pixels", "action", "reward") if name in episodes
        )
        key = tuple(crc32(np.ascontiguousarray(each).data) for each in (episodes.step, *told))
        if (found := self._decided.get(key)) is None:
            found = self._decisions(episodes, random)
            kept = (found, *self._decided.values())
            if sum(each.nbytes for one in kept for each in one.values()) <= _REMEMBERED_BYTES:
                self._decided[key] = found
        return found

    def choose(self, episodes: Episodes, prefix: str, random: np.random.Generator) -> np.ndarray:
        return self._step(self._seen(episodes, prefix), np.arange(len(episodes)), random, {})[0]

    def log_propensity(self, episodes: Episodes) -> np.ndarray:
        return self._log_propensity(episodes, {})

    def _decisions(self, episodes: Episodes, random: np.random.Generator) -> Arrays:
        return super().decisions(episodes, random)

    def _step(
        self, seen: "_Seen", rows: np.ndarray, random: np.random.Generator, state: Arrays
    ) -> tuple[np.ndarray, Arrays]:
        """The actions at these rows, as the estimators take them, and the state after each."""
        steps = [
            self._policy.step(obs, mask, not self.is_random, random, **more)
            for _, obs, mask, more in self._parts(seen, rows, state)
        ]
        actions = np.concatenate([each for each, _ in steps]).reshape(len(rows), -1)
        later = {name: np.concatenate([each[name] for _, each in steps]) for name in state}
        if isinstance(space := self.spec.actions, Continuous):
            return self._to_unit.apply(with_codes(space, actions)), later
        codes = actions if isinstance(space, CandidateSet) else codes_of(space, actions)
        return codes.reshape(-1, *seen.episodes["action"].shape[1:]), later

    def _log_propensity(self, episodes: Episodes, state: Arrays) -> np.ndarray:
        space, actions, shift = self.spec.actions, self._as_own(episodes["action"]), 0.0
        if isinstance(space, Continuous) and space.logged_normalized:
            shift = (np.abs(episodes["action"]) < 1) @ np.log(self._to_unit.scale)
        parts = self._parts(self._seen(episodes, ""), np.arange(len(episodes)), state)
        found = [
            self._policy.log_propensity(obs, actions[part], mask, **more)
            for part, obs, mask, more in parts
        ]
        return np.concatenate(found) + shift

    def _as_own(self, actions: np.ndarray) -> np.ndarray:
        """Logged actions as the policy gives them."""
        if isinstance(space := self.spec.actions, Continuous):
            return self._to_unit.invert(actions) if space.logged_normalized else actions
        return actions if isinstance(space, CandidateSet) else labels_at(space, actions)

    def _previous(self, episodes: Episodes, prefix: str) -> np.ndarray:
        """The action before, or what the log's own columns say of that."""
        previous = self._as_own(episodes["action"]).astype(np.float32).reshape(len(episodes), -1)
        if not prefix:
            previous = np.where(episodes.starts[:, None], np.nan, np.roll(previous, 1, axis=0))
        space = replace(self.spec.observations, images=())
        columns = columns_of(space, episodes[f"{prefix}obs"], None, self._told.previous_fields)
        for name in () if prefix else self.previous_columns:
            if KEPT + name in episodes:
                columns.setdefault(name, episodes[KEPT + name])
        told = self._told.previous_in(columns, 1, len(episodes))
        return np.where(np.isnan(told), previous, told)

    def _seen(self, episodes: Episodes, prefix: str) -> "_Seen":
        previous = self._previous(episodes, prefix) if self._policy.limiter.has_memory else None
        episodes = self._refilling.apply(episodes)
        for values in (episodes["obs"], episodes["next_obs"]):
            for position, lookup in self._vocabularies.items():
                values[:, position] = lookup[values[:, position].astype(int)]
        seen = History(self.history)(episodes, self.spec)
        numbers, mask = seen[f"{prefix}obs"], seen.columns.get(f"{prefix}mask")
        pixels = seen.columns.get(f"{prefix}pixels", np.zeros((len(seen), 0), np.uint8))
        if mask is not None:
            [mine], [logged] = choices_of(self._policy.spec.actions), choices_of(self.spec.actions)
            mask = np.pad(mask, ((0, 0), (0, 1)))[:, positions(mine.labels, logged.labels)]
            mask |= ~mask.any(axis=1, keepdims=True)
        numbers, pixels = (
            each.reshape(len(seen), self.history, each.shape[1] // self.history)
            for each in (numbers, pixels)
        )
        offers = episodes.columns.get(f"{prefix}candidates")
        return _Seen(episodes, numbers, pixels, mask, previous, offers)

    def _parts(
        self, seen: "_Seen", rows: np.ndarray, state: Arrays
    ) -> Iterator[tuple[slice, Rows, Any, dict[str, Any]]]:
        """Parts of these rows, with their masks and whatever else the policy takes."""
        mask = None if seen.mask is None else seen.mask[rows]
        state = state if seen.previous is None else state | {PREVIOUS: seen.previous}
        for part, obs, allowed in in_parts(seen.numbers[rows], seen.pixels[rows], mask, True):
            own = rows[part]
            more: dict[str, Any] = {}
            if state or self._policy.spec.chunk > 1:
                more["state"] = {name: values[own] for name, values in state.items()}
            if seen.candidates is not None:
                more["candidates"] = self._features(seen.candidates[own])
            yield part, obs, allowed, more


class _Seen(NamedTuple):
    """A block's rows as the policy takes them."""

    episodes: Episodes
    numbers: np.ndarray
    pixels: np.ndarray
    mask: np.ndarray | None
    previous: np.ndarray | None
    candidates: np.ndarray | None
