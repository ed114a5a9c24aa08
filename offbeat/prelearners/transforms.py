"""Transforms that scale columns or look one step ahead."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import numpy as np

from offbeat.core import scalers
from offbeat.core.scalers import Affine, Scalers
from offbeat.core.spaces import Continuous, field_offsets
from offbeat.core.spec import DataSpec
from offbeat.errors import InputError, suggestion
from offbeat.prelearners.episodes import Episodes


class Transform:
    """One step of a pre-learner. A plain `function(episodes, spec)` will do as well."""

    def __call__(self, episodes: Episodes, spec: DataSpec) -> Episodes:
        raise NotImplementedError

    def record(self, applied: Scalers, spec: DataSpec) -> Scalers:
        """Add to `applied` whatever a policy has to repeat or undo."""
        return applied

    def seen_as(self, spec: DataSpec) -> DataSpec:
        """The spec that networks for this transform's output are built from."""
        return spec


TransformLike = Transform | Callable[[Episodes, DataSpec], Episodes]


@dataclass(frozen=True)
class ScaleObservations(Transform):
    """Standardise observations by the statistics of the training rows."""

    def __call__(self, episodes: Episodes, spec: DataSpec) -> Episodes:
        refuse_after(episodes, "final_obs", "ScaleObservations", "ReturnToGo")
        scaler = scalers.standardise_observations(spec)
        present = [name for name in ("obs", "next_obs") if name in episodes]
        return episodes.with_columns(**{name: scaler.apply(episodes[name]) for name in present})

    def record(self, applied: Scalers, spec: DataSpec) -> Scalers:
        return replace(applied, obs=scalers.standardise_observations(spec))


@dataclass(frozen=True)
class ScaleRewards(Transform):
    """`(reward - shift) / scale`. The default scale is the rewards' root mean square."""

    scale: float | None = None
    shift: float = 0.0

    def __post_init__(self) -> None:
        if self.scale is not None and not 0 < self.scale < np.inf:
            raise InputError(f"The scale of rewards must be a positive number, not {self.scale}.")

    def __call__(self, episodes: Episodes, spec: DataSpec) -> Episodes:
        refuse_after(episodes, "return_to_go", "ScaleRewards", "ReturnToGo")
        refuse_after(episodes, "steps", "ScaleRewards", "NStep")
        return episodes.with_columns(reward=self._scaler(spec).apply(episodes["reward"]))

    def record(self, applied: Scalers, spec: DataSpec) -> Scalers:
        return replace(applied, reward=self._scaler(spec))

    def _scaler(self, spec: DataSpec) -> Affine:
        scale = scalers.unit_rewards(spec).scale if self.scale is None else (self.scale,)
        return Affine((self.shift,), scale)


@dataclass(frozen=True)
class ScaleActions(Transform):
    """Map continuous actions from their bounds to [-1, 1], clipping any that lie outside."""

    def __call__(self, episodes: Episodes, spec: DataSpec) -> Episodes:
        space = spec.actions
        if not isinstance(space, Continuous):
            return episodes
        columns = {name: episodes[name] for name in ("action", "next_action") if name in episodes}
        if not space.logged_normalized:
            scaler = scalers.unit_actions(space)
            columns = {name: scaler.apply(values) for name, values in columns.items()}
        return episodes.with_columns(**{name: a.clip(-1, 1) for name, a in columns.items()})

    def record(self, applied: Scalers, spec: DataSpec) -> Scalers:
        if not isinstance(spec.actions, Continuous):
            return applied
        return replace(applied, action=scalers.unit_actions(spec.actions))


@dataclass(frozen=True)
class NextAction(Transform):
    """Add `next_action`, the action logged at `next_obs`.

    Where the log has none, `has_next_action` is 0 and the action before stands in.
    """

    def __call__(self, episodes: Episodes, spec: DataSpec) -> Episodes:
        following = np.arange(len(episodes)) + episodes.columns.get("steps", 1)
        last = episodes.last_of(episodes.has_action)
        return episodes.with_columns(
            next_action=episodes["action"][np.minimum(following, last)],
            has_next_action=(following <= last).astype(np.float32),
        )


@dataclass(frozen=True)
class PassThrough(Transform):
    """Copy columns, or fields of the observation, under new names and before they are scaled."""

    sources: Mapping[str, str]

    def __call__(self, episodes: Episodes, spec: DataSpec) -> Episodes:
        fields, rows = spec.observations.fields, len(episodes)
        known = {
            field.name: episodes["obs"][:, at : at + field.size].reshape(rows, *field.shape)
            for at, field in zip(field_offsets(fields), fields, strict=True)
            if field.name in self.sources.values()
        }
        known |= {"episode": episodes.episode, "step": episodes.step, **episodes.columns}
        for name, source in self.sources.items():
            if source not in known:
                hint = suggestion(source, sorted({*known, *(field.name for field in fields)}))
                raise InputError(
                    f"The source of the column {name}, {source!r}, is not kept. {hint}"
                )
        return episodes.with_columns(**{name: known[each] for name, each in self.sources.items()})


def refuse_after(episodes: Episodes, column: str, transform: str, earlier: str) -> None:
    if column in episodes:
        raise InputError(f"{transform} must come before {earlier} in the list of transforms.")
