"""Logs with a group of arrays, or an item of a list, for each episode."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from offbeat.datasets.readers.tensors import Column, leaves, row_count
from offbeat.datasets.readers.trees import views
from offbeat.datasets.readers.trees.array_layout import (
    ACTION,
    END_FLAG,
    OBSERVATION,
    REWARD,
    SPLITS,
    find_layout,
    holds_steps,
    left_out_notes,
    lengths_of,
    step_count,
)
from offbeat.datasets.readers.trees.nodes import Tree, arrays_in, node
from offbeat.datasets.readers.trees.stretches import Steps, Stretch
from offbeat.errors import listing, printable

_SAMPLE = 16  # episodes that show which arrays hold steps


def episode_steps(
    names: Sequence[object], episode: Callable[[int], Tree], label: str, id_name: str = "episode"
) -> Steps:
    """Each episode is a log of flat arrays in its own right."""
    sample = [arrays_in(episode(index)) for index in range(min(len(names), _SAMPLE))]
    left_out = _not_steps(sample)
    if id_name in sample[0]:
        id_name = f"{id_name}_group"

    def stretch(index: int) -> Stretch:
        found = sample[index] if index < len(sample) else arrays_in(episode(index))
        name = f"{label}#{names[index]}" if label else str(names[index])
        try:
            return _stretch(
                {key: found[key] for key in found if key not in left_out}, name, id_name
            )
        except ValueError as error:
            raise ValueError(f"in episode {printable(str(names[index]))}, {error}") from error

    own_ids = [own] if (own := stretch(0).layout.id_column) else []
    return Steps(len(names), stretch).declaring(
        columns={"episode": (id_name, *own_ids)}, notes=left_out_notes(left_out)
    )


def _not_steps(episodes: Sequence[Tree]) -> list[str]:
    """Judged on several episodes, as a goal of three numbers fits one that has three steps."""
    fits = Counter[tuple[str, int]]()
    for lengths in filter(None, map(lengths_of, episodes)):
        steps = step_count(lengths)
        fits.update((name, length - steps) for name, length in lengths.items())
    return [
        name
        for name in dict.fromkeys(name for arrays in episodes for name in arrays)
        if 2 * max(fits[name, 0], fits[name, 1]) <= len(episodes)
        and not (holds_steps(name) or name == "next" or name.lower() in SPLITS)
    ]


def _stretch(arrays: dict[str, Column], name: str, id_name: str) -> Stretch:
    flags = {
        key: np.reshape(value[()], 1)  # type: ignore[index]
        for key, value in arrays.items()
        if END_FLAG.fullmatch(key) and not isinstance(value, Mapping) and not value.shape
    }
    arrays = {key: value for key, value in arrays.items() if key not in flags}
    if not step_count(lengths_of(arrays)):
        arrays = {key: value for key, value in arrays.items() if row_count(value) == 0}
    layout = find_layout(arrays)
    if len(layout.ends) > 1:
        return Stretch(arrays, replace(layout, needs_ids=True), lambda n: f"{name}#{n}", id_name)
    layout = replace(layout, ends=np.array([layout.steps]), per_episode=(*flags,), needs_ids=True)
    return Stretch(arrays | flags, layout, lambda _: name, id_name)


def ragged_steps(arrays: Tree, label: str) -> Steps | None:
    """The steps, if each entry of the arrays is an episode, and these could not be stacked."""
    is_named = any(map(holds_steps, arrays))
    telling = [name for name in arrays if holds_steps(name) or not is_named]
    if not any(_holds_objects(arrays[name]) for name in telling):
        return None
    sizes = {name: _cell_lengths(arrays[name]) for name in telling}
    uneven = [name for name, lengths in sizes.items() if np.ptp(lengths)]
    lead = next(filter(ACTION.fullmatch, telling), None) or next(iter(uneven), None)
    if lead is None or not (is_named or 2 * len(uneven) > len(arrays)):
        return None
    count = len(sizes[lead])

    def lines_up(name: str) -> bool:
        is_other = name != lead and len(sizes[name]) == count
        return is_other and np.isin(sizes[name] - sizes[lead], (-1, 0, 1)).mean() >= 0.5

    # Episodes differ in length, or else have a reward for each of their steps.
    if lead in uneven:
        witnesses = [*filter(OBSERVATION.fullmatch, telling)] or telling
        witnesses = [name for name in witnesses if name in uneven]
    else:
        witnesses = [name for name in filter(REWARD.fullmatch, telling) if sizes[name].min() > 1]
    if not any(map(lines_up, witnesses)):
        return None
    listed = {name: column for name, column in arrays.items() if row_count(column) == count}
    if odd := [name for name in arrays if name not in listed and holds_steps(name)]:
        raise ValueError(f"{listing(odd)} does not hold one entry for each of {count:,} episodes")
    return episode_steps(range(count), partial(_entry, listed), label)


def _holds_objects(column: Column) -> bool:
    return any(isinstance(a, np.ndarray) and a.dtype.kind == "O" for a in leaves(column))


def _cell_lengths(column: Column) -> np.ndarray:
    """A cell that is no sequence counts as empty."""
    array = next(leaves(column))
    if isinstance(array, np.ndarray) and array.dtype.kind == "O" and array.ndim == 1:
        return np.array([_length(cell) for cell in array] or [0])
    count, length, *_ = (*array.shape, 0, 0)
    return np.full(max(count, 1), length)


def _length(cell: Any) -> int:
    if isinstance(cell, dict):
        return max(map(_length, cell.values()), default=0)
    return len(cell) if isinstance(cell, list | tuple) else (*getattr(cell, "shape", ()), 0)[0]


def _entry(arrays: Tree, index: int) -> Tree:
    cells = views.each_array(arrays, lambda array: array[index : index + 1][0])
    return {name: node(cell) for name, cell in cells.items() if cell is not None}
