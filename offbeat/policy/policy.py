"""A trained policy: raw observations in, raw actions out."""

import logging
import os
import re
from collections import deque
from collections.abc import Mapping
from copy import copy
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from offbeat.algos.base import RECEIVED_REWARD, Algorithm
from offbeat.algos.nets.distributions import Distribution
from offbeat.algos.registry import from_settings, to_settings
from offbeat.core import plugins
from offbeat.core.frozen import FrozenModule, widened
from offbeat.core.offers import Offers
from offbeat.core.scalers import Scalers
from offbeat.core.spaces import CandidateSet, Continuous
from offbeat.core.spec import DataSpec
from offbeat.errors import InputError
from offbeat.policy import storage
from offbeat.policy.deciding import LAST_KNOWN as LAST_KNOWN
from offbeat.policy.deciding import Decider
from offbeat.policy.entries import Entries, checked_entries
from offbeat.policy.limiting import PREVIOUS
from offbeat.policy.naming import by_name, in_a_row, with_codes
from offbeat.policy.naming import codes_of as codes_of
from offbeat.policy.naming import labels_at as labels_at
from offbeat.policy.observations import (
    Rows,
    joined,
    mask_in,
    observation_rows,
)
from offbeat.policy.observations import windows as windows  # released here
from offbeat.policy.written.names import refuse_written

logger = logging.getLogger(__name__)

Seed = int | np.random.Generator | None

_EMBEDDER = "(embedder)."  # before its weights' names
NO_DENSITY = (
    "the policy acts on noise or in chunks, or its distribution has no log_prob, so the chance of "
    "an action is not known"
)


class Policy(Decider):
    """Acts on the CPU, in the log's own units. It holds no state between calls."""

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
            built = algorithm.networks(spec.for_networks)
        networks = {name: built[name] for name in algorithm.acts_with(spec.for_networks)}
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
        if share and self.spec.chunk > 1:
            raise InputError("--explore is for single choices, and this policy plays chunks.")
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
    def has_density(self) -> bool:
        """Whether `log_prob` can tell the chance of an action."""
        if self.noise or self.explores or self.spec.chunk > 1:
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
        reward: float | None = None,
    ) -> Any:
        """`reward` is what the last action brought. Most policies have no use for it."""
        policy, rows = self._policy, observation_rows(self._space, obs)
        if reward is not None and RECEIVED_REWARD in self.state:
            self.state[RECEIVED_REWARD] = np.asarray(reward)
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
    """The policy of a run, a checkpoint or a models:/ name, or one that `Policy.save` wrote."""
    refuse_written(run)
    return policy_from_files(*storage.read_files(run))
