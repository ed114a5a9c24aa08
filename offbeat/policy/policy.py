"""A trained policy: raw observations in, raw actions out."""

import os
from collections import deque
from collections.abc import Mapping
from copy import deepcopy
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from offbeat.algos.base import Algorithm
from offbeat.algos.distributions import Distribution
from offbeat.algos.observation import Observation
from offbeat.errors import InputError
from offbeat.frozen import FrozenModule
from offbeat.policy.observations import Rows, joined, observation_rows
from offbeat.scalers import Scalers
from offbeat.spaces import MASK_KEY, Continuous, Discrete, choices_of
from offbeat.spec import DataSpec

Seed = int | np.random.Generator | None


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

    def act(self, obs: Any, mask: Any = None, deterministic: bool = True, seed: Seed = None) -> Any:
        """The action for one observation, or an array of them for a batch.

        `obs` is an array, or a mapping from the log's column names. A policy with a history takes
        a window of them, oldest first, in place of each. `mask` marks the discrete actions that
        are allowed. `seed` makes sampling repeatable.
        """
        distribution, single = self._distribution(obs, mask)
        if deterministic:
            chosen = distribution.mode().numpy()
        else:
            generator = torch.Generator().manual_seed(
                int(np.random.default_rng(seed).integers(2**62))
            )
            chosen = distribution.sample(generator).numpy()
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
        return actions[0] if single else actions

    def log_prob(self, obs: Any, action: Any, mask: Any = None) -> Any:
        """The log-probability of sampling each raw action; for continuous ones, the log-density.

        The density is that of the sample before it is clipped to the bounds.
        """
        distribution, single = self._distribution(obs, mask)
        space, rows = self.spec.actions, len(distribution.mode())
        if np.size(action) != rows * (len(choices_of(space)) or space.size):
            raise InputError(f"Actions of shape {np.shape(action)} do not fit {rows} observations.")
        if isinstance(space, Continuous):
            values = np.asarray(action, np.float32).reshape(rows, space.size)
            scaler = self.scalers.action
            scores = distribution.log_prob(torch.tensor(scaler.apply(values) if scaler else values))
            result = scores.numpy() - (np.log(scaler.scale).sum() if scaler else 0)
        else:
            given = np.array(action, object).reshape(rows, -1).T
            codes = np.stack(list(map(_codes, choices_of(space), given)), axis=1)
            scores = distribution.log_prob(torch.tensor(codes.clip(0)).squeeze(1))
            result = np.where((codes < 0).any(axis=1), -np.inf, scores.numpy())
        return result[0] if single else result

    def episode(self) -> "Episode":
        """A helper that keeps the history through one episode."""
        return Episode(self)

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write the policy as a new folder, which `load_policy` reads."""
        from offbeat.policy.storage import save_policy

        save_policy(self, folder)

    def _distribution(self, obs: Any, mask: Any) -> tuple[Distribution, bool]:
        space = self.spec.observations
        rows = obs if isinstance(obs, Rows) else observation_rows(space, obs)
        numbers, pixels, axes = rows.numbers, rows.pixels if space.images else None, rows.axes
        if self.embedder:
            numbers, pixels = self.embedder.apply(space, numbers, pixels), None
        elif self.scalers.obs:
            numbers = self.scalers.obs.apply(numbers)
        if space.history > 1:
            numbers = _windows(numbers, axes, space.history)
            pixels = None if pixels is None else _windows(pixels, axes, space.history)
            axes = axes[:-1]
        elif len(axes) > 1:
            raise InputError(f"The policy takes one observation or a batch, not {axes} of them.")
        if mask is None and self.spec.has_masks:
            mask = _mask_inside(obs, space.history > 1)
        observation = Observation(
            torch.tensor(numbers),
            None if pixels is None else torch.tensor(pixels),
            None if mask is None else self._allowed(mask, axes),
        )
        return self.algorithm.act(self.networks, observation), not axes

    def _allowed(self, mask: Any, axes: tuple[int, ...]) -> Tensor:
        if not isinstance(self.spec.actions, Discrete):
            raise InputError("A mask applies to discrete actions only.")
        allowed, shape = np.asarray(mask, bool), (*axes, self.spec.actions.size)
        if allowed.shape not in (shape, shape[-1:]):
            raise InputError(f"The mask should have shape {shape}, not {allowed.shape}.")
        if not allowed.any(axis=-1).all():
            raise InputError("The mask allows no action at all.")
        return torch.tensor(allowed)


class Episode:
    """Takes one observation at a time, whether or not its policy needs a history."""

    def __init__(self, policy: Policy) -> None:
        self._policy, self._space = policy, policy.spec.observations
        self._window: deque[Rows] = deque(maxlen=self._space.history)

    def act(self, obs: Any, mask: Any = None, deterministic: bool = True, seed: Seed = None) -> Any:
        rows = observation_rows(self._space, obs)
        if rows.axes:
            raise InputError("An episode takes one observation at a time.")
        self._window.append(rows)
        if mask is None and self._policy.spec.has_masks:
            mask = _mask_inside(obs, is_window=False)
        seen = joined(list(self._window)) if self._space.history > 1 else rows
        return self._policy.act(seen, mask, deterministic, seed)


def _windows(values: np.ndarray, axes: tuple[int, ...], history: int) -> np.ndarray:
    """A row for each window. A short one is an episode's start, and repeats its first entry."""
    if len(axes) not in (1, 2) or not 0 < axes[-1] <= history:
        raise InputError(
            f"The policy takes a window of the last {history} observations, oldest first, or a "
            "batch of windows. policy.episode() keeps the window for you."
        )
    frames = np.arange(axes[-1] - history, axes[-1]).clip(0)
    width = values.shape[1]
    return values.reshape(-1, axes[-1], width)[:, frames].reshape(-1, history * width)


def _mask_inside(obs: Any, is_window: bool) -> Any:
    """The mask that the observations hold themselves, if they do; of a window, the latest."""

    def masks(each: Any) -> Any:
        if isinstance(each, list) and each:
            return None if masks(each[0]) is None else list(map(masks, each))
        return each.get(MASK_KEY) if isinstance(each, Mapping) else None

    found = masks(obs)
    return np.asarray(found)[..., -1, :] if is_window and found is not None else found


def _codes(choice: Discrete, labels: np.ndarray) -> list[int]:
    position = {label: index for index, label in enumerate(choice.labels)}
    return [position.get(label, -1) for label in labels.tolist()]
