"""Finding the steps in a tree of arrays: other tools' layouts first, then the general ones."""

import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from offbeat.datasets.readers.base import Hints
from offbeat.datasets.readers.tensors import Column, leaves, row_count
from offbeat.datasets.readers.trees import views
from offbeat.datasets.readers.trees.array_layout import (
    OBSERVATION,
    holds_steps,
    lengths_of,
    step_count,
)
from offbeat.datasets.readers.trees.axes import EPISODE_STEP, STEP_ENV, batched_steps
from offbeat.datasets.readers.trees.groups import episode_steps, ragged_steps
from offbeat.datasets.readers.trees.nodes import (
    NOTES,
    Group,
    Listed,
    Tree,
    arrays_in,
    as_array,
    by_key,
    node,
    values_of,
)
from offbeat.datasets.readers.trees.stretches import ENV_COLUMN, Steps, chained, flat_steps
from offbeat.datasets.roles import natural
from offbeat.errors import listing

COUNTERS = ("_size", "_index", "_insertion_idx", "pos", "full", "ptr", "size")


@dataclass(frozen=True)
class _Reading:
    hints: Hints
    label: str


def find_steps(held: Any, hints: Hints, label: str) -> Steps:
    """`held` is a container's content: mappings, lists and arrays, within each other."""
    if hints.rules == 1 and isinstance(held, Mapping):
        arrays = {str(name): _as_released(held[name]) for name in held if name not in NOTES}
        return flat_steps(arrays, label)
    return _found(held, _Reading(hints, label))


def _as_released(value: Any) -> Column:
    if isinstance(value, Mapping):
        return {str(name): _as_released(field) for name, field in value.items()}
    return as_array(value)


def _found(held: Any, how: _Reading) -> Steps:
    names = how.hints.names
    if isinstance(held, np.ndarray) and held.dtype.kind == "O":
        held = held.tolist()
    if isinstance(held, list) and held and all(_is_episode(item, names) for item in held):
        return episode_steps(range(len(held)), lambda i: _named(held[i], names), how.label)
    tree = _named(held, names)
    for layout in _LAYOUTS:
        if steps := layout.steps(tree, how):
            columns = {r: (name,) for r, name in layout.columns.items() if _has(steps, name)}
            return steps.declaring(layout.tool, columns=columns, options=layout.options)
    raw = held if isinstance(held, Mapping) else tree
    return _nested(raw, tree, how) or _general(tree, how)


def _general(tree: Tree, how: _Reading) -> Steps:
    arrays = arrays_in(tree)
    usual = STEP_ENV if "episode_starts" in arrays else None  # a rollout of Stable-Baselines3
    if isinstance(tree, Listed) or not {"next", "next/reward"}.isdisjoint(arrays):
        usual = EPISODE_STEP  # in TorchRL, time is the last batch axis
    steps = None if how.hints.axes == "step" else ragged_steps(arrays, how.label)
    return steps or batched_steps(arrays, how.label, how.hints.axes, usual)


def _has(steps: Steps, name: str) -> bool:
    return name in steps.stretch(0).arrays


# What has no names of its own


def _named(held: Any, names: Sequence[str]) -> Tree:
    """A list of dicts, of tuples or of columns, or a single array, as a mapping of arrays."""
    if isinstance(held, list | tuple):
        if not held:
            raise ValueError("it holds an empty list")
        if all(isinstance(item, Mapping) for item in held):
            return by_key(held)
        if not all(map(_is_sequence, held)):
            raise ValueError("its list holds something other than only dicts, tuples or arrays")
        are_arrays = not any(isinstance(item, list | tuple) for item in held)
        if isinstance(held, tuple) or (
            len(held) == len(names) and (are_arrays or len(held[0]) != len(names))
        ):
            return _zipped(names, list(map(node, held)))
        if len(widths := set(map(_size, held))) > 1:
            raise ValueError(f"its rows differ in length: {listing(sorted(widths))}")
        if not are_arrays:
            lists = _zipped(names, list(zip(*held, strict=True)))
            return Listed(lists, lambda name: node(lists[name]))
    tree = node(held)
    if isinstance(tree, Mapping):
        if names and len(tree) > 1 and all(re.fullmatch(r"arr_\d+", name) for name in tree):
            return _zipped(names, [tree[name] for name in sorted(tree, key=natural)])
        return tree
    if tree.dtype.names and tree.shape:
        return views.fields(tree)
    if len(tree.shape) < 2:
        raise ValueError(f"it holds one array, of shape {tree.shape}, and a log needs several")
    return _zipped(names, views.columns(tree))


def _zipped(names: Sequence[str], columns: Sequence[Any]) -> dict[str, Any]:
    if not names:
        raise ValueError(
            f"its {len(columns):,} columns have no names. Give them with --names, such as "
            "--names obs_0,obs_1,action,reward,done"
        )
    if len(set(names)) != len(columns) or len(names) != len(columns):
        raise ValueError(
            f"it has {len(columns):,} columns, but --names gives {len(set(names)):,} names"
        )
    return dict(zip(names, columns, strict=True))


def _is_sequence(item: Any) -> bool:
    return isinstance(item, list | tuple) or bool(getattr(item, "shape", ()))


def _size(item: Any) -> int:
    return len(item) if isinstance(item, list | tuple) else item.shape[-1]


def _is_episode(item: Any, names: Sequence[str]) -> bool:
    """Whether an item of a list is itself a list of steps, or a table of them."""
    if isinstance(item, np.ndarray | views.View):
        is_table = len(item.shape) == 2 and item.shape[1] == len(names)
        return is_table or (len(item.shape) == 1 and bool(item.dtype.names))
    if not isinstance(item, list) or not item:
        return False
    return all(isinstance(step, dict) for step in item) or all(
        isinstance(step, tuple | list) and len(step) == (len(names) or len(item[0]))
        for step in item
    )


# Steps below the top of the tree


def _nested(raw: Mapping[Any, Any], tree: Tree, how: _Reading) -> Steps | None:
    """The steps, if the tree only wraps them, or has a group for each episode."""
    members = [name for name in tree if name not in NOTES]
    if any(map(holds_steps, members)) or isinstance(tree, Listed):
        return None
    keys = {str(key): key for key in raw}
    fetch = raw.once if isinstance(raw, Group) else raw.__getitem__
    stems = [re.sub(r"\d+", "0", name) for name in members]
    stem = max(counts := Counter(stems), key=counts.__getitem__, default="")
    numbered = [name for name, own in zip(members, stems, strict=True) if own == stem]
    names = how.hints.names
    if len(numbered) > max(1, len(members) // 2) and _is_log(fetch(keys[numbered[0]]), names, True):
        logs = sorted(numbered, key=natural)
    else:
        logs = [name for name in members if _is_log(raw[keys[name]], names, len(members) == 1)]
    others = sorted(set(members) - set(logs))
    if not logs or _lines_up([tree[name] for name in others], tree[logs[0]]):
        return None

    def inner(name: str) -> Steps:
        label = f"{how.label}#{name}" if how.label else name
        return _found(fetch(keys[name]), replace(how, label=label) if len(logs) > 1 else how)

    if len(logs) == 1:
        steps = inner(logs[0])
    elif _has_episodes(partial(inner, logs[0])):
        steps = chained(list(map(inner, logs)))
    else:
        steps = episode_steps(logs, lambda i: _named(fetch(keys[logs[i]]), names), how.label)
    if len(logs) > 1 and not {*logs} <= {*numbered}:
        steps = steps.declaring(notes=[f"The groups {listing(logs)} are all read, as one log."])
    if others:
        steps = steps.declaring(notes=[f"Left out what holds no steps: {listing(others)}."])
    return steps


def _has_episodes(steps: Callable[[], Steps]) -> bool:
    with suppress(ValueError):  # one episode need not be a sound log: it may hold a single flag
        return "episode" in steps().declared.columns
    return False


def _is_log(value: Any, names: Sequence[str], is_alone: bool) -> bool:
    """Whether a member is a log, or leads to one. One that has no rival needs no known names."""
    if isinstance(value, np.ndarray) and value.dtype.kind == "O":
        value = value.tolist()
    if isinstance(value, list | tuple):
        inner = value[0] if value else None
        is_rows = bool(names) and isinstance(inner, list | tuple | np.ndarray)
        return is_rows or (isinstance(inner, dict | list) and _is_log(inner, names, is_alone))
    if not isinstance(value, Mapping):
        array = as_array(value)
        keys = array.dtype.names or ()
        is_table = len(array.shape) > 1 and bool(names) and is_alone
        return is_table or any(map(holds_steps, keys)) or (is_alone and bool(keys))
    if is_alone or any(holds_steps(str(key)) for key in value) or {"s", "a"} <= value.keys():
        return bool(value)
    first = next((value[key] for key in value if key not in NOTES), None)
    return isinstance(first, Mapping) and any(holds_steps(str(key)) for key in first)


def _lines_up(others: Sequence[Column], log: Column) -> bool:
    """Whether what looks like a log is only one column among others."""
    return (rows := row_count(log) if others else None) is not None and rows in map(
        row_count, others
    )


# Other tools' layouts


def _robomimic(tree: Tree, how: _Reading) -> Steps | None:
    demos = tree.get("data")
    if not (isinstance(demos, Group) and demos):
        return None
    if not all(re.fullmatch(r"demo_\d+", name) for name in demos):
        return None
    names = sorted(demos, key=natural)
    return episode_steps(names, lambda index: demos.once(names[index]), how.label)


def _diffusion_policy(tree: Tree, how: _Reading) -> Steps | None:
    if not {"data", "meta"} <= tree.keys():
        return None
    data, meta = tree["data"], tree["meta"]
    if not (isinstance(data, Mapping) and isinstance(meta, Mapping) and "episode_ends" in meta):
        return None
    return flat_steps(arrays_in(data) | {"episode_ends": meta["episode_ends"]}, how.label)


def _tianshou(tree: Tree, how: _Reading) -> Steps | None:
    if not ({"_meta", "_size"} <= tree.keys() and isinstance(meta := tree["_meta"], Mapping)):
        return None
    arrays = arrays_in(meta)
    capacity = _capacity(arrays)
    if "_offset" not in tree:
        [size] = values_of(tree, "_size")
        index = next((name for name in ("_insertion_idx", "_index") if name in tree), None)
        position = values_of(tree, index)[0] if index else values_of(tree, "last_index")[0] + 1
        return _one_ring(arrays, size, position, how)
    # A vector buffer is a ring for each environment, side by side.
    starts, sizes, lasts = (values_of(tree, n) for n in ("_offset", "_lengths", "last_index"))
    slots = list(map(range, starts, [*starts[1:], capacity]))
    envs = np.flatnonzero(sizes).tolist() or [0]

    def ring(index: int) -> Tree:
        env = envs[index]
        return _ring(arrays, slots[env], sizes[env], lasts[env] - starts[env] + 1)

    steps = episode_steps(envs, ring, how.label, ENV_COLUMN)
    return steps.declaring(notes=_unfilled(sizes.sum(), capacity))


def _stable_baselines(tree: Tree, how: _Reading) -> Steps | None:
    if not _has_numbers(tree, "pos", "full"):
        return None
    arrays = arrays_in(tree)
    [position], [is_full] = values_of(tree, "pos"), values_of(tree, "full")
    size = _capacity(arrays) if is_full else position
    if next(leaves(arrays.get("rewards", np.empty(0)))).shape[1:] > (1,):
        how = replace(how, hints=replace(how.hints, axes=how.hints.axes or STEP_ENV))
    # With `optimize_memory_usage`, the newest step's next observation overwrote the oldest step's.
    is_replay = "returns" not in arrays and "episode_starts" not in arrays
    if is_full and is_replay and sum(map(bool, map(OBSERVATION.fullmatch, arrays))) == 1:
        ring = _ring(arrays, range(size), size, position)
        ring = views.each_array(ring, partial(views.window, spans=[range(1, size)]))
        note = "The oldest slot is not a row, since the newest step may have overwritten it."
        return _general(ring, how).declaring(notes=[note])
    return _one_ring(arrays, size, position, how)


def _ring_buffer(tree: Tree, how: _Reading) -> Steps | None:
    if not _has_numbers(tree, "ptr", "size"):
        return None
    return _one_ring(arrays_in(tree), values_of(tree, "size")[0], values_of(tree, "ptr")[0], how)


def _one_ring(arrays: Tree, size: int, position: int, how: _Reading) -> Steps:
    capacity = _capacity(arrays)
    steps = _general(_ring(arrays, range(capacity), size, position), how)
    return steps.declaring(notes=_unfilled(size, capacity))


def _has_numbers(tree: Tree, *names: str) -> bool:
    found: list[Any] = [tree.get(name) for name in names]
    return all(getattr(array, "shape", None) in ((), (1,)) for array in found)


def _capacity(arrays: Tree) -> int:
    return step_count(lengths_of(arrays))


def _ring(arrays: Tree, slots: range, size: int, position: int) -> Tree:
    """The filled slots, oldest first. `position` is the one that would be written next."""
    if not (0 <= size <= len(slots) and 0 <= position <= len(slots)):
        raise ValueError(
            f"the buffer states {size:,} steps and the position {position:,}, "
            f"but has {len(slots):,} slots"
        )
    filled, capacity = slots[:size], _capacity(arrays)
    return {
        name: views.each_array(
            column, lambda array: views.window(array, [filled[position:], filled[:position]])
        )
        if row_count(column) == capacity
        else column
        for name, column in arrays.items()
        if row_count(column) == capacity or holds_steps(name)
    }


def _unfilled(size: int, capacity: int) -> list[str]:
    note = f"{size:,} of the buffer's {capacity:,} slots are filled, and only those are rows."
    return [note] if size < capacity else []


@dataclass(frozen=True)
class _Layout:
    tool: str
    steps: Callable[[Tree, _Reading], Steps | None]  # None for a tree in another layout
    columns: Mapping[str, str] = field(default_factory=dict)  # of those that the tree has
    options: Mapping[str, Any] = field(default_factory=dict)


_LAYOUTS = (
    # `states` is the simulator's. `dones` can be set on every step at which the task is solved.
    _Layout("robomimic", _robomimic, {"obs": "obs"}, {"end_flags": "last"}),
    _Layout("Diffusion Policy", _diffusion_policy),
    _Layout("Tianshou", _tianshou),
    _Layout("Stable-Baselines3", _stable_baselines),
    _Layout("replay buffer", _ring_buffer),
)
