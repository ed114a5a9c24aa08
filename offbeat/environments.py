"""The optional Gymnasium environment: making it, and reading its bounds and time limit."""

import warnings
from contextlib import closing
from dataclasses import dataclass
from math import prod
from typing import Self

import gymnasium as gym

from offbeat.errors import InputError, listing
from offbeat.spaces import ActionSpace, Continuous, Discrete, ObservationSpace
from offbeat.spec import floats


def make_env(env_id: str, time_limit: int | None = None) -> gym.Env:
    try:
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            return gym.make(env_id, max_episode_steps=time_limit, disable_env_checker=True)
    except (gym.error.Error, ImportError) as error:
        raise InputError(f"--env {env_id}: {error}") from error


@dataclass(frozen=True)
class EnvFacts:
    """What an environment says about itself."""

    id: str
    observation_size: int
    actions: ActionSpace
    time_limit: int | None

    @classmethod
    def read(cls, env_id: str) -> Self:
        with closing(make_env(env_id)) as env:
            time_limit = env.spec.max_episode_steps if env.spec else None
            size = _observation_size(env_id, env.observation_space)
            return cls(env_id, size, _action_space(env_id, env.action_space), time_limit)

    def check_fits(self, observations: ObservationSpace, actions: ActionSpace, owner: str) -> None:
        """Refuse the spaces of `owner`, a log or a policy, unless this environment has them too."""
        if observations.size != self.observation_size:
            raise InputError(
                f"--env {self.id} gives observations of {self.observation_size} numbers, "
                f"but {owner} has {observations.size}."
            )
        if isinstance(actions, Discrete) and isinstance(self.actions, Discrete):
            if unknown := [label for label in actions.labels if label not in self.actions.labels]:
                raise InputError(
                    f"--env {self.id} takes the actions {listing(self.actions.labels)}, "
                    f"but {owner} also has {listing(unknown)}."
                )
        elif (actions.kind, actions.size) != (self.actions.kind, self.actions.size):
            raise InputError(
                f"--env {self.id} takes actions that are {self.actions}, "
                f"but those of {owner} are {actions}."
            )


def _observation_size(env_id: str, space: gym.Space) -> int:
    if isinstance(space, gym.spaces.Dict | gym.spaces.Tuple):
        parts = space.values() if isinstance(space, gym.spaces.Dict) else space
        return sum(_observation_size(env_id, part) for part in parts)
    if space.shape is None:
        raise InputError(f"--env {env_id}: observations of type {space} are not supported.")
    return prod(space.shape)


def _action_space(env_id: str, space: gym.Space) -> ActionSpace:
    if isinstance(space, gym.spaces.Discrete):
        return Discrete(tuple(range(int(space.start), int(space.start + space.n))))
    if isinstance(space, gym.spaces.Box):
        return Continuous(space.shape, floats(space.low), floats(space.high))
    raise InputError(f"--env {env_id}: actions must be Discrete or Box, not {space}.")
