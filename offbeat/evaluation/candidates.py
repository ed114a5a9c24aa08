"""The policies that are judged, as they would act on a log's rows."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from offbeat._moved import formerly_here
from offbeat.core.preprocessing import roots
from offbeat.core.scalers import unit_actions
from offbeat.core.spaces import (
    ActionSpace,
    Continuous,
    Discrete,
    ObservationSpace,
    choices_of,
    field_offsets,
)
from offbeat.core.spec import DataSpec
from offbeat.errors import InputError, listing
from offbeat.policy.observations import Rows, in_parts, positions
from offbeat.policy.policy import Policy, codes_of, labels_at, load_policy
from offbeat.policy.written.actions import codes_for, numbers_for, shown
from offbeat.policy.written.columns import column_name, columns_of
from offbeat.policy.written.kinds import Rule, WrittenPolicy, load_written
from offbeat.policy.written.names import UNIFORM, is_written
from offbeat.prelearners.episodes import Episodes
from offbeat.prelearners.observing import History
from offbeat.prelearners.refilling import Refilling

logger = logging.getLogger(__name__)

_WHOLE_IN_FLOAT32 = 2**24

__getattr__ = formerly_here("offbeat.policy.policy")


class Candidate(ABC):
    """It gets raw episodes. Its actions are the log's codes or, if continuous, scaled to [-1, 1].

    A label that the log lacks has the code -1. A density is in the log's own units.
    """

    history = 1
    is_random = True
    has_density = True  # if not, it can be sampled from, but `log_propensity` cannot be asked

    def __init__(self, spec: DataSpec) -> None:
        self.spec = spec

    @abstractmethod
    def choose(self, episodes: Episodes, prefix: str, random: np.random.Generator) -> np.ndarray:
        """Its actions at `obs` or, with the prefix "next_", at `next_obs`."""

    @abstractmethod
    def log_propensity(self, episodes: Episodes) -> np.ndarray:
        """Of each logged action. Only asked of a candidate that `is_random` and `has_density`."""


class Uniform(Candidate):
    """Each of the log's allowed actions alike, or each continuous one within its bounds."""

    def choose(self, episodes: Episodes, prefix: str, random: np.random.Generator) -> np.ndarray:
        shape, choices = episodes["action"].shape, choices_of(self.spec.actions)
        if not choices:
            return random.uniform(-1, 1, shape).astype(np.float32)
        if self.spec.has_masks:
            allowed = episodes[f"{prefix}mask"]
            return np.argmax(allowed + random.random(allowed.shape), axis=1)
        return random.integers([choice.size for choice in choices], size=shape)

    def log_propensity(self, episodes: Episodes) -> np.ndarray:
        space = self.spec.actions
        if self.spec.has_masks:
            return -np.log(episodes["mask"].sum(axis=1))
        if isinstance(space, Continuous):
            return np.full(len(episodes), -space.size * np.log(2) - log_unit_size(space))
        return np.full(len(episodes), -np.log([part.size for part in choices_of(space)]).sum())


class Trained(Candidate):
    """A policy as it will be deployed: greedy, unless it is to `sample`."""

    def __init__(self, policy: Policy, spec: DataSpec, sample: bool, name: str) -> None:
        super().__init__(spec)
        if policy.initial_state:
            raise InputError(
                f"{name}: it carries a state from step to step, which the estimators do not "
                "follow. Score it in an environment, with --env and without --data."
            )
        self._policy, self.is_random = policy, sample
        self.has_density = policy.has_density
        self.history = policy.spec.observations.history
        mine, logged = policy.spec.actions, spec.actions
        if mine.kind != logged.kind or (
            mine.size != logged.size and not isinstance(mine, Discrete)
        ):
            raise InputError(f"{name}: its actions are {mine}, but the log's are {logged}.")
        if isinstance(mine, Continuous) and isinstance(logged, Continuous):
            self._to_unit = unit_actions(mine if logged.logged_normalized else logged)
            lacks_flag = mine.logged_normalized and not logged.logged_normalized
            if lacks_flag and _is_unit(logged) and not _is_unit(mine):
                raise InputError(
                    f"{name} was trained with --normalized-actions, and this log's actions lie "
                    "in [-1, 1] too. Pass that flag, or --env to show that they are raw."
                )
        columns, self._vocabularies = _matching_columns(policy.spec, spec, name)
        own, wanted = spec.observations.filling, policy.spec.observations.filling
        self._refilling = Refilling(own, wanted, columns)
        if own and not wanted and set(own.marked) & set(columns):
            logger.warning(
                "%s was trained without --on-missing, and refuses an observation with a missing "
                "value. It is judged as if those were first filled by this log's rules.",
                name,
            )

    def choose(self, episodes: Episodes, prefix: str, random: np.random.Generator) -> np.ndarray:
        parts, greedy = self._seen(episodes, prefix), not self.is_random
        found = [self._policy.act(rows, mask, greedy, random) for _, rows, mask in parts]
        actions = np.concatenate(found).reshape(len(episodes), -1)
        if isinstance(self.spec.actions, Continuous):
            return self._to_unit.apply(actions)
        return codes_of(self.spec.actions, actions).reshape(episodes["action"].shape)

    def log_propensity(self, episodes: Episodes) -> np.ndarray:
        space, actions, shift = self.spec.actions, episodes["action"], 0.0
        if not isinstance(space, Continuous):
            actions = labels_at(space, actions)
        elif space.logged_normalized:
            shift = (np.abs(actions) < 1) @ np.log(self._to_unit.scale)
            actions = self._to_unit.invert(actions)
        found = [
            self._policy.log_propensity(rows, actions[part], mask)
            for part, rows, mask in self._seen(episodes, "")
        ]
        return np.concatenate(found) + shift

    def _seen(self, episodes: Episodes, prefix: str) -> Iterator[tuple[slice, Rows, Any]]:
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
        return in_parts(numbers, pixels, mask, is_filled=True)


class Written(Candidate):
    """A constant, a rule or a function. It heeds no mask, and may leave the logged range."""

    is_random = False

    def __init__(self, policy: WrittenPolicy, spec: DataSpec) -> None:
        super().__init__(spec)
        space = spec.observations
        self._policy = policy
        self._names = set(policy.reads(list(map(column_name, space.fields + space.images))))
        if isinstance(policy, Rule):  # so that a wrong name or type is reported at once
            pixels = np.zeros((0, space.pixels), np.uint8)
            policy.act(columns_of(space, np.zeros((0, space.size)), pixels, self._names), 0)
            policy.check_words({f.name: f.categories for f in space.fields if f.categories})

    def choose(self, episodes: Episodes, prefix: str, random: np.random.Generator) -> np.ndarray:
        # Elsewhere the observation may be a stand-in, on which a sound rule could fail.
        asked = episodes.transition & ~episodes["terminated"] if prefix else episodes.has_action
        space, shape = self.spec.actions, episodes["action"].shape
        chosen = np.zeros(shape, np.float32 if isinstance(space, Continuous) else np.int64)
        if asked.any():
            chosen[asked] = self._coded(self._given(episodes, prefix, asked)).reshape(
                -1, *shape[1:]
            )
        return chosen

    def log_propensity(self, episodes: Episodes) -> np.ndarray:
        is_same = self.choose(episodes, "", np.random.default_rng(0)) == episodes["action"]
        return np.where(is_same.reshape(len(episodes), -1).all(axis=1), 0, -np.inf)

    def try_on(self, blocks: Iterable[Episodes]) -> None:
        """Refuses a policy that takes no logged action anywhere, and warns of what is doubtful."""
        name, space, given = self._policy.name, self.spec.actions, None
        is_known = np.zeros(len(choices_of(space)), bool)
        for episodes in (each for each in blocks if each.has_action.any()):
            is_first, given = given is None, self._given(episodes, "", episodes.has_action)
            coded = self._coded(given)
            if is_first:
                self._warn_of_rows(episodes, coded)
            if isinstance(space, Continuous):
                if (is_outside := np.abs(coded) > 1 + 1e-6).any():
                    logger.warning(
                        "%s: it gives actions such as %s, outside the log's (%s). They are not "
                        "clipped, and the log cannot show what they would bring.",
                        *(name, shown(given[is_outside][0]), space),
                    )
            else:
                is_known |= (coded >= 0).any(axis=0)
            if is_known.all():
                return
        if given is not None:
            part = int(is_known.argmin())
            raise InputError(
                f"{name}: it never gives an action that the log has. It gives "
                f"{listing(map(shown, dict.fromkeys(given[:, part].tolist())), 5)}, and the log "
                f"has {listing(map(shown, choices_of(space)[part].labels))}."
            )

    def _warn_of_rows(self, episodes: Episodes, coded: np.ndarray) -> None:
        name, space = self._policy.name, self.spec.observations
        few = np.flatnonzero(episodes.has_action)[: max(len(coded) // 8, 1)]
        again = self._coded(self._given(episodes, "", few))
        if not np.allclose(again, coded[: len(few)], rtol=0, atol=1e-4):
            logger.warning(
                "%s: its action for a row changes from one call to the next, so it uses chance or "
                "the batch's other rows. The verdict takes it to depend on the row alone.",
                name,
            )
        is_large = (np.abs(episodes["obs"]) > _WHOLE_IN_FLOAT32).any(axis=0)
        places = zip(space.fields, field_offsets(space.fields), strict=True)
        large = {column_name(field) for field, at in places if is_large[at : at + field.size].any()}
        if rounded := sorted(large & self._names):
            logger.warning(
                "%s: it sees %s rounded to about 7 digits. If the last digits matter, as those of "
                "an id do, make what it needs of them with --derive.",
                *(name, listing(rounded)),
            )
        actions = self.spec.actions
        if isinstance(actions, Continuous) and actions.logged_normalized and not _is_unit(actions):
            logger.warning("%s: its actions are taken as normalized, as the log's are.", name)

    def _given(self, episodes: Episodes, prefix: str, rows: np.ndarray) -> np.ndarray:
        space, numbers = self.spec.observations, episodes[f"{prefix}obs"][rows]
        pixels = episodes[f"{prefix}pixels"][rows] if space.images else None
        return self._policy.act(columns_of(space, numbers, pixels, self._names), len(numbers))

    def _coded(self, given: np.ndarray) -> np.ndarray:
        name, space = self._policy.name, self.spec.actions
        if not isinstance(space, Continuous):
            return codes_for(name, given, space)
        numbers = numbers_for(name, given, space).astype(np.float32)
        return numbers if space.logged_normalized else unit_actions(space).apply(numbers)


def candidate_for(
    name: str, spec: DataSpec, sample: bool, blocks: Iterable[Episodes] = ()
) -> Candidate:
    """For any POLICY. A written one is tried on as many of the log's `blocks` as it takes."""
    if not is_written(name):
        return Trained(load_policy(name), spec, sample, name)
    if name == UNIFORM:
        return Uniform(spec)
    candidate = Written(load_written(name, spec.actions), spec)
    candidate.try_on(blocks)
    return candidate


def log_unit_size(space: ActionSpace) -> float:
    """The logarithm of the volume, in the log's units, of a unit cube of scaled actions."""
    if not isinstance(space, Continuous) or space.logged_normalized:
        return 0.0
    return float(np.log(unit_actions(space).scale).sum())


def _is_unit(space: Continuous) -> bool:
    return max(map(abs, space.low + space.high)) <= 1 + 1e-6


def _matching_columns(
    policy: DataSpec, log: DataSpec, name: str
) -> tuple[tuple[int, ...], dict[int, np.ndarray]]:
    """Where the log has each of the policy's numbers, and its codes as the policy's."""
    mine, theirs = policy.observations, log.observations
    offsets = zip(theirs.fields, field_offsets(theirs.fields), strict=True)
    places = {field.name: range(at, at + field.size) for field, at in offsets}
    columns = list(range(theirs.raw_size))
    if all(field.name in places for field in mine.fields):
        columns = [at for field in mine.fields for at in places[field.name]]
    words = {
        n: theirs.vocabularies[at] for n, at in enumerate(columns) if at in theirs.vocabularies
    }
    shapes = [[image.shape for image in space.images] for space in (mine, theirs)]
    if mine.is_empty:
        return (), {}
    _check_meanings(mine, theirs, name)
    if (len(columns), words.keys(), shapes[1]) != (
        mine.raw_size,
        mine.vocabularies.keys(),
        shapes[0],
    ):
        raise InputError(
            f"{name}: it observes {listing(field.name for field in mine.fields + mine.images)} "
            f"({mine}), but the log has {listing(places)} ({theirs}). "
            "Give the data options that it was trained with."
        )
    lookups = {n: positions(words[n], own) for n, own in mine.vocabularies.items()}
    return tuple(columns), lookups


def _check_meanings(mine: ObservationSpace, theirs: ObservationSpace, name: str) -> None:
    """Columns that are named alike may have been negated or derived otherwise."""
    own, logged = (dict(s.derivation.columns if s.derivation else ()) for s in (mine, theirs))
    names = {field.name for field in theirs.fields}
    raw = dict(mine.derivation.inputs if mine.derivation else ())
    for field in mine.fields:
        opposite = field.name[1:] if field.name.startswith("-") else f"-{field.name}"
        is_raw = any(root in own.keys() & raw.keys() - logged.keys() for root in roots(field.name))
        if is_raw or (opposite in names and field.name not in names):
            raise InputError(
                f"{name}: it observes {listing([field.name])} as derived or negated in its "
                "training log, and this log is read otherwise. "
                "Give the data options that it was trained with."
            )
    replaced = logged.keys() & dict(theirs.derivation.inputs if theirs.derivation else ()).keys()
    read = own.keys() | (replaced & set(mine.raw_names))
    if other := [each for each, sql in logged.items() if each in read and own.get(each) != sql]:
        logger.warning("%s: this log derives %s otherwise than it does.", name, listing(other))
