"""The stage between prepared shards and learners."""

from collections.abc import Callable, Collection, Mapping, Sequence
from copy import copy
from dataclasses import replace
from typing import Any, Literal, Protocol, Self

import numpy as np

from offbeat.core.columns import EPISODE_NUMBER, STEP_NUMBER, Column
from offbeat.core.frames import FRAMES, tabled
from offbeat.core.frozen import FrozenModule
from offbeat.core.offers import Offers
from offbeat.core.scalers import Scalers
from offbeat.core.spaces import parts_of
from offbeat.core.spec import DataSpec
from offbeat.errors import InputError, SettingError, listing
from offbeat.prelearners.chunks import Chunk
from offbeat.prelearners.episodes import Episodes
from offbeat.prelearners.observing import Embed, History, Relabel
from offbeat.prelearners.returns import NStep, ReturnToGo
from offbeat.prelearners.transforms import (
    NextAction,
    PassThrough,
    ScaleActions,
    ScaleObservations,
    ScaleRewards,
    Transform,
    TransformLike,
)

# Scaling twice would escape the policy's scalers, and a second NStep would count rewards twice.
_ONCE_ONLY = (ScaleObservations, ScaleActions, ScaleRewards, NStep, History, Embed, Chunk)
# These move an image from row to row or leave it alone, so its position can stand in for it.
_BLIND = (*{*_ONCE_ONLY} - {Embed}, ReturnToGo, NextAction)
_MOVING = (History, ReturnToGo)


class Consumer(Protocol):
    """What a pre-learner needs to know of an algorithm."""

    @property
    def gamma(self) -> float: ...

    def columns(self) -> tuple[str, ...]: ...

    def n_step(self, spec: DataSpec) -> int: ...


class OfflinePreLearner:
    """Maps a block of episodes to flat training columns, inside a Ray Data task.

    It adds `discount` (`gamma`, or 0 at a termination), applies `transforms` in order and returns
    the rows to train on. Subclasses override `transform`. `module_spec`, a function or its
    "package.module:name", builds a frozen torch module that they can use as `self.module`.
    With `top_fraction`, only that share of the episodes is streamed: those with the best returns.
    Networks are built from `self.spec`, which also says what the transforms make of observations.
    """

    declared: Mapping[str, Column] = {}  # the algorithm's extra columns
    optional: tuple[str, ...] = ()  # columns that it takes if the log has them
    random_shift = 0  # the most pixels that a learner moves the images of its batches by

    def __init__(
        self,
        spec: DataSpec,
        transforms: Sequence[TransformLike] | None = None,
        module_spec: str | Callable[[], Any] | None = None,
        module_state: Mapping[str, Any] | None = None,
        *,
        gamma: float = 0.99,
        columns: Collection[str] | None = None,
        top_fraction: float = 1.0,
    ) -> None:
        if not 0 <= gamma <= 1:
            raise InputError(f"gamma must be from 0 to 1, not {gamma}.")
        if not 0 < top_fraction <= 1 or (top_fraction < 1 and not spec.has_rewards):
            raise InputError("top_fraction must be above 0 and at most 1, and it needs rewards.")
        self.spec, self.gamma, self.columns, self.top_fraction = spec, gamma, columns, top_fraction
        self.transforms = (
            (ScaleObservations(), ScaleActions()) if transforms is None else tuple(transforms)
        )
        self.module_spec, self.module_state = module_spec, module_state
        self._frozen = None if module_spec is None else FrozenModule(module_spec, module_state)
        _check_order(self.transforms)
        for transform in self.transforms:
            if isinstance(transform, Transform):
                self.spec = transform.seen_as(self.spec)

    @classmethod
    def for_algorithm(
        cls,
        algorithm: Consumer,
        spec: DataSpec,
        *,
        scale_observations: bool = True,
        scale_rewards: bool = True,
        n_step: int | None = None,
        history: int = 1,
        chunk: int = 1,
        random_shift: int = 0,
        reward_scale: float | None = None,
        reward_shift: float = 0.0,
        module_use: Literal["embed", "reward"] | None = None,
        transforms: Sequence[TransformLike] = (),
        **arguments: Any,
    ) -> Self:
        """A pre-learner that makes just the columns that `algorithm` reads.

        `transforms` run first, on the log's raw units. With `module_use`, the frozen module then
        embeds the observations or gives the rewards, which are not scaled after that.
        """
        declared = dict(getattr(algorithm, "extra_columns", lambda spec: {})(spec))
        if getattr(algorithm, "has_sampler", False):
            declared[EPISODE_NUMBER] = Column(dtype="int64", source="episode")
            declared[STEP_NUMBER] = Column(dtype="int64", source="step")
        columns = tuple(dict.fromkeys([*algorithm.columns(), *declared]))
        if sources := {name: each.source for name, each in declared.items() if each.source}:
            transforms = [*transforms, PassThrough(sources)]
        if chunk != 1 and n_step not in (None, 1, chunk):
            raise SettingError(
                ("prelearner", "n_step"), "a row spans its chunk, so leave this out."
            )
        n_step = 1 if chunk != 1 else algorithm.n_step(spec) if n_step is None else n_step
        if module_use:
            if arguments.get("module_spec") is None:
                raise InputError("module_use needs a module_spec.")
            module = FrozenModule(arguments["module_spec"], arguments.get("module_state"))
            transforms = [*transforms, Embed(module) if module_use == "embed" else Relabel(module)]
            scale_observations &= module_use != "embed"
            scale_rewards &= module_use != "reward"
        arguments.setdefault("top_fraction", getattr(algorithm, "top_fraction", 1.0))
        reads_rewards = bool({"reward", "return_to_go"} & set(columns))
        standard: list[tuple[bool, TransformLike]] = [
            (scale_observations, ScaleObservations()),
            (True, ScaleActions()),
            (scale_rewards and reads_rewards, ScaleRewards(reward_scale, reward_shift)),
            (history != 1, History(history)),
            ("return_to_go" in columns, ReturnToGo()),
            (n_step != 1, NStep(n_step)),
            (chunk != 1, Chunk(chunk)),
            ("next_action" in columns, NextAction()),
        ]
        chosen = [*transforms, *(transform for wanted, transform in standard if wanted)]
        made = cls(spec, chosen, gamma=algorithm.gamma, columns=columns, **arguments)
        if random_shift and (module_use == "embed" or not spec.observations.images):
            raise SettingError(("prelearner", "random_shift"), "the networks see no images.")
        made.declared, made.random_shift = declared, random_shift
        made.optional = tuple(getattr(algorithm, "optional_columns", ()))
        return made

    def __call__(self, episodes: Episodes) -> dict[str, np.ndarray]:
        return self._columns_of(self.process(episodes))

    @property
    def shares_frames(self) -> bool:
        """Whether `with_shared_frames` can be used. A user's code has to see whole images."""
        space, kind = self.spec.observations, type(self)
        steps = ("__call__", "process", "transform")
        return (
            bool(space.images and not space.embedding)
            and all(getattr(kind, name) is getattr(OfflinePreLearner, name) for name in steps)
            and "obs" in (self.columns or ["obs"])
            and EPISODE_NUMBER not in self.declared
            and not any(isinstance(each, _MOVING) for each in self.transforms[: self._first_blind])
        )

    def with_shared_frames(self, episodes: Episodes) -> dict[str, np.ndarray]:
        """What a call gives, but with each image held once. See `offbeat.core.frames`."""
        seeing, blind = copy(self), copy(self)
        seeing.transforms = self.transforms[: self._first_blind]
        blind.transforms = self.transforms[self._first_blind :]
        episodes = seeing.process(episodes)
        positions = tabled(episodes["pixels"], episodes["next_pixels"])
        frames, tail = positions.pop(FRAMES), episodes.tail
        if tail and tail.final and "final_pixels" in tail.final:  # it lies in another block
            last = tail.final["final_pixels"].reshape(-1, frames.shape[1])
            final = {**tail.final, "final_pixels": len(frames) + np.arange(len(last))}
            frames = np.concatenate([frames, last])
            episodes = replace(episodes, tail=replace(tail, final=final))
        done = blind.transform(episodes.with_columns(**positions))
        return self._columns_of(done) | {FRAMES: frames}

    @property
    def _first_blind(self) -> int:
        seeing = (at + 1 for at, each in enumerate(self.transforms) if type(each) not in _BLIND)
        return max(seeing, default=0)

    def _columns_of(self, done: Episodes) -> dict[str, np.ndarray]:
        if "candidates" in done:
            done = self.with_padded_candidates(done)
        names = list(done.columns if self.columns is None else self.columns)
        if missing := [name for name in names if name not in done]:
            raise InputError(
                f"No transform of the pre-learner makes the column {listing(missing)}."
            )
        wanted = (*names, "weight", *self.optional)
        parts = [part for name in wanted for part in parts_of(name) if part in done]
        columns = {name: self._typed(name, done[name]) for name in parts}
        if done.keep.all():
            return columns
        rows = np.flatnonzero(done.keep)  # `take` is much faster than a mask on a matrix
        return {name: values.take(rows, axis=0) for name, values in columns.items()}

    def with_padded_candidates(self, episodes: Episodes) -> Episodes:
        """With lists of one length, as networks take them, and masks for the filled places."""
        width, changed = self.spec.actions.size, {}
        for prefix in ("", "next_", "final_"):
            is_read = self.columns is None or f"{prefix}obs" in self.columns
            if is_read and (name := f"{prefix}candidates") in episodes:
                action = f"{prefix}action"
                kept = episodes.columns.get(action, np.zeros(len(episodes), np.int64))
                offers, kept = Offers.of(episodes[name]).thinned(width, kept)
                changed[name], changed[f"{prefix}mask"] = offers.padded(width)
                changed |= {action: kept} if action in episodes else {}
        return episodes.with_columns(**changed)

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
        spans = [each.n for each in self.transforms if isinstance(each, NStep)]
        return max([*spans, 2 * self.spec.chunk - 1])  # the next action is a chunk too

    @property
    def parts(self) -> list[Any]:
        """Whatever of this may be the user's own code."""
        return [self, *self.transforms, *([self._frozen.spec] if self._frozen else [])]

    @property
    def embedder(self) -> FrozenModule | None:
        return next((each.module for each in self.transforms if isinstance(each, Embed)), None)

    @property
    def module(self) -> Any:
        """The frozen module, built in the process that first uses it."""
        if self._frozen is None:
            raise ValueError("This pre-learner was given no module_spec.")
        return self._frozen.module

    def _typed(self, name: str, values: np.ndarray) -> np.ndarray:
        if name in self.declared:
            return self.declared[name].fitted(name, values)
        return values.astype(np.float32) if values.dtype == np.float64 else values


def _check_order(transforms: Sequence[TransformLike]) -> None:
    def positions(kind: type) -> list[int]:
        return [at for at, transform in enumerate(transforms) if isinstance(transform, kind)]

    for kind in _ONCE_ONLY:
        if len(positions(kind)) > 1:
            raise InputError(f"{kind.__name__} is in the list of transforms more than once.")
    if positions(Embed) and positions(ScaleObservations):
        raise InputError("Embed takes raw observations, so it goes without ScaleObservations.")
    for earlier in (Embed, ScaleObservations):
        if positions(History) and positions(History) < positions(earlier):
            raise InputError(f"{earlier.__name__} must come before History in the transforms.")
