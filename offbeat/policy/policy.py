"""A trained policy: raw observations in, raw actions out."""

import os
import warnings
from collections import deque
from collections.abc import Mapping
from copy import deepcopy
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from offbeat.algos.acting import centred, decide, drawn
from offbeat.algos.base import Algorithm, State
from offbeat.algos.nets.distributions import Distribution, Gaussian
from offbeat.algos.nets.observation import Observation
from offbeat.core.frozen import FrozenModule
from offbeat.core.scalers import Scalers
from offbeat.core.spaces import Continuous, Discrete, choices_of
from offbeat.core.spec import DataSpec
from offbeat.errors import InputError
from offbeat.policy.entries import Entries, checked_entries
from offbeat.policy.observations import Rows, joined, mask_inside, observation_rows

Seed = int | np.random.Generator | None

_ON_BOUND = 1e-6  # of the range
_NO_MASK = "This policy was trained with action masks. Given none, it may choose any action."
NO_DENSITY = "the policy acts on noise, so the chance of an action over all draws is not known"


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
        chosen = (distribution.sample(generator) if generator else distribution.mode()).numpy()
        space = self.spec.actions
        if isinstance(space, Continuous):
            raw = self.scalers.action.invert(chosen) if self.scalers.action else chosen
            actions = raw.clip(space.low, space.high).astype(np.float32).reshape(-1, *space.shape)
        elif isinstance(space, Discrete):
            actions = np.array(space.labels)[chosen]
        else:
            is_mixed = len({type(part.labels[0]) for part in space.parts}) > 1
            labels = [np.array(part.labels, object if is_mixed else None) for part in space.parts]
            actions = np.stack(list(map(np.take, labels, chosen.T)), axis=1)
        rows = 0 if single else slice(None)
        return actions[rows], {name: np.array(each.numpy()[rows]) for name, each in later.items()}

    def log_prob(self, obs: Any, action: Any, mask: Any = None, *, state: Entries = None) -> Any:
        """The log-probability of sampling each raw action; for continuous ones, the log-density.

        The density is that of the sample before it is clipped to the bounds.
        """
        if self.noise:
            raise InputError(f"There is no log-probability: {NO_DENSITY}.")
        distribution, single = self.distribution(obs, mask, state=state)
        space, rows = self.spec.actions, len(distribution.mode())
        if np.size(action) != rows * (len(choices_of(space)) or space.size):
            raise InputError(f"Actions of shape {np.shape(action)} do not fit {rows} observations.")
        if isinstance(space, Continuous):
            values = np.asarray(action, np.float32).reshape(rows, space.size)
            scaler = self.scalers.action
            scores = distribution.log_prob(torch.tensor(scaler.apply(values) if scaler else values))
            result = scores.numpy() - (np.log(scaler.scale).sum() if scaler else 0)
        else:
            codes = self.codes(action)
            scores = distribution.log_prob(torch.tensor(codes.clip(0)).squeeze(1))
            result = np.where((codes < 0).any(axis=1), -np.inf, scores.numpy())
        return result[0] if single else result

    def codes(self, action: Any) -> np.ndarray:
        """Discrete actions as (rows, parts) of positions among the labels, or -1."""
        choices = choices_of(self.spec.actions)
        given = np.array(action, object).reshape(-1, len(choices)).T
        return np.stack(list(map(_codes, choices, given)), axis=1)

    def log_propensity(
        self, obs: Any, action: Any, mask: Any = None, *, state: Entries = None
    ) -> Any:
        """As `log_prob`, but an action on its bound has the chance of all samples clipped to it."""
        distribution, single = self.distribution(obs, mask, state=state)
        space, scaler = self.spec.actions, self.scalers.action
        if self.noise or not (isinstance(distribution, Gaussian) and isinstance(space, Continuous)):
            return self.log_prob(obs, action, mask, state=state)
        raw = np.asarray(action, np.float32).reshape(-1, space.size)
        margin = _ON_BOUND * np.subtract(space.high, space.low)
        ends = raw <= np.float32(space.low + margin), raw >= np.float32(space.high - margin)
        scaled = scaler.apply(raw) if scaler else raw
        parts = distribution.clipped_log_probs(*map(torch.tensor, (scaled, *ends))).numpy()
        result = (parts - ~(ends[0] | ends[1]) * (np.log(scaler.scale) if scaler else 0)).sum(1)
        return result[0] if single else result

    @property
    def parts(self) -> tuple[Any, ...]:
        """Whatever in it may be the user's own code."""
        return type(self.algorithm), self.algorithm.encoder, self.embedder and self.embedder.spec

    def episode(self, state: Entries = None) -> "Episode":
        """Keeps the history and the state for one episode. `state` overrides initial entries."""
        return Episode(self, state)

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write the policy as a new folder, which `load_policy` reads."""
        from offbeat.policy.storage import save_policy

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
        if self.embedder:
            numbers, pixels = self.embedder.apply(space, numbers, pixels), None
        elif self.scalers.obs:
            numbers = self.scalers.obs.apply(numbers)
        if space.history > 1:
            numbers = windows(numbers, axes, space.history)
            pixels = None if pixels is None else windows(pixels, axes, space.history)
            axes = axes[:-1]
        elif len(axes) > 1:
            raise InputError(f"The policy takes one observation or a batch, not {axes} of them.")
        if mask is None and self.spec.has_masks:
            mask = mask_inside(self.spec.mask_fields, obs)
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
        before = checked_entries("state", state, self.initial_state, axes)
        decision = decide(self.algorithm, self.spec, self.networks, observation, draws, before)
        return *decision, not axes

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
        start = checked_entries("state", state, policy.initial_state, ())
        self.state = {name: each[0].numpy().copy() for name, each in start.items()}
        self._policy, self._space = policy, policy.spec.observations
        self._window: deque[Rows] = deque(maxlen=self._space.history)

    def act(self, obs: Any, mask: Any = None, deterministic: bool = True, seed: Seed = None) -> Any:
        rows = observation_rows(self._space, obs)
        if rows.axes:
            raise InputError("An episode takes one observation at a time.")
        self._window.append(rows)
        if mask is None and self._policy.spec.has_masks:
            mask = mask_inside(self._policy.spec.mask_fields, obs)
        seen = joined(list(self._window)) if self._space.history > 1 else rows
        action, self.state = self._policy.step(seen, mask, deterministic, seed, state=self.state)
        return action


def torch_generator(random: np.random.Generator) -> torch.Generator:
    return torch.Generator().manual_seed(int(random.integers(2**62)))


def windows(values: np.ndarray, axes: tuple[int, ...], history: int) -> np.ndarray:
    """A row for each window. A short one is an episode's start, and repeats its first entry."""
    if len(axes) not in (1, 2) or not 0 < axes[-1] <= history:
        raise InputError(
            f"The policy takes a window of the last {history} observations, oldest first, or a "
            "batch of windows. policy.episode() keeps the window for you."
        )
    frames = np.arange(axes[-1] - history, axes[-1]).clip(0)
    count, width = len(values) // axes[-1], values.shape[1]
    return values.reshape(count, axes[-1], width)[:, frames].reshape(count, history * width)


def _codes(choice: Discrete, labels: np.ndarray) -> list[int]:
    position = {label: index for index, label in enumerate(choice.labels)}
    return [position.get(label, -1) for label in labels.tolist()]
