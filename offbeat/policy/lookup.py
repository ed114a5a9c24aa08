"""Finding a log's columns in an observation that is given by name."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from offbeat.core.preprocessing import is_missing
from offbeat.core.spaces import Field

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
