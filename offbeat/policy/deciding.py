"""The way from raw observations, through a policy's networks, to a decision."""

import warnings
from collections.abc import Mapping
from copy import deepcopy
from functools import cached_property
from math import prod
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from offbeat.algos.acting import centred, decide, drawn
from offbeat.algos.base import Algorithm, State
from offbeat.algos.fitted import FittedAlgorithm
from offbeat.algos.nets.distributions import Categorical, Distribution
from offbeat.algos.nets.observation import Observation, observation
from offbeat.core.frozen import FrozenModule
from offbeat.core.offers import Offers
from offbeat.core.scalers import Scalers
from offbeat.core.spaces import CandidateSet, Discrete, choices_of
from offbeat.core.spec import DataSpec
from offbeat.errors import InputError, listing
from offbeat.policy.chunks import PLAYED, Replanned, in_turn, no_plan
from offbeat.policy.decision import Decision
from offbeat.policy.entries import Entries, checked_entries
from offbeat.policy.exploring import Exploring
from offbeat.policy.limited_choices import limits_on_choices
from offbeat.policy.limiting import PREVIOUS, Limiter
from offbeat.policy.naming import codes_of as codes_of
from offbeat.policy.naming import labels_at as labels_at
from offbeat.policy.observations import (
    Rows,
    mask_in,
    observation_rows,
    uncarried,
    windows,
)
from offbeat.policy.offering import OfferReader

LAST_KNOWN = "last_known"  # the entry of the state that holds the numbers which are carried on
_PLACES_AT_ONCE = 1 << 16  # rows times candidates
_NO_MASK = "This policy was trained with action masks. Given none, it may choose any action."
_NO_EPISODE = (
    "A value of {} is missing. In training it took its episode's last known value, but here each "
    "observation stands alone, so it is filled as at an episode's first step. "
    "policy.episode(), offbeat serve and offbeat export carry values from step to step."
)
NO_PLAN = (
    "The policy plays {} actions at a time, but here each observation stands alone, so it gives "
    "the first action of a new chunk. policy.episode(), offbeat serve and offbeat export play "
    "whole chunks, as a verdict assumes."
)
_NO_PREVIOUS = (
    "The policy has a max_change, but here it is told no previous action, so only its min and max "
    "hold. Use policy.episode(), or give {} in the observation."
)


class Decider:
    """What a `Policy` is made of, apart from the forms in which it is asked and answers."""

    def __init__(
        self,
        algorithm: Algorithm,
        spec: DataSpec,
        networks: Mapping[str, nn.Module],
        scalers: Scalers,
        embedder: FrozenModule | None = None,
    ) -> None:
        self.algorithm, self.spec, self.scalers, self.embedder = algorithm, spec, scalers, embedder
        self.noise = algorithm.acting_noise(spec.for_networks)
        self.initial_state = algorithm.initial_state(spec.for_networks)
        self.first_state = {**self.initial_state, **no_plan(spec)}  # the algorithm's, and others
        if (filling := spec.observations.filling) and filling.carried:
            self.first_state[LAST_KNOWN] = torch.full((len(filling.carried),), torch.nan)
        self.limiter, self.explores = Limiter(spec), 0.0
        self.scores_are_rewards = bool(getattr(algorithm, "scores_are_rewards", False))
        is_one_step = isinstance(algorithm, FittedAlgorithm)  # it has no later step to work towards
        self.limited_choices = limits_on_choices(spec, self.limiter, by_score=is_one_step)
        if self.limiter.has_memory:
            self.first_state[PREVIOUS] = torch.full((self.limiter.size,), torch.nan)
        self.networks = {
            name: deepcopy(network).cpu().requires_grad_(False).eval()
            for name, network in networks.items()
        }

    @cached_property
    def offer_reader(self) -> OfferReader:
        if not isinstance(self.spec.actions, CandidateSet):
            raise InputError(
                f"The policy takes no candidates: its actions are {self.spec.actions}."
            )
        space = self.spec.observations
        return OfferReader(self.spec.actions, space.filling is not None, space.history)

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
        choice: Distribution
        if self.spec.chunk > 1:
            if state is None:
                warnings.warn(NO_PLAN.format(self.spec.chunk), stacklevel=4)
            choice = self._replanned(before[PLAYED], seen, draws)
            later: State = {name: before[name] for name in no_plan(self.spec)}
        elif offers is None:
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

    def _replanned(self, played: Tensor, seen: Observation, noise: State) -> Replanned:
        wide, fresh, due = self.spec.for_networks, None, played % self.spec.chunk == 0
        if due.any():
            part = seen.mapped(lambda each: each[due])
            own = {name: each[due] for name, each in noise.items()}
            fresh, _ = decide(self.algorithm, wide, self.networks, part, own)
            fresh = in_turn(self.spec, fresh, played[due])
        return Replanned(fresh, due, wide.actions.size)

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
