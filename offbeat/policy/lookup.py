"""Finding a log's columns in an observation that is given by name."""

import warnings
from collections.abc import Mapping
from contextlib import suppress
from difflib import get_close_matches
from math import prod
from typing import Any

import numpy as np

from offbeat.core.preprocessing import is_missing, roots
from offbeat.core.spaces import MASK_KEY, Field, ObservationSpace
from offbeat.errors import InputError, listing, printable

ABSENT: Any = object()  # unlike None, which a caller may give for a missing value


def is_named(obs: Any) -> bool:
    """A mapping or a frame."""
    return isinstance(obs, Mapping) or hasattr(obs, "columns")


def look_up(obs: Any, field: Field) -> Any:
    """A negated column is taken as the log has it, and negated here."""
    value, is_negated = inside(obs, field.name), field.column.startswith("-")
    if value is ABSENT and is_negated and (raw := inside(obs, field.name[1:])) is not ABSENT:
        return _negated(raw, field.boolean)
    # A log's one column of maps is given either under its name or as the map itself.
    return inside(obs, ".".join(field.keys)) if value is ABSENT and field.keys else value


def inside(holder: Any, path: str) -> Any:
    """What a dotted path leads to. A key may hold dots of its own."""
    if holder is None:
        return None
    if isinstance(holder, list) and len(holder) == 1 and isinstance(holder[0], Mapping):
        holder = holder[0]  # an object in a list of its own, as some services write
    if not is_named(holder) and not isinstance(holder, tuple):
        return _inside_each(holder, path)
    key, rest = path, ""
    while key:
        value = _entry(holder, key)
        if rest and value is not ABSENT:
            value = inside(value, rest)
        if value is not ABSENT:
            return value
        key = key.rpartition(".")[0]
        rest = path[len(key) + 1 :]
    return ABSENT


def in_latest(obs: Any, path: str, history: int) -> Any:
    """As `inside`, for each observation of a batch, or the latest one of each window."""
    if is_named(obs):
        return inside(obs, path)
    if not isinstance(obs, list) or not obs or not (is_named(obs[0]) or isinstance(obs[0], list)):
        return ABSENT
    if history > 1 and is_named(obs[-1]):
        return inside(obs[-1], path)
    found = [in_latest(each, path, history) for each in obs]
    if all(each is ABSENT for each in found):
        return ABSENT
    return [None if each is ABSENT else each for each in found]


def is_reset_pair(space: ObservationSpace, obs: Any) -> bool:
    """Two observations in a tuple, and a Tuple space's that ends in a Dict, look much the same."""
    if not isinstance(obs, tuple) or len(obs) != 2 or not isinstance(obs[1], Mapping):
        return False
    fields = space.fields + space.images
    if any(field.keys[:1] == ("1",) and field.keys[1:] for field in fields):
        return False
    return not is_named(obs[0]) or not names_any(space, obs[1])


def names_any(space: ObservationSpace, obs: Any) -> bool:
    found = [look_up(obs, field) for field in space.fields + space.images]
    return any(each is not ABSENT for each in found + [inside(obs, n) for n in space.raw_names])


def may_be_missing(space: ObservationSpace, field: Field) -> bool:
    return field in space.fields and bool(space.filling or "" in (field.categories or ()))


def check_spelling(space: ObservationSpace, obs: Any, absent: list[str]) -> None:
    """A name that is left out counts as a missing value, which must not hide a wrong name."""
    takes = f"The policy takes {listing(space.raw_names)}."
    names = [] if isinstance(obs, tuple) else [str(name) for name in obs if name != MASK_KEY]
    known = {root for field in space.fields + space.images for root in roots(field.name)}
    if others := [name for name in names if name not in known.union(space.raw_names)]:
        if not names_any(space, obs):
            raise InputError(f"The observation has only {listing(others)}. {takes}")
        for name in absent:
            close = get_close_matches(name.lower(), map(str.lower, others), 1, 0.75)
            if close or any(other.startswith(f"{name}.") for other in others):
                warnings.warn(
                    f"The observation lacks {printable(name)}, which counts as missing, "
                    f"although it has a name much like it. {takes}",
                    stacklevel=2,
                )


def is_blank(piece: np.ndarray) -> bool:
    return piece.dtype.kind in "Of" and all(map(is_missing, piece.flat))


def stacked(field: Field, value: Any, history: int) -> np.ndarray:
    """A frame's column of lists is an array of them, in which a whole cell may be missing."""
    if isinstance(value, list) and field.categories is not None:
        return np.array(value, object)  # or a NaN among words would become one
    with suppress(*([ValueError] if field.shape else [])):
        if (piece := np.asarray(value)).dtype != object or not (field.shape and piece.ndim):
            return piece
    cells = [stacked(field, c, history) if isinstance(c, list | np.ndarray) else c for c in value]
    shape = max(map(np.shape, cells), key=len, default=())
    if not shape or prod(shape) > history * field.size:
        return np.asarray(value)
    return np.stack([np.full(shape, np.nan) if is_missing(each) else each for each in cells])


def _entry(holder: Any, key: str) -> Any:
    if isinstance(holder, tuple):
        return holder[int(key)] if key.isdecimal() and int(key) < len(holder) else ABSENT
    if key in holder:
        return holder[key]
    return holder[int(key)] if key.isdecimal() and int(key) in holder else ABSENT


def _inside_each(cells: Any, path: str) -> Any:
    """In a frame's column of maps."""
    if not isinstance(cells, list) and getattr(cells, "dtype", None) != np.dtype(object):
        return ABSENT
    found = [inside(None if is_missing(cell) else cell, path) for cell in cells]
    if all(each is ABSENT for each in found):
        return ABSENT
    return [None if each is ABSENT else each for each in found]


def _negated(value: Any, is_truth: bool) -> Any:
    if isinstance(value, np.ndarray) and value.dtype.kind == "f" and not is_truth:
        return 0 - value
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, list | tuple):
        return [_negated(each, is_truth) for each in value]
    if is_missing(value):
        return None
    return not float(value) if is_truth or isinstance(value, bool) else 0 - float(value)
