"""How a set of named arrays lines up: which hold steps, and where the episodes end."""

import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from offbeat.datasets.readers.tensors import ArrayLike, Column, row_count
from offbeat.errors import listing

ACTION = re.compile(r"act(ion)?s?", re.I)
REWARD = re.compile(r"rew(ard)?s?", re.I)
OBSERVATION = re.compile(r"(next_|new_)?(obs|observations?|states?)", re.I)
END_FLAG = re.compile(r"(is_)?(done|timeout|terminal|(termina|trunca)t(ed|ion))s?", re.I)
EPISODE_ID = re.compile(r"episodes?|(episode|eps?|traj|trajectory|mdp)_(ids?|index|idx)", re.I)

# The row after each episode's last step, from each kind of split array and the number of steps.
SPLITS: dict[str, Callable[[np.ndarray, int], np.ndarray]] = {
    "indices": lambda cuts, steps: np.append(cuts, steps),
    "episode_starts": lambda starts, steps: np.append(starts[starts != 0], steps),
    "episode_ends": lambda ends, steps: ends + (steps - 1 in ends[-1:]),  # inclusive or not
    "episode_lengths": lambda lengths, steps: np.cumsum(lengths),
}


@dataclass(frozen=True)
class ArrayLayout:
    steps: int
    per_step: tuple[str, ...]
    with_finals: tuple[str, ...]  # arrays with one more entry at each of `ends`
    per_episode: tuple[str, ...]  # end flags stored once an episode
    ends: np.ndarray  # the step after each episode's last; empty if the rows are left to tell
    id_column: str | None
    needs_ids: bool  # whether only `ends` can tell the episodes apart


Layout = ArrayLayout  # its released name


def find_layout(arrays: Mapping[str, Column]) -> ArrayLayout:
    """Sorts arrays by their lengths. Raises ValueError where steps would be lost."""
    lengths = lengths_of(arrays)
    for name in arrays.keys() - lengths.keys():
        if holds_steps(name):
            raise ValueError(f"{name!r} does not hold one entry for each step")
    steps = step_count(lengths)
    plain = {name: array for name in lengths if not isinstance(array := arrays[name], Mapping)}
    splits = [name for name, array in plain.items() if _is_split(name, array, steps)]
    lengths = {name: length for name, length in lengths.items() if name not in splits}
    per_step = tuple(name for name, length in lengths.items() if length == steps)
    id_column = next(filter(EPISODE_ID.fullmatch, per_step), None)

    if splits:
        ends = _split_ends(splits[0], plain[splits[0]], steps)
    else:
        marks = {name: plain[name] for name in per_step if name in plain}
        ends = _marked_ends(marks, id_column, steps, finals=max(lengths.values()) - steps)

    with_finals, per_episode = [], []
    for name, length in lengths.items():
        if length == steps:
            continue
        if length == steps + len(ends):
            with_finals.append(name)
        elif splits and length == len(ends):
            per_episode += [name] if END_FLAG.fullmatch(name) else []
        elif holds_steps(name) or length > steps / 2:  # far shorter ones are notes, like a mean
            found = listing(f"{name} has {length:,}" for name, length in lengths.items())
            raise ValueError(f"the arrays differ in length: {found}")
    needs_ids = id_column is None and bool(splits or (with_finals and len(ends) > 1))
    return ArrayLayout(
        steps, per_step, tuple(with_finals), tuple(per_episode), ends, id_column, needs_ids
    )


def lengths_of(arrays: Mapping[str, Column]) -> dict[str, int]:
    return {name: n for name, array in arrays.items() if (n := row_count(array)) is not None}


def left_out_notes(names: Sequence[str]) -> tuple[str, ...]:
    return (f"Left out what has no entry for each step: {listing(names)}.",) if names else ()


def holds_steps(name: str) -> bool:
    return any(pattern.fullmatch(name) for pattern in (ACTION, REWARD, OBSERVATION, END_FLAG))


def step_count(lengths: Mapping[str, int]) -> int:
    lengths = {name: length for name, length in lengths.items() if name.lower() not in SPLITS}
    if not lengths:
        raise ValueError("there are no arrays of steps")
    for pattern in (ACTION, REWARD):
        if name := next(filter(pattern.fullmatch, lengths), None):
            return lengths[name]
    longest = max(lengths.values())
    counts = Counter(length for length in lengths.values() if length >= longest / 2)
    return min(counts, key=lambda length: (-counts[length], length))


def _is_split(name: str, array: ArrayLike, steps: int) -> bool:
    if name.lower() not in SPLITS or len(array.shape) != 1:
        return False
    if array.shape[0] != steps:
        return True
    # With an entry for every step it is an ordinary column, unless every step is an episode.
    head = array[:100]
    ends = SPLITS[name.lower()](head.astype(np.int64), len(head))
    return head.dtype.kind in "iu" and np.array_equal(ends, np.arange(len(head)) + 1)


def _split_ends(name: str, array: ArrayLike, steps: int) -> np.ndarray:
    if array.shape[0] <= steps:
        ends = SPLITS[name.lower()](array[:].astype(np.int64), steps)
        if steps in ends[-1:] and np.all(np.diff(ends, prepend=0) > 0):
            return ends
    raise ValueError(f"{name!r} does not divide the {steps:,} steps into episodes")


def _marked_ends(
    arrays: Mapping[str, ArrayLike], id_column: str | None, steps: int, finals: int
) -> np.ndarray:
    """Where `finals` extra observations belong, going by episode ids or else by end flags."""
    if finals == 0 or steps == 0:
        return np.empty(0, np.int64)
    if finals == 1:
        return np.array([steps])
    is_last = np.zeros(steps, bool)
    if id_column and id_column in arrays:
        ids = arrays[id_column][:].reshape(steps)
        is_last[:-1] = ids[1:] != ids[:-1]
    else:
        for name in filter(END_FLAG.fullmatch, arrays):
            is_last |= arrays[name][:].reshape(steps).astype(bool)
    is_last[-1] = True
    return np.flatnonzero(is_last) + 1
