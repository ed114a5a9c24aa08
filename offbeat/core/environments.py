"""The optional Gymnasium environment: making it, and reading its bounds and time limit."""

import warnings
from contextlib import closing
from dataclasses import dataclass
from math import prod
from typing import TYPE_CHECKING, Self

from offbeat.core import spaces
from offbeat.core.spaces import MASK_KEY, ActionSpace, Continuous, Discrete, ObservationSpace
from offbeat.core.spec import floats
from offbeat.errors import InputError, listing

if TYPE_CHECKING:  # importing it is slow, and sets a variable in the environment
    import gymnasium as gym


def make_env(env_id: str, time_limit: int | None = None) -> "gym.Env":
    import gymnasium as gym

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
    mask_size: int = 0  # of the observation, if it holds a mask

    @classmethod
    def read(cls, env_id: str) -> Self:
        import gymnasium as gym

        with closing(make_env(env_id)) as env:
            time_limit = env.spec.max_episode_steps if env.spec else None
            size = _observation_size(env_id, env.observation_space)
            actions, space = _action_space(env_id, env.action_space), env.observation_space
            is_masked = isinstance(space, gym.spaces.Dict) and MASK_KEY in space.spaces
            return cls(env_id, size, actions, time_limit, is_masked * actions.size)

    def check_fits(self, observations: ObservationSpace, actions: ActionSpace, owner: str) -> None:
        """Refuse the spaces of `owner`, a log or a policy, unless this environment has them too."""
        size = observations.raw_size + observations.pixels
        is_comparable = not observations.is_empty and not observations.derivation
        if is_comparable and self.observation_size not in (size, size + self.mask_size):
            raise InputError(
                f"--env {self.id} gives observations of {self.observation_size} numbers, "
                f"but {owner} has {size}."
            )
        if isinstance(actions, spaces.CandidateSet):
            raise InputError(f"--env {self.id} lists no candidates, which {owner} chooses among.")
        given, taken = spaces.choices_of(actions), spaces.choices_of(self.actions)
        if given and len(given) == len(taken):
            for choice, possible in zip(given, taken, strict=True):
                if unknown := [label for label in choice.labels if label not in possible.labels]:
                    raise InputError(
                        f"--env {self.id} takes the actions {listing(possible.labels)}, "
                        f"but {owner} also has {listing(unknown)}."
                    )
        elif (actions.kind, actions.size) != (self.actions.kind, self.actions.size):
            raise InputError(
                f"--env {self.id} takes actions that are {self.actions}, "
                f"but those of {owner} are {actions}."
            )


def _observation_size(env_id: str, space: "gym.Space") -> int:
    import gymnasium as gym

    if isinstance(space, gym.spaces.Dict | gym.spaces.Tuple):
        parts = space.values() if isinstance(space, gym.spaces.Dict) else space
        return sum(_observation_size(env_id, part) for part in parts)
    if space.shape is None:
        raise InputError(f"--env {env_id}: observations of type {space} are not supported.")
    return prod(space.shape)


def _action_space(env_id: str, space: "gym.Space") -> ActionSpace:
    import gymnasium as gym

    if isinstance(space, gym.spaces.Discrete):
        return Discrete(tuple(range(int(space.start), int(space.start + space.n))))
    if isinstance(space, gym.spaces.MultiDiscrete):
        spans = zip(space.start.ravel().tolist(), space.nvec.ravel().tolist(), strict=True)
        return spaces.space_of_choices([Discrete(tuple(range(low, low + n))) for low, n in spans])
    if isinstance(space, gym.spaces.MultiBinary):
        return spaces.space_of_choices([Discrete((0, 1))] * prod(space.shape))
    if isinstance(space, gym.spaces.Box):
        return Continuous(space.shape, floats(space.low), floats(space.high))
    raise InputError(
        f"--env {env_id}: actions must be Discrete, MultiDiscrete, MultiBinary or Box, not {space}."
    )
