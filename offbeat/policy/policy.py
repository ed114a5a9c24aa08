"""A trained policy: raw observations in, raw actions out."""

import logging
import os
import re
import warnings
from collections import deque
from collections.abc import Mapping
from copy import copy, deepcopy
from dataclasses import replace
from functools import cached_property
from math import prod
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from offbeat.algos.acting import centred, decide, drawn
from offbeat.algos.base import Algorithm, State
from offbeat.algos.nets.distributions import Categorical, Distribution
from offbeat.algos.nets.observation import Observation, observation
from offbeat.algos.registry import from_settings, to_settings
from offbeat.core import plugins
from offbeat.core.frozen import FrozenModule, widened
from offbeat.core.offers import Offers
from offbeat.core.scalers import Scalers
from offbeat.core.spaces import CandidateSet, Continuous, Discrete, choices_of
from offbeat.core.spec import DataSpec
from offbeat.errors import InputError, listing
from offbeat.policy import storage
from offbeat.policy.decision import Decision
from offbeat.policy.entries import Entries, checked_entries
from offbeat.policy.exploring import Exploring
from offbeat.policy.limited_choices import limits_on_choices
from offbeat.policy.limiting import PREVIOUS, Limiter
from offbeat.policy.naming import by_name, in_a_row, with_codes
from offbeat.policy.naming import codes_of as codes_of
from offbeat.policy.naming import labels_at as labels_at
from offbeat.policy.observations import (
    Rows,
    joined,
    mask_in,
    observation_rows,
    uncarried,
    windows,
)
from offbeat.policy.offering import OfferReader
from offbeat.policy.written.names import refuse_written

logger = logging.getLogger(__name__)

Seed = int | np.random.Generator | None

_EMBEDDER = "(embedder)."  # before its weights' names
LAST_KNOWN = "last_known"  # the entry of the state that holds the numbers which are carried on
_PLACES_AT_ONCE = 1 << 16  # rows times candidates
_NO_MASK = "This policy was trained with action masks. Given none, it may choose any action."
_NO_EPISODE = (
    "A value of {} is missing. In training it took its episode's last known value, but here each "
    "observation stands alone, so it is filled as at an episode's first step. "
    "policy.episode(), offbeat serve and offbeat export carry values from step to step."
)
_NO_PREVIOUS = (
    "The policy has a max_change, but here it is told no previous action, so only its min and max "
    "hold. Use policy.episode(), or give {} in the observation."
)
NO_DENSITY = (
    "the policy acts on noise, or its distribution has no log_prob, so the chance of an action "
    "is not known"
)


class Policy:
    """Acts on the CPU, in the log's own units. It holds no state between calls."""

    def __init__(
        self,
        algorithm: Algorithm,
        spec: DataSpec,
        networks: Mapping[str, nn.Module],
        scalers: Scalers,
        embedder: FrozenModule | None = None,
    ) -> None:
        self.algorithm, self.spec, self.scalers, self.embedder = algorithm, spec, scalers, embedder
        self.noise, self.initial_state = algorithm.acting_noise(spec), algorithm.initial_state(spec)
        self.first_state = dict(self.initial_state)  # the algorithm's, and the filling's
        if (filling := spec.observations.filling) and filling.carried:
            self.first_state[LAST_KNOWN] = torch.full((len(filling.carried),), torch.nan)
        self.limiter, self.explores = Limiter(spec), 0.0
        self.scores_are_rewards = bool(getattr(algorithm, "scores_are_rewards", False))
        self.limited_choices = limits_on_choices(spec, self.limiter, self.scores_are_rewards)
        if self.limiter.has_memory:
            self.first_state[PREVIOUS] = torch.full((self.limiter.size,), torch.nan)
        self.networks = {
            name: deepcopy(network).cpu().requires_grad_(False).eval()
            for name, network in networks.items()
        }

    @classmethod
    def from_weights(
        cls,
        algorithm: Algorithm,
        spec: DataSpec,
        weights: Mapping[str, np.ndarray],
        scalers: Scalers,
        embedder: FrozenModule | None = None,
    ) -> Self:
        with torch.random.fork_rng(devices=[]):
            built = algorithm.networks(spec)
        networks = {name: built[name] for name in algorithm.acts_with(spec)}
        nn.ModuleDict(networks).load_state_dict({n: torch.tensor(w) for n, w in weights.items()})
        return cls(algorithm, spec, networks, scalers, embedder)

    def weights(self) -> dict[str, np.ndarray]:
        state = nn.ModuleDict(self.networks).state_dict()
        return {name: tensor.numpy().copy() for name, tensor in state.items()}

    def act(
        self,
        obs: Any,
        mask: Any = None,
        deterministic: bool = True,
        seed: Seed = None,
        *,
        noise: Entries = None,
        state: Entries = None,
        candidates: Any = None,
    ) -> Any:
        """The action for one observation, or an array of them for a batch.

        `obs` is an array, or a mapping from the log's column names. A policy with a history takes
        a window of them, oldest first, in place of each. `mask` marks the discrete actions that
        are allowed. `seed` makes sampling repeatable. What `noise` leaves out is at its centre, or
        drawn when sampling. What `state` leaves out is as at an episode's first step.
        `candidates` is a list of ids or mappings, or one for each row, and the action is an id.
        A mixed or Dict action is a mapping from the log's names.
        """
        given = {"noise": noise, "state": state, "candidates": candidates}
        return self.step(obs, mask, deterministic, seed, **given)[0]

    def step(
        self,
        obs: Any,
        mask: Any = None,
        deterministic: bool = True,
        seed: Seed = None,
        *,
        noise: Entries = None,
        state: Entries = None,
        candidates: Any = None,
    ) -> tuple[Any, dict[str, np.ndarray]]:
        """As `act`, but with the `state` for the next step too."""
        generator = None if deterministic else torch_generator(np.random.default_rng(seed))
        decision = self._decide(obs, mask, noise, state, generator, candidates)
        options = decision.distribution
        if generator and not hasattr(options, "sample"):
            raise InputError("The policy's distribution has no sample(), so it can only be greedy.")
        actions, later = decision.actions(
            options.sample(generator) if generator else options.mode()
        )
        rows = 0 if decision.is_single else slice(None)
        fields = self.spec.action_fields
        action = by_name(fields, actions, rows) if self.spec.names_actions else actions[rows]
        return action, {name: np.array(each.numpy()[rows]) for name, each in later.items()}

    def rank(
        self,
        obs: Any,
        mask: Any = None,
        top: int | None = None,
        *,
        state: Entries = None,
        candidates: Any = None,
    ) -> tuple[list[Any], list[Any]]:
        """The allowed actions from the best down, and their scores. A batch has lists of those.

        A score is the chance of sampling the action or, from a model of the reward, that reward.
        """
        decision = self.exploring(0)._decide(obs, mask, None, state, None, candidates)
        actions, scores = decision.ranking(top, as_chances=not self.scores_are_rewards)
        return (actions[0], scores[0]) if decision.is_single else (actions, scores)

    def log_prob(
        self,
        obs: Any,
        action: Any,
        mask: Any = None,
        *,
        state: Entries = None,
        candidates: Any = None,
    ) -> Any:
        """The log-probability of sampling each raw action; for continuous ones, the log-density.

        The density is that of the sample before it is clipped to the bounds.
        """
        return self._log_chance(obs, action, mask, state, candidates, clipped=False)

    def log_propensity(
        self,
        obs: Any,
        action: Any,
        mask: Any = None,
        *,
        state: Entries = None,
        candidates: Any = None,
    ) -> Any:
        """As `log_prob`, but an action on its bound has the chance of all samples clipped to it."""
        return self._log_chance(obs, action, mask, state, candidates, clipped=True)

    def _log_chance(
        self, obs: Any, action: Any, mask: Any, state: Entries, candidates: Any, clipped: bool
    ) -> Any:
        if not self.has_density:
            raise InputError(f"There is no log-probability: {NO_DENSITY}.")
        decision = self._decide(obs, mask, None, state, None, candidates)
        result = decision.log_chance(in_a_row(self.spec.action_fields, action), clipped)
        return result[0] if decision.is_single else result

    def exploring(self, share: float) -> Self:
        """A policy that, when it samples, is greedy but for this share of random decisions."""
        if not 0 <= share <= 1:
            raise InputError(f"The share of random decisions is from 0 to 1, not {share}.")
        if share and isinstance(self.spec.actions, Continuous):
            raise InputError(
                f"--explore is for choices, and these actions are {self.spec.actions}. "
                "Use --sample, which draws them around the policy's own."
            )
        other = copy(self)
        other.explores = share
        for name in ("has_density", "unnamed"):
            vars(other).pop(name, None)
        return other

    def with_spec(self, **changes: Any) -> Self:
        """The same networks, with other limits, names or items."""
        spec = replace(self.spec, **changes)
        other = type(self)(self.algorithm, spec, self.networks, self.scalers, self.embedder)
        return other.exploring(self.explores)

    @cached_property
    def unnamed(self) -> Self:
        """A policy whose actions are arrays, with a mixed or Dict action's entries in a row."""
        return self.with_spec(action_fields=()) if self.spec.names_actions else self

    @cached_property
    def offer_reader(self) -> OfferReader:
        if not isinstance(self.spec.actions, CandidateSet):
            raise InputError(
                f"The policy takes no candidates: its actions are {self.spec.actions}."
            )
        space = self.spec.observations
        return OfferReader(self.spec.actions, space.filling is not None, space.history)

    @cached_property
    def has_density(self) -> bool:
        """Whether `log_prob` can tell the chance of an action."""
        if self.noise or self.explores:
            return bool(self.explores)
        space = self.spec.observations
        numbers, pixels = (
            np.zeros((1, space.history, width)) for width in (space.size or 1, space.pixels)
        )
        if self.scalers.obs and space.size and not self.embedder:
            numbers += self.scalers.obs.shift  # a usual observation, where 0 may be an absurd one
        mask = np.ones(self.spec.actions.size, bool) if self.spec.has_masks else None
        rows, offers = Rows.of_windows(numbers, pixels, is_filled=True), None
        if isinstance(actions := self.spec.actions, CandidateSet):
            offers = Offers.blank(actions.features.size)
        distribution, _ = self.distribution(rows, mask, state={}, candidates=offers)
        return log_prob_of_mode(distribution) is not None

    @property
    def parts(self) -> tuple[Any, ...]:
        """Whatever in it may be the user's own code."""
        return type(self.algorithm), self.algorithm.encoder, self.embedder and self.embedder.spec

    def episode(self, state: Entries = None, *, previous_action: Any = None) -> "Episode":
        """Keeps the history and the state for one episode. `state` overrides initial entries.

        `previous_action` is what the first action's `max_change` is measured from.
        """
        if previous_action is not None and self.limiter.has_memory:
            flat, space = in_a_row(self.spec.action_fields, previous_action), self.spec.actions
            if np.size(flat) != self.limiter.size:
                raise InputError(f"previous_action should be an action: those are {space}.")
            flat = with_codes(space, flat) if isinstance(space, Continuous) else flat
            state = {**(state or {}), PREVIOUS: np.ravel(flat)}
        return Episode(self, state)

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write the policy as a new folder, which `load_policy` reads."""
        save_policy(self, folder)

    def distribution(
        self,
        obs: Any,
        mask: Any = None,
        *,
        noise: Entries = None,
        state: Entries = None,
        candidates: Any = None,
    ) -> tuple[Distribution, bool]:
        """Over scaled actions or label positions, and whether `obs` was a single observation."""
        decision = self._decide(obs, mask, noise, state, None, candidates)
        return decision.distribution, decision.is_single

    def state_at(self, obs: Any, state: Entries, axes: tuple[int, ...]) -> dict[str, Tensor]:
        """Every entry for each row. An observation's word on the previous action counts first."""
        entries = checked_entries("state", state, self.first_state, axes)
        if PREVIOUS in entries:
            told = self.limiter.previous_in(obs, self.spec.observations.history, prod(axes))
            entries[PREVIOUS] = torch.tensor(
                np.where(np.isnan(told), entries[PREVIOUS].numpy(), told)
            )
        return entries

    def _decide(
        self,
        obs: Any,
        mask: Any,
        noise: Entries,
        state: Entries,
        generator: torch.Generator | None,
        candidates: Any = None,
    ) -> Decision:
        space = self.spec.observations
        rows = obs if isinstance(obs, Rows) else observation_rows(space, obs)
        numbers, pixels, axes = rows.numbers, rows.pixels if space.images else None, rows.axes
        if space.history > 1:
            windows(numbers[:, :0], rows.axes, space.history)  # it refuses any other shape
            axes = axes[:-1]
        elif len(axes) > 1:
            raise InputError(f"The policy takes one observation or a batch, not {axes} of them.")
        offers = None
        if candidates is not None or isinstance(self.spec.actions, CandidateSet):
            reader, is_open = self.offer_reader, space.is_empty and not axes
            offers = reader.read(reader.listed(obs, candidates), None if is_open else prod(axes))
            if mask is not None:
                raise InputError("A policy among candidates takes no mask. List those on offer.")
            if len(offers := offers.ordered()) > prod(axes):  # with no context, the lists count
                numbers, axes = np.zeros((len(offers), 1), np.float32), (len(offers),)
        before = self.state_at(obs, state, axes)
        previous = before[PREVIOUS].numpy() if PREVIOUS in before else None
        is_told = state is not None and (not state or PREVIOUS in state)
        if previous is not None and not is_told and (names := self.limiter.lacking(previous)):
            warnings.warn(_NO_PREVIOUS.format(listing(names)), stacklevel=4)
        carried: State = {}
        if space.filling and not rows.is_filled:
            numbers, carried = self._filled(rows, before, state is None)
        if self.embedder:
            numbers, pixels = self.embedder.apply(space, numbers, pixels), None
        elif self.scalers.obs:
            numbers = self.scalers.obs.apply(numbers)
        if space.history > 1:
            numbers = windows(numbers, rows.axes, space.history)
            pixels = None if pixels is None else windows(pixels, rows.axes, space.history)
        if mask is None and self.spec.has_masks:
            mask = mask_in(self.spec, obs)
            if mask is None:
                warnings.warn(_NO_MASK, stacklevel=4)
            elif space.history > 1:
                mask = mask[..., -1, :]
        allowed = None if mask is None else self.allowed(mask, axes)
        self.limiter.check_mask(allowed)
        seen = Observation(
            torch.tensor(numbers), None if pixels is None else torch.tensor(pixels), allowed
        )
        draws = checked_entries("noise", noise, centred(self.noise), axes)
        if generator:
            given = {name: draws[name] for name in noise or ()}
            draws = drawn(self.noise, len(numbers), generator) | given
        own = {name: before[name] for name in self.initial_state}
        if offers is None:
            choice, later = decide(self.algorithm, self.spec, self.networks, seen, draws, own)
        else:
            choice, later, allowed = self._among(offers, seen, draws, own)
        if self.limited_choices is not None:
            choice, allowed = self.limited_choices(choice, allowed, before.get(PREVIOUS))
        if self.explores:
            sizes = [each.size for each in choices_of(self.spec.actions)]
            sizes = sizes if allowed is None else [allowed.shape[-1]]
            choice = Exploring.of(choice.mode(), sizes, allowed, self.explores)
        parts = choice, {**later, **carried}, not axes, allowed, offers, previous
        return Decision(self.spec, self.scalers.action, self.limiter, *parts)

    def _among(
        self, offers: Offers, seen: Observation, noise: State, state: State
    ) -> tuple[Categorical, State, Tensor]:
        """A bounded number of candidates at a time."""
        filled = np.arange(offers.counts.max()) < offers.counts[:, None]
        logits, states = torch.full(filled.shape, -torch.inf), []
        for rows in offers.parts(_PLACES_AT_ONCE):
            features, mask = map(torch.tensor, offers.take(rows).padded())
            pixels = None if seen.pixels is None else seen.pixels[rows]
            part = observation(seen.numbers[rows], pixels, mask, features)
            own = ({name: each[rows] for name, each in given.items()} for given in (noise, state))
            choice: Any
            choice, later = decide(self.algorithm, self.spec, self.networks, part, *own)
            logits[rows, : mask.shape[1]] = choice.logits.float()
            states.append(later)
        later = {name: torch.cat([each[name] for each in states]) for name in state}
        return Categorical(logits), later, torch.tensor(filled)

    def _filled(self, rows: Rows, before: State, is_alone: bool) -> tuple[np.ndarray, State]:
        """The numbers with their marks, and what the state carries on."""
        space = self.spec.observations
        assert space.filling is not None
        if not space.filling.carried:
            return space.filling.apply(rows.numbers), {}
        if is_alone and (names := uncarried(space, rows)):
            warnings.warn(_NO_EPISODE.format(listing(names, 3)), stacklevel=5)
        frames = rows.axes[-1] if space.history > 1 else 1
        raw = rows.numbers.reshape(-1, frames, space.raw_size)
        filled, known = space.filling.over_windows(raw, before[LAST_KNOWN].numpy())
        return filled.reshape(-1, space.size), {LAST_KNOWN: torch.tensor(known)}

    def allowed(self, mask: Any, axes: tuple[int, ...]) -> Tensor:
        if not isinstance(self.spec.actions, Discrete):
            raise InputError("A mask applies to discrete actions only.")
        allowed, shape = np.asarray(mask, bool), (*axes, self.spec.actions.size)
        if allowed.shape not in (shape, shape[-1:]):
            raise InputError(f"The mask should have shape {shape}, not {allowed.shape}.")
        if not allowed.any(axis=-1).all():
            raise InputError("The mask allows no action at all.")
        return torch.tensor(allowed)


class Episode:
    """Takes one observation at a time, whether or not its policy needs a history or a state."""

    def __init__(self, policy: Policy, state: Entries = None) -> None:
        start = checked_entries("state", state, policy.first_state, ())
        self.state = {name: each[0].numpy().copy() for name, each in start.items()}
        self._policy, self._space = policy, policy.spec.observations
        self._window: deque[Rows] = deque(maxlen=self._space.history)

    def act(
        self,
        obs: Any,
        mask: Any = None,
        deterministic: bool = True,
        seed: Seed = None,
        *,
        candidates: Any = None,
    ) -> Any:
        policy, rows = self._policy, observation_rows(self._space, obs)
        if rows.axes:
            raise InputError("An episode takes one observation at a time.")
        self._window.append(rows)
        if mask is None and policy.spec.has_masks:
            mask = mask_in(policy.spec, obs)
        if isinstance(policy.spec.actions, CandidateSet):
            candidates = policy.offer_reader.listed(obs, candidates)
        state = {name: each[0] for name, each in policy.state_at(obs, self.state, ()).items()}
        seen = joined(list(self._window)) if self._space.history > 1 else rows
        action, self.state = policy.step(
            seen, mask, deterministic, seed, state=state, candidates=candidates
        )
        return action


def log_prob_of_mode(distribution: Distribution) -> Tensor | None:
    """None if the distribution cannot tell, as one that is all on a single point may not."""
    mode = distribution.mode()
    try:
        found = distribution.log_prob(mode)
        return None if found.isnan().any() and not mode.isnan().any() else found
    except Exception:  # a user's own may decline in any way
        return None


def torch_generator(random: np.random.Generator) -> torch.Generator:
    return torch.Generator().manual_seed(int(random.integers(2**62)))


def policy_files(policy: Policy) -> dict[str, bytes]:
    arrays, embedder = policy.weights(), None
    if policy.embedder:
        own = policy.embedder.module.state_dict(prefix=_EMBEDDER)
        arrays |= {name: widened(tensor).numpy().copy() for name, tensor in own.items()}
        embedder = plugins.name_of(policy.embedder.spec)
    settings = to_settings(policy.algorithm)
    return storage.to_files(settings, policy.spec, policy.scalers, embedder, arrays)


def policy_from_files(files: Mapping[str, bytes], folder: str) -> Policy:
    with storage.opened(files, folder) as (stored, arrays):
        algorithm, embedder = from_settings(stored.algorithm), None
        if stored.embedder:
            names = [name for name in arrays if name.startswith(_EMBEDDER)]
            own = {name.removeprefix(_EMBEDDER): arrays.pop(name) for name in names}
            embedder = FrozenModule(plugins.load(stored.embedder, nn.Module), own)
        return Policy.from_weights(algorithm, stored.spec, arrays, stored.scalers, embedder)


def save_policy(policy: Policy, folder: str | os.PathLike[str]) -> None:
    with storage.drafting(Path(folder).absolute()) as draft:
        draft.mkdir()
        for name, content in policy_files(policy).items():
            (draft / name).write_bytes(content)
    for name in map(plugins.name_of, filter(None, policy.parts)):
        if re.search("^__main__:|<locals>", name):
            logger.warning(
                "The policy names %s, which no other program can import. "
                "Define it at the top level of a module.",
                name,
            )


def load_policy(run: str | os.PathLike[str]) -> Policy:
    """The policy of a run folder or a checkpoint, or one that `Policy.save` wrote."""
    refuse_written(run)
    return policy_from_files(*storage.read_files(run))
