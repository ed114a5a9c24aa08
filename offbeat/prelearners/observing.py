"""Transforms that change what a network sees of an observation, or what it is rewarded by."""

from dataclasses import dataclass, replace

import numpy as np

from offbeat.core.frozen import FrozenModule
from offbeat.core.spec import DataSpec
from offbeat.errors import InputError
from offbeat.prelearners.episodes import Episodes
from offbeat.prelearners.transforms import Transform, refuse_after


@dataclass(frozen=True)
class History(Transform):
    """Make each observation the last `k`, oldest first. An episode's first fills in before it."""

    k: int

    def __post_init__(self) -> None:
        if self.k < 1:
            raise InputError(f"history must be at least 1, not {self.k}.")

    def __call__(self, episodes: Episodes, spec: DataSpec) -> Episodes:
        refuse_after(episodes, "steps", "History", "NStep")
        refuse_after(episodes, "final_obs", "History", "ReturnToGo")
        first = np.flatnonzero(episodes.starts)[episodes.episode]
        latest = np.arange(len(episodes))[:, None] + np.arange(1 - self.k, 1)
        window = np.maximum(latest, first[:, None])
        changed = {}
        for name in filter(episodes.__contains__, ("obs", "pixels")):
            width = episodes[name].shape[1]
            changed[name] = episodes[name].take(window, axis=0).reshape(-1, self.k * width)
            but_oldest = changed[name][:, width:]
            changed[f"next_{name}"] = np.hstack([but_oldest, episodes[f"next_{name}"]])
        return episodes.with_columns(**changed)

    def seen_as(self, spec: DataSpec) -> DataSpec:
        return replace(spec, observations=replace(spec.observations, history=self.k))


@dataclass(frozen=True)
class Embed(Transform):
    """Replace each raw observation with what a frozen module makes of it, as the policy will."""

    module: FrozenModule

    def __post_init__(self) -> None:
        if not isinstance(self.module.spec, type):
            raise InputError("To embed, module_spec must be a module's class: a policy names it.")

    def __call__(self, episodes: Episodes, spec: DataSpec) -> Episodes:
        columns = dict(episodes.columns)
        for prefix in ("", "next_"):
            raw = columns[f"{prefix}obs"], columns.pop(f"{prefix}pixels", None)
            columns[f"{prefix}obs"] = self.module.apply(spec.observations, *raw)
        return replace(episodes, columns=columns)

    def seen_as(self, spec: DataSpec) -> DataSpec:
        space = spec.observations
        blank = np.zeros((1, space.size), np.float32), np.zeros((1, space.pixels), np.uint8)
        size = self.module.apply(space, *blank).shape[1]
        return replace(spec, observations=replace(space, embedding=size))


@dataclass(frozen=True)
class Relabel(Transform):
    """Replace each reward with what a frozen module makes of the raw observation and action."""

    module: FrozenModule

    def __call__(self, episodes: Episodes, spec: DataSpec) -> Episodes:
        raw = episodes["obs"], episodes.columns.get("pixels"), episodes["action"]
        reward = self.module.apply(spec.observations, *raw)
        if reward.shape[1] != 1:
            raise InputError(f"A reward module gives one number a row, not {reward.shape[1]}.")
        return episodes.with_columns(reward=reward[:, 0])
