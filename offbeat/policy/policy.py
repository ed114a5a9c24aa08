"""A trained policy: raw observations in, raw actions out."""

import logging
import os
import re
import warnings
from collections import deque
from collections.abc import Mapping
from copy import deepcopy
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from offbeat.algos.acting import centred, decide, drawn
from offbeat.algos.base import Algorithm, State
from offbeat.algos.nets.distributions import Distribution, Gaussian
from offbeat.algos.nets.observation import Observation
from offbeat.algos.registry import from_settings, to_settings
from offbeat.core import plugins
from offbeat.core.frozen import FrozenModule, widened
from offbeat.core.scalers import Scalers
from offbeat.core.spaces import ActionSpace, Continuous, Discrete, choices_of
from offbeat.core.spec import DataSpec
from offbeat.errors import InputError, listing
from offbeat.policy import storage
from offbeat.policy.entries import Entries, checked_entries
from offbeat.policy.observations import (
    Rows,
    joined,
    mask_in,
    observation_rows,
    positions,
    uncarried,
    windows,
)
from offbeat.policy.written.names import refuse_written

logger = logging.getLogger(__name__)

Seed = int | np.random.Generator | None

_EMBEDDER = "(embedder)."  # before its weights' names
LAST_KNOWN = "last_known"  # the entry of the state that holds the numbers which are carried on
_ON_BOUND = 1e-6  # of the range
_NO_MASK = "This policy was trained with action masks. Given none, it may choose any action."
_NO_EPISODE = (
    "A value of {} is missing. In training it took its episode's last known value, but here each "
    "observation stands alone, so it is filled as at an episode's first step. "
    "policy.episode(), offbeat serve and offbeat export carry values from step to step."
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
    ) -> Any:
        """The action for one observation, or an array of them for a batch.

        `obs` is an array, or a mapping from the log's column names. A policy with a history takes
        a window of them, oldest first, in place of each. `mask` marks the discrete actions that
        are allowed. `seed` makes sampling repeatable. What `noise` leaves out is at its centre, or
        drawn when sampling. What `state` leaves out is as at an episode's first step.
        """
        return self.step(obs, mask, deterministic, seed, noise=noise, state=state)[0]

    def step(
        self,
        obs: Any,
        mask: Any = None,
        deterministic: bool = True,
        seed: Seed = None,
        *,
        noise: Entries = None,
        state: Entries = None,
    ) -> tuple[Any, dict[str, np.ndarray]]:
        """As `act`, but with the `state` for the next step too."""
        generator = None if deterministic else torch_generator(np.random.default_rng(seed))
        distribution, later, single = self._decide(obs, mask, noise, state, generator)
        if generator and not hasattr(distribution, "sample"):
            raise InputError("The policy's distribution has no sample(), so it can only be greedy.")
        chosen = (distribution.sample(generator) if generator else distribution.mode()).numpy()
        space = self.spec.actions
        if isinstance(space, Continuous):
            raw = self.scalers.action.invert(chosen) if self.scalers.action else chosen
            actions = raw.clip(space.low, space.high).astype(np.float32).reshape(-1, *space.shape)
        else:
            actions = labels_at(space, chosen)
        rows = 0 if single else slice(None)
        return actions[rows], {name: np.array(each.numpy()[rows]) for name, each in later.items()}

    def log_prob(self, obs: Any, action: Any, mask: Any = None, *, state: Entries = None) -> Any:
        """The log-probability of sampling each raw action; for continuous ones, the log-density.

        The density is that of the sample before it is clipped to the bounds.
        """
        return self._log_chance(obs, action, mask, state, clipped=False)

    def log_propensity(
        self, obs: Any, action: Any, mask: Any = None, *, state: Entries = None
    ) -> Any:
        """As `log_prob`, but an action on its bound has the chance of all samples clipped to it."""
        return self._log_chance(obs, action, mask, state, clipped=True)

    def _log_chance(self, obs: Any, action: Any, mask: Any, state: Entries, clipped: bool) -> Any:
        if not self.has_density:
            raise InputError(f"There is no log-probability: {NO_DENSITY}.")
        distribution, _, single = self._decide(obs, mask, None, state, None)
        space, rows = self.spec.actions, len(distribution.mode())
        if np.size(action) != rows * (len(choices_of(space)) or space.size):
            raise InputError(f"Actions of shape {np.shape(action)} do not fit {rows} observations.")
        if not isinstance(space, Continuous):
            codes = codes_of(space, action)
            scores = distribution.log_prob(torch.tensor(codes.clip(0)).squeeze(1))
            result = np.where((codes < 0).any(axis=1), -np.inf, scores.numpy())
            return result[0] if single else result
        raw, scaler = np.asarray(action, np.float32).reshape(rows, space.size), self.scalers.action
        scaled = torch.tensor(scaler.apply(raw) if scaler else raw)
        log_scale = np.log(scaler.scale) if scaler else 0
        if clipped and isinstance(distribution, Gaussian):
            margin = _ON_BOUND * np.subtract(space.high, space.low)
            ends = raw <= np.float32(space.low + margin), raw >= np.float32(space.high - margin)
            parts = distribution.clipped_log_probs(scaled, *map(torch.tensor, ends)).numpy()
            result = (parts - ~(ends[0] | ends[1]) * log_scale).sum(1)
        else:
            result = distribution.log_prob(scaled).numpy() - np.sum(log_scale)
        return result[0] if single else result

    @cached_property
    def has_density(self) -> bool:
        """Whether `log_prob` can tell the chance of an action."""
        if self.noise:
            return False
        space = self.spec.observations
        numbers, pixels = (
            np.zeros((1, space.history, width)) for width in (space.size or 1, space.pixels)
        )
        if self.scalers.obs and space.size and not self.embedder:
            numbers += self.scalers.obs.shift  # a usual observation, where 0 may be an absurd one
        mask = np.ones(self.spec.actions.size, bool) if self.spec.has_masks else None
        distribution, _ = self.distribution(Rows.of_windows(numbers, pixels, is_filled=True), mask)
        return log_prob_of_mode(distribution) is not None

    @property
    def parts(self) -> tuple[Any, ...]:
        """Whatever in it may be the user's own code."""
        return type(self.algorithm), self.algorithm.encoder, self.embedder and self.embedder.spec

    def episode(self, state: Entries = None) -> "Episode":
        """Keeps the history and the state for one episode. `state` overrides initial entries."""
        return Episode(self, state)

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write the policy as a new folder, which `load_policy` reads."""
        save_policy(self, folder)

    def distribution(
        self, obs: Any, mask: Any = None, *, noise: Entries = None, state: Entries = None
    ) -> tuple[Distribution, bool]:
        """Over scaled actions or label positions, and whether `obs` was a single observation."""
        distribution, _, single = self._decide(obs, mask, noise, state, None)
        return distribution, single

    def _decide(
        self, obs: Any, mask: Any, noise: Entries, state: Entries, generator: torch.Generator | None
    ) -> tuple[Distribution, State, bool]:
        space = self.spec.observations
        rows = obs if isinstance(obs, Rows) else observation_rows(space, obs)
        numbers, pixels, axes = rows.numbers, rows.pixels if space.images else None, rows.axes
        if space.history > 1:
            windows(numbers[:, :0], rows.axes, space.history)  # it refuses any other shape
            axes = axes[:-1]
        elif len(axes) > 1:
            raise InputError(f"The policy takes one observation or a batch, not {axes} of them.")
        before = checked_entries("state", state, self.first_state, axes)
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
        observation = Observation(
            torch.tensor(numbers),
            None if pixels is None else torch.tensor(pixels),
            None if mask is None else self.allowed(mask, axes),
        )
        draws = checked_entries("noise", noise, centred(self.noise), axes)
        if generator:
            given = {name: draws[name] for name in noise or ()}
            draws = drawn(self.noise, len(numbers), generator) | given
        own = {name: before[name] for name in self.initial_state}
        choice, later = decide(self.algorithm, self.spec, self.networks, observation, draws, own)
        return choice, {**later, **carried}, not axes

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

    def act(self, obs: Any, mask: Any = None, deterministic: bool = True, seed: Seed = None) -> Any:
        rows = observation_rows(self._space, obs)
        if rows.axes:
            raise InputError("An episode takes one observation at a time.")
        self._window.append(rows)
        if mask is None and self._policy.spec.has_masks:
            mask = mask_in(self._policy.spec, obs)
        seen = joined(list(self._window)) if self._space.history > 1 else rows
        action, self.state = self._policy.step(seen, mask, deterministic, seed, state=self.state)
        return action


def log_prob_of_mode(distribution: Distribution) -> Tensor | None:
    """None if the distribution cannot tell, as one that is all on a single point may not."""
    mode = distribution.mode()
    try:
        found = distribution.log_prob(mode)
        return None if found.isnan().any() and not mode.isnan().any() else found
    except Exception:  # a user's own may decline in any way
        return None


def codes_of(space: ActionSpace, actions: Any) -> np.ndarray:
    """Discrete actions as (rows, parts) of positions among the labels, or -1."""
    labels = [choice.labels for choice in choices_of(space)]
    columns = np.array(actions, object).reshape(-1, len(labels)).T
    return np.stack(list(map(positions, columns, labels)), axis=1)


def labels_at(space: ActionSpace, codes: np.ndarray) -> np.ndarray:
    """The discrete actions that these positions stand for, in the same shape."""
    is_mixed = len({type(choice.labels[0]) for choice in choices_of(space)}) > 1
    labels = [np.array(choice.labels, object if is_mixed else None) for choice in choices_of(space)]
    columns = codes.reshape(-1, len(labels)).T
    return np.stack(list(map(np.take, labels, columns)), axis=1).reshape(codes.shape)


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
