"""The stage between prepared shards and learners."""

import pkgutil
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cached_property
from typing import Any, Protocol, Self

import numpy as np

from offbeat.errors import InputError, listing
from offbeat.prelearners.episodes import Episodes
from offbeat.prelearners.returns import NStep, ReturnToGo
from offbeat.prelearners.transforms import (
    NextAction,
    ScaleActions,
    ScaleObservations,
    ScaleRewards,
    Transform,
    TransformLike,
)
from offbeat.scalers import Scalers
from offbeat.spec import DataSpec

# Scaling twice would escape the policy's scalers, and a second NStep would count rewards twice.
_ONCE_ONLY = (ScaleObservations, ScaleActions, ScaleRewards, NStep)


class Consumer(Protocol):
    """What a pre-learner needs to know of an algorithm."""

    @property
    def gamma(self) -> float: ...

    def columns(self) -> tuple[str, ...]: ...


class OfflinePreLearner:
    """Maps a block of episodes to flat training columns, inside a Ray Data task.

    It adds `discount` (`gamma`, or 0 at a termination), applies `transforms` in order and returns
    the rows to train on. Subclasses override `transform`. `module_spec`, a function or its
    "package.module:name", builds a frozen torch module that they can use as `self.module`.
    """

    def __init__(
        self,
        spec: DataSpec,
        transforms: Sequence[TransformLike] | None = None,
        module_spec: str | Callable[[], Any] | None = None,
        module_state: Mapping[str, Any] | None = None,
        *,
        gamma: float = 0.99,
        columns: Collection[str] | None = None,
    ) -> None:
        if not 0 <= gamma <= 1:
            raise InputError(f"gamma must be from 0 to 1, not {gamma}.")
        self.spec, self.gamma, self.columns = spec, gamma, columns
        self.transforms = (
            (ScaleObservations(), ScaleActions()) if transforms is None else tuple(transforms)
        )
        self.module_spec, self.module_state = module_spec, module_state
        for kind in _ONCE_ONLY:
            if sum(isinstance(transform, kind) for transform in self.transforms) > 1:
                raise InputError(f"{kind.__name__} is in the list of transforms more than once.")

    @classmethod
    def for_algorithm(
        cls,
        algorithm: Consumer,
        spec: DataSpec,
        *,
        scale_observations: bool = True,
        scale_rewards: bool = True,
        n_step: int = 1,
        transforms: Sequence[TransformLike] = (),
        **arguments: Any,
    ) -> Self:
        """A pre-learner that makes just the columns that `algorithm` reads.

        `transforms` run first, on the log's raw units.
        """
        columns = algorithm.columns()
        standard: list[tuple[bool, TransformLike]] = [
            (scale_observations, ScaleObservations()),
            (True, ScaleActions()),
            (scale_rewards and bool({"reward", "return_to_go"} & set(columns)), ScaleRewards()),
            ("return_to_go" in columns, ReturnToGo()),
            (n_step != 1, NStep(n_step)),
            ("next_action" in columns, NextAction()),
        ]
        chosen = [*transforms, *(transform for wanted, transform in standard if wanted)]
        return cls(spec, chosen, gamma=algorithm.gamma, columns=columns, **arguments)

    def __call__(self, episodes: Episodes) -> dict[str, np.ndarray]:
        done = self.process(episodes)
        names = list(done.columns if self.columns is None else self.columns)
        if missing := [name for name in names if name not in done]:
            raise InputError(
                f"No transform of the pre-learner makes the column {listing(missing)}."
            )
        if "weight" in done and "weight" not in names:
            names.append("weight")
        columns = {name: _single_precision(done[name]) for name in names}
        if done.keep.all():
            return columns
        rows = np.flatnonzero(done.keep)  # `take` is much faster than a mask on a matrix
        return {name: values.take(rows, axis=0) for name, values in columns.items()}

    def process(self, episodes: Episodes) -> Episodes:
        """The episodes with every transform applied, before any row or column is left out."""
        discount = np.where(episodes["terminated"], 0.0, self.gamma)
        return self.transform(episodes.with_columns(discount=discount))

    def transform(self, episodes: Episodes) -> Episodes:
        for transform in self.transforms:
            episodes = transform(episodes, self.spec)
            if not isinstance(episodes, Episodes):
                name = getattr(transform, "__name__", type(transform).__name__)
                raise InputError(
                    f"The transform {name} must return Episodes, not {type(episodes).__name__}."
                )
        return episodes

    @property
    def scalers(self) -> Scalers:
        """The scaling that a policy trained on this pre-learner's output must carry."""
        applied = Scalers()
        for transform in self.transforms:
            if isinstance(transform, Transform):
                applied = transform.record(applied, self.spec)
        return applied

    @property
    def needs_whole_episodes(self) -> bool:
        return any(isinstance(transform, ReturnToGo) for transform in self.transforms)

    @property
    def steps_ahead(self) -> int:
        return max((each.n for each in self.transforms if isinstance(each, NStep)), default=1)

    @cached_property
    def module(self) -> Any:
        """The frozen module, built in the process that first uses it."""
        if self.module_spec is None:
            raise ValueError("This pre-learner was given no module_spec.")
        import torch

        spec = self.module_spec
        module = (pkgutil.resolve_name(spec) if isinstance(spec, str) else spec)()
        if self.module_state is not None:
            state = self.module_state
            module.load_state_dict({name: torch.as_tensor(state[name]) for name in state})
        return module.requires_grad_(False).eval()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "module"}


def _single_precision(values: np.ndarray) -> np.ndarray:
    return values.astype(np.float32) if values.dtype == np.float64 else values
