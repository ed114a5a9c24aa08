"""A trained policy: raw observations in, raw actions out."""

import os
from collections.abc import Mapping
from copy import deepcopy
from typing import Any

import numpy as np
import torch
from torch import nn

from offbeat.algos.base import Algorithm
from offbeat.algos.distributions import Categorical, Distribution
from offbeat.errors import InputError
from offbeat.policy.observations import observation_rows
from offbeat.scalers import Scalers
from offbeat.spaces import Continuous, Discrete
from offbeat.spec import DataSpec


class Policy:
    """Acts on the CPU, in the log's own units. It holds no state between calls."""

    def __init__(
        self,
        algorithm: Algorithm,
        spec: DataSpec,
        networks: Mapping[str, nn.Module],
        scalers: Scalers,
    ) -> None:
        self.algorithm, self.spec, self.scalers = algorithm, spec, scalers
        self.networks = {
            name: deepcopy(network).cpu().requires_grad_(False).eval()
            for name, network in networks.items()
        }

    def act(
        self,
        obs: Any,
        mask: Any = None,
        deterministic: bool = True,
        seed: int | np.random.Generator | None = None,
    ) -> Any:
        """The action for one observation, or an array of them for a batch.

        `obs` is an array, or a mapping from the log's column names. `mask` marks the discrete
        actions that are allowed. `seed` makes sampling repeatable.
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
        if isinstance(space, Discrete):
            actions = np.array(space.labels)[chosen]
        else:
            raw = self.scalers.action.invert(chosen) if self.scalers.action else chosen
            actions = raw.clip(space.low, space.high).astype(np.float32).reshape(-1, *space.shape)
        return actions[0] if single else actions

    def log_prob(self, obs: Any, action: Any, mask: Any = None) -> Any:
        """The log-probability of sampling each raw action; for continuous ones, the log-density.

        The density is that of the sample before it is clipped to the bounds.
        """
        distribution, single = self._distribution(obs, mask)
        space, rows = self.spec.actions, len(distribution.mode())
        if np.size(action) != rows * (1 if isinstance(space, Discrete) else space.size):
            raise InputError(f"Actions of shape {np.shape(action)} do not fit {rows} observations.")
        if isinstance(space, Continuous):
            values = np.asarray(action, np.float32).reshape(rows, space.size)
            scaler = self.scalers.action
            scores = distribution.log_prob(torch.tensor(scaler.apply(values) if scaler else values))
            result = scores.numpy() - (np.log(scaler.scale).sum() if scaler else 0)
        else:
            position = {label: index for index, label in enumerate(space.labels)}
            codes = np.array([position.get(label, -1) for label in np.ravel(action).tolist()], int)
            scores = distribution.log_prob(torch.tensor(codes.clip(0)))
            result = np.where(codes < 0, -np.inf, scores.numpy())
        return result[0] if single else result

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write the policy as a new folder, which `load_policy` reads."""
        from offbeat.policy.storage import save_policy

        save_policy(self, folder)

    def _distribution(self, obs: Any, mask: Any) -> tuple[Distribution, bool]:
        rows, single = observation_rows(self.spec.observations, obs)
        scaled = self.scalers.obs.apply(rows) if self.scalers.obs else rows
        distribution = self.algorithm.act(self.networks, torch.tensor(scaled))
        if mask is None:
            return distribution, single
        if not isinstance(distribution, Categorical):
            raise InputError("A mask applies to discrete actions only.")
        allowed, shape = np.asarray(mask, bool), tuple(distribution.logits.shape)
        if allowed.shape not in (shape, shape[1:]):
            raise InputError(f"The mask should have shape {shape[single:]}, not {allowed.shape}.")
        if not allowed.any(axis=-1).all():
            raise InputError("The mask allows no action at all.")
        return distribution.masked(torch.tensor(allowed)), single
