"""Arrays with two leading axes: which of them is time, and the rows that follow from that."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from offbeat.datasets.readers.base import TABLE_BYTES
from offbeat.datasets.readers.episodes import episode_id
from offbeat.datasets.readers.tensors import ArrayLike, Column, leaves, row_count
from offbeat.datasets.readers.trees import views
from offbeat.datasets.readers.trees.array_layout import (
    END_FLAG,
    EPISODE_ID,
    ArrayLayout,
    holds_steps,
    left_out_notes,
)
from offbeat.datasets.readers.trees.groups import episode_steps
from offbeat.datasets.readers.trees.nodes import Tree, values_of
from offbeat.datasets.readers.trees.stretches import ENV_COLUMN, Steps, Stretch, flat_steps
from offbeat.datasets.roles import plain
from offbeat.errors import listing

EPISODE_STEP, STEP_ENV = "episode,step", "step,env"
_BY_TIME_AXIS = (STEP_ENV, EPISODE_STEP)
_CHOICE = (
    f"Pass --axes {EPISODE_STEP} if each entry of the first axis is an episode, --axes {STEP_ENV} "
    "if it is one step of several environments, or --axes step if it is one step of one."
)
_OBS = r"(obs|observations?|states?|s)(_.+|\d+)?"
# Matched against an array's whole path. The first that fits counts.
_KINDS = {
    "reward": re.compile(r"(next_)?(r|rew(ard)?s?)"),
    "flag": re.compile(rf"(next_)?({END_FLAG.pattern}|is_last|d)"),
    "next_obs": re.compile(rf"(next|new)_{_OBS}|(obs|observation|state|s)_next(_.+)?"),
    "obs": re.compile(_OBS),
    "action": re.compile(r"a|act(ion)?s?(_.+|\d+)?"),
}
_LENGTHS = re.compile(r"((episode|ep|traj|seq)_)?len(gth)?s?")
_FILLED = re.compile(r"valids?|filled|(attention_)?masks?")


def batched_steps(arrays: Tree, label: str, given: str | None, usual: str | None = None) -> Steps:
    """The steps of arrays that may have a second leading axis.

    `usual` is how the arrays' writer most often means them, and holds if they show nothing else.
    """
    if given == "step":
        return flat_steps(arrays, label)
    batch = _Batch(arrays)
    if given:
        return _steps(batch, given, label)
    if not batch.may_have_two_axes():
        return flat_steps(arrays, label)
    shapes = f"The arrays' shapes begin with {batch.shape}"
    if found := batch.evidence():
        axes, reason = found
        return _steps(batch, axes, label).declaring(
            notes=[f"{shapes}, read as ({axes.replace(',', ', ')}) because {reason}."]
        )
    has_rewards = bool(batch.of("reward"))
    if usual and not batch.has_inner_ends:
        said = [f"{shapes}, read as ({usual.replace(',', ', ')}), as is usual here. {_CHOICE}"]
        steps = _steps(batch, usual, label)
        return steps.declaring(notes=said) if has_rewards else steps.declaring(warnings=said)
    if has_rewards:
        raise ValueError(f"{shapes.lower()}, and nothing shows which axis is time. {_CHOICE}")
    warning = (
        f"{shapes}. Each of the {batch.shape[0]:,} entries is taken as one step, although the "
        f"second axis could be time, or environments. {_CHOICE}"
    )
    return flat_steps(arrays, label).declaring(warnings=[warning])


@dataclass
class _Batch:
    arrays: Tree

    @cached_property
    def _kinds(self) -> list[tuple[str | None, ArrayLike]]:
        return [
            (next((kind for kind, name in _KINDS.items() if name.fullmatch(path)), None), array)
            for path, array in _paths(self.arrays)
            if array.shape
        ]

    def of(self, *kinds: str) -> list[ArrayLike]:
        return [array for kind, array in self._kinds if kind in kinds]

    @cached_property
    def shape(self) -> tuple[int, ...]:
        """The two leading axes, or fewer if there are no two."""
        telling = self.of("reward") or self.of("action") or [array for _, array in self._kinds]
        counts = Counter(array.shape[:2] for array in telling)
        return min(counts, key=lambda shape: (-len(shape), -counts[shape], shape), default=())

    def may_have_two_axes(self) -> bool:
        obs, actions, rewards = self.of("obs"), self.of("action"), self.of("reward")
        if len(self.shape) < 2 or 0 in self.shape:
            return False
        outer, inner = self.shape
        if not obs or not actions:  # under other names, any long array may be one of them
            obs = [array for _, array in self._kinds if array.shape[0] >= outer]
            if len(obs) < 2 or inner == 1:
                return False
        if any(array.shape[:2] != self.shape for array in actions + rewards) or any(
            array.shape[:2] not in (self.shape, (outer + 1, inner), (outer, inner + 1))
            for array in obs
        ):
            return False
        if inner == 1:  # (N, 1) is how many flat logs hold their numbers
            return all(len(array.shape) > 2 for array in actions) and any(map(_has_cells, obs))
        flags = self.of("flag")
        if any(len(array.shape) == 1 or array.shape[1] == 1 for array in flags):
            return bool(rewards) and any(map(_has_cells, obs))
        is_image = any(array.dtype == np.uint8 and len(array.shape) <= 4 for array in obs)
        return bool(rewards or flags) or (any(map(_has_cells, obs)) and not is_image)

    def evidence(self) -> tuple[str, str] | None:
        """The axes, and what shows them."""
        outer, inner = self.shape
        if inner == 1:
            return STEP_ENV, "there is one environment"
        # Without these, the second axis may belong to the cells: several joints, or frames.
        is_batch = self.of("reward") or self.ends is not None
        if (axis := self._axis_of_next_observations()) is not None and (is_batch or axis):
            return _BY_TIME_AXIS[axis], f"the next observations go on along axis {axis}"
        if not is_batch:
            return None
        if outer == 1:
            return EPISODE_STEP, "there is one episode"
        for axis, longer in enumerate([(outer + 1, inner), (outer, inner + 1)]):
            if any(array.shape[:2] == longer for array in self.of("obs")):
                return _BY_TIME_AXIS[axis], f"there is one more observation along axis {axis}"
        if self.lengths is not None:
            return EPISODE_STEP, "each entry of axis 0 has a length"
        return self._evidence_of_flags()

    def _evidence_of_flags(self) -> tuple[str, str] | None:
        if self.ends is None or not (count := int(self.ends.sum())):
            return None
        outer, inner = self.shape
        # One or two flags can lie there by chance.
        if self.ends[:, -1].sum() == count and inner ** min(count, 7) > 100:
            return EPISODE_STEP, "the end flags are set only at the end of axis 1"
        whole_rows = self.ends.all(axis=1).sum() * inner == count
        if whole_rows and outer ** min(inner - 1, 7) > 100:
            return STEP_ENV, "the end flags are set together all along axis 1"
        # Runs that end at different times differ from each other more than from step to step.
        if self.ends[:-1, :-1].any() and self.of("obs"):
            head = self._head(self.of("obs")[0]).astype(float)
            moves = [np.abs(np.diff(head, axis=axis)) for axis in (0, 1)]
            sizes = [move.mean() if move.size else np.nan for move in moves]
            for axis in (0, 1):
                if 2 * sizes[axis] < sizes[1 - axis]:
                    return _BY_TIME_AXIS[axis], f"observations change gradually along axis {axis}"
        return None

    def _axis_of_next_observations(self) -> int | None:
        for obs, later in zip(self.of("obs"), self.of("next_obs"), strict=False):
            if obs.shape != later.shape or obs.shape[:2] != self.shape or self.shape[0] < 2:
                continue
            now, then = self._head(obs), self._head(later)
            goes_on = np.ones(now.shape[:2], bool)
            if self.ends is not None:
                goes_on = ~self.ends[: len(now)]
            breaks = (
                _share((then[:-1] != now[1:]).any(axis=2), goes_on[:-1]),
                _share((then[:, :-1] != now[:, 1:]).any(axis=2), goes_on[:, :-1]),
            )
            for axis in (0, 1):
                if breaks[axis] <= 0.25 and breaks[1 - axis] >= 0.2 + 2 * breaks[axis]:
                    return axis
        return None

    def _head(self, array: ArrayLike) -> np.ndarray:
        """The first entries, with flat cells. Zeros if they are no numbers."""
        entries = max(2, TABLE_BYTES // 4 // max(views.entry_bytes(array), 1))
        values = array[: min(entries, self.shape[0] if self.ends is None else len(self.ends))]
        values = values if values.dtype.kind in "biuf" else np.zeros(values.shape)
        cells = values.reshape(*values.shape[:2], -1)
        return cells[..., :: 1 + cells.shape[2] // 1000]

    @cached_property
    def ends(self) -> np.ndarray | None:
        """Where any end flag is set, in the first entries."""
        entries = max(2, TABLE_BYTES // 4 // self.shape[1])
        flags = [
            array[:entries].reshape(-1, self.shape[1]) != 0
            for array in self.of("flag")
            if array.shape in (self.shape, (*self.shape, 1)) and array.dtype.kind in "biuf"
        ]
        return np.logical_or.reduce(flags) if flags else None

    @property
    def has_inner_ends(self) -> bool:
        return self.ends is not None and bool(self.ends[:, :-1].any())

    @cached_property
    def lengths(self) -> tuple[str, np.ndarray] | None:
        """The array that tells steps from padding, and how many steps each episode has."""
        for name, array in self.arrays.items():
            if isinstance(array, Mapping) or array.dtype.kind not in "biuf":
                continue
            if _LENGTHS.fullmatch(plain(name)) and array.shape == self.shape[:1]:
                lengths = values_of(self.arrays, name)
                if lengths.min() >= 0 and lengths.max() <= self.shape[1]:
                    return name, lengths
            elif _FILLED.fullmatch(plain(name)) and array.shape in (self.shape, (*self.shape, 1)):
                filled = array[:].reshape(self.shape) != 0
                # A `mask` that is 0 on no more than the last step marks terminations.
                padded = filled[:, :-1] if plain(name) in ("mask", "masks") else filled
                if not padded.all() and (filled[:, 1:] <= filled[:, :-1]).all():
                    return name, filled.sum(axis=1)
        return None

    def looks_padded(self) -> bool:
        """Whether an end is followed by another, or by an observation of zeros."""
        if self.ends is None or not self.of("obs"):
            return False
        head = self._head(self.of("obs")[0])[:, : self.shape[1]]
        ends, is_zero = self.ends[: len(head)], ~head.any(axis=2)
        after_end = np.maximum.accumulate(ends, axis=1)[:, :-1]
        suspect = after_end & (ends | is_zero)[:, 1:]
        return 2 * suspect.sum() > after_end.sum()


def _steps(batch: _Batch, axes: str, label: str) -> Steps:
    if len(batch.shape) < 2 or 0 in batch.shape:
        raise ValueError(f"--axes {axes} needs arrays with two leading axes, and neither empty")
    (outer, inner), by_env = batch.shape, axes == STEP_ENV
    longer = (outer + 1, inner) if by_env else (outer, inner + 1)
    per_step, with_finals, flags, left_out = {}, {}, {}, []
    for name, column in batch.arrays.items():
        shapes = {array.shape[:2] for array in leaves(column)}
        is_flag = END_FLAG.fullmatch(name)
        if shapes == {batch.shape}:
            per_step[name] = views.each_array(column, views.joined_axes)
        elif shapes == {longer}:
            with_finals[name] = views.each_array(column, views.joined_axes)
        elif row_count(column) == outer and is_flag and not by_env:
            flags[name] = column
        elif row_count(column) == outer and (is_flag or not (holds_steps(name) or name == "next")):
            per_step[name] = views.each_array(column, partial(views.repeated, times=inner))
        elif holds_steps(name) or name == "next":
            found = listing(sorted(array.shape for array in leaves(column)))
            raise ValueError(f"{name!r} has the shape {found}, which must begin with {batch.shape}")
        elif row_count(column) is not None:
            left_out.append(name)

    arrays = per_step | with_finals | flags
    is_padded = not by_env and batch.lengths is not None
    has_resets = not (by_env or is_padded) and batch.has_inner_ends
    id_name = ENV_COLUMN if by_env or has_resets else "episode"
    own_id = next((name for name in per_step if EPISODE_ID.fullmatch(name)), None)
    id_name += "_group" * (id_name == own_id)
    if by_env:
        rows = (outer + bool(with_finals)) * inner
        layout = ArrayLayout(rows, (*per_step, *with_finals), (), (), np.empty(0, int), None, True)
    else:
        ends = inner * np.arange(1, outer + 1)
        layout = ArrayLayout(
            outer * inner, (*per_step,), (*with_finals,), (*flags,), ends, own_id, True
        )
    stretch = Stretch(arrays, layout, partial(episode_id, label), id_name, inner * by_env)
    ids = (id_name, own_id) if own_id and not (by_env and with_finals) else (id_name,)
    steps = Steps(1, lambda _: stretch).declaring(columns={"episode": ids})
    if is_padded and batch.lengths:
        steps = _without_padding(stretch, *batch.lengths, label)
    elif has_resets and batch.looks_padded():
        steps = steps.declaring(warnings=[_PADDED])
    return steps.declaring(options={"axes": axes}, notes=left_out_notes(left_out))


_PADDED = (
    "The steps after an episode's end along axis 1 look like padding. Any that are not all zeros "
    "are read as steps: leave them out with --where, or save an array `lengths` with each "
    "episode's length."
)


def _without_padding(padded: Stretch, source: str, lengths: np.ndarray, label: str) -> Steps:
    layout = padded.layout

    def episode(index: int) -> Tree:
        arrays = {}
        for name, column in padded.arrays.items():
            extra = name in layout.with_finals
            start = index * (layout.ends[0] + extra)
            rows = range(start, start + lengths[index] + extra)
            if name in layout.per_episode:
                arrays[name] = views.each_array(column, lambda flags: flags[:].ravel()[index])
            else:
                arrays[name] = views.each_array(column, partial(views.window, spans=[rows]))
        return arrays

    padding = layout.steps - int(lengths.sum())
    note = f"{padding:,} entries are padding, as {source!r} shows, and are not rows."
    steps = episode_steps(range(len(lengths)), episode, label)
    return steps.declaring(notes=[note] if padding else [])


def _paths(column: Column, path: str = "") -> Iterator[tuple[str, ArrayLike]]:
    if isinstance(column, Mapping):
        for name, field in column.items():
            yield from _paths(field, plain(f"{path}_{name}"))
    else:
        yield path, column


def _has_cells(array: ArrayLike) -> bool:
    return len(array.shape) > 2


def _share(is_true: np.ndarray, among: np.ndarray) -> float:
    return float(is_true[among].mean()) if among.any() else np.nan
