"""The policies that are judged, as they would act on a log's rows."""

import logging
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import numpy as np

from offbeat._moved import formerly_here
from offbeat.core.offers import Offers
from offbeat.core.scalers import unit_actions
from offbeat.core.spaces import (
    CandidateSet,
    Continuous,
    Mixed,
    choices_of,
    field_offsets,
)
from offbeat.core.spec import DataSpec
from offbeat.errors import InputError, listing, printable
from offbeat.evaluation.candidate import Candidate as Candidate
from offbeat.evaluation.candidate import is_unit
from offbeat.evaluation.candidate import log_unit_size as log_unit_size
from offbeat.evaluation.carrying import Carrying
from offbeat.evaluation.trained import Trained as Trained
from offbeat.policy.limiting import Limiter
from offbeat.policy.policy import Policy, load_policy
from offbeat.policy.written.actions import codes_for, numbers_for, shown
from offbeat.policy.written.columns import column_name, columns_of
from offbeat.policy.written.kinds import Rule, WrittenPolicy, load_written
from offbeat.policy.written.names import UNIFORM, is_written
from offbeat.policy.written.picking import Picker
from offbeat.prelearners.episodes import Episodes

logger = logging.getLogger(__name__)

_WHOLE_IN_FLOAT32 = 2**24

__getattr__ = formerly_here("offbeat.policy.policy", "offbeat.evaluation.trained")


class Uniform(Candidate):
    """Each of the log's allowed actions alike, or each continuous one within its bounds."""

    def __init__(self, spec: DataSpec) -> None:
        super().__init__(spec)
        self.has_density = not isinstance(spec.actions, Mixed)

    def choose(self, episodes: Episodes, prefix: str, random: np.random.Generator) -> np.ndarray:
        shape, choices = episodes["action"].shape, choices_of(self.spec.actions)
        if isinstance(space := self.spec.actions, Mixed):
            codes = random.integers(np.array(space.high).clip(0, 1e6).astype(int) + 1, size=shape)
            low, high = Limiter(self.spec).bounds(codes, None)
            return unit_actions(space).apply(low + (high - low) * random.random(shape, np.float32))
        if not choices:
            return random.uniform(-1, 1, shape).astype(np.float32)
        if isinstance(space, CandidateSet):
            return random.integers(Offers.of(episodes[f"{prefix}candidates"]).counts)
        if self.spec.has_masks:
            allowed = episodes[f"{prefix}mask"]
            return np.argmax(allowed + random.random(allowed.shape), axis=1)
        return random.integers([choice.size for choice in choices], size=shape)

    def log_propensity(self, episodes: Episodes) -> np.ndarray:
        space = self.spec.actions
        if isinstance(space, CandidateSet):
            return -np.log(Offers.of(episodes["candidates"]).counts)
        if self.spec.has_masks:
            return -np.log(episodes["mask"].sum(axis=1))
        if isinstance(space, Continuous):
            return np.full(len(episodes), -space.size * np.log(2) - log_unit_size(space))
        return np.full(len(episodes), -np.log([part.size for part in choices_of(space)]).sum())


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
        if isinstance(actions, Continuous) and actions.logged_normalized and not is_unit(actions):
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


class Scoring(Candidate):
    """A written policy among candidates: the best by its score, or else the id that it gives."""

    is_random = False

    def __init__(self, policy: WrittenPolicy, spec: DataSpec, blocks: Iterable[Episodes]) -> None:
        super().__init__(spec)
        assert isinstance(spec.actions, CandidateSet)
        self._picker = Picker(policy, spec.observations, spec.actions)
        is_unoffered = False
        for each in (each for each in blocks if each.has_action.any()):
            own = self.choose(each, "", np.random.default_rng(0))[each.has_action]
            if not (is_unoffered := own.max() < 0):
                break
        if is_unoffered:
            raise InputError(f"{policy.name}: it never gives the id of a candidate on offer.")

    def choose(self, episodes: Episodes, prefix: str, random: np.random.Generator) -> np.ndarray:
        asked = episodes.transition & ~episodes["terminated"] if prefix else episodes.has_action
        positions = np.zeros(len(episodes), np.int64)
        if asked.any():
            pixels = episodes[f"{prefix}pixels"][asked] if self.spec.observations.images else None
            offers = Offers.of(episodes[f"{prefix}candidates"][asked])
            positions[asked] = self._picker(episodes[f"{prefix}obs"][asked], pixels, offers)
        return positions

    def log_propensity(self, episodes: Episodes) -> np.ndarray:
        own = self.choose(episodes, "", np.random.default_rng(0))
        return np.where(own == episodes["action"], 0, -np.inf)


def candidate_of(policy: Policy, spec: DataSpec, sample: bool, name: str) -> Trained:
    carries = policy.initial_state or policy.spec.chunk > 1
    return (Carrying if carries else Trained)(policy, spec, sample, name)


def candidate_for(
    name: str,
    spec: DataSpec,
    sample: bool,
    blocks: Iterable[Episodes] = (),
    explore: float = 0,
    takes_logs_items: bool = False,
    folder: Path | None = None,
) -> Candidate:
    """For any POLICY. A written one is tried on as many of the log's `blocks` as it takes."""
    if not is_written(name):
        policy = load_policy(folder or name).exploring(explore)
        if takes_logs_items and isinstance(space := policy.spec.actions, CandidateSet):
            policy = policy.with_spec(actions=replace(space, table=None))
        return candidate_of(policy, spec, sample or explore > 0, name)
    if explore:
        raise InputError(f"{printable(name)}: --explore is for a trained policy.")
    if name == UNIFORM:
        return Uniform(spec)
    if isinstance(spec.actions, CandidateSet):
        return Scoring(load_written(name), spec, blocks)
    written = load_written(name, spec.actions)
    written.action_fields = spec.action_fields
    candidate = Written(written, spec)
    candidate.try_on(blocks)
    return candidate
