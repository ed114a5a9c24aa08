"""An action between its numbers, its labels in a row, and the log's own names and shapes."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from offbeat.core.spaces import ActionSpace, Continuous, Field, Mixed, choices_of, field_offsets
from offbeat.errors import InputError, listing
from offbeat.policy.lookup import ABSENT, inside, is_named
from offbeat.policy.observations import positions


def codes_of(space: ActionSpace, actions: Any) -> np.ndarray:
    """Discrete actions as (rows, parts) of positions among the labels, or -1."""
    labels = [choice.labels for choice in choices_of(space)]
    columns = np.array(actions, object).reshape(-1, len(labels)).T
    return np.stack(list(map(positions, columns, labels)), axis=1)


def labels_at(space: ActionSpace, codes: np.ndarray) -> np.ndarray:
    """The discrete actions that these positions stand for, in the same shape."""
    is_mixed = len({type(choice.labels[0]) for choice in choices_of(space)}) > 1
    labels = [np.array(choice.labels, object if is_mixed else None) for choice in choices_of(space)]
    columns = codes.reshape(-1, len(labels)).T
    return np.stack(list(map(np.take, labels, columns)), axis=1).reshape(codes.shape)


def with_labels(space: Continuous, numbers: np.ndarray) -> np.ndarray:
    """(rows, size) numbers in the space's shape, with labels in place of the choices' codes."""
    if not isinstance(space, Mixed):
        return numbers.reshape(-1, *space.shape)
    cells = numbers.astype(object)
    for choice in space.choices:
        codes = numbers[:, choice.entry].round().astype(int)
        cells[:, choice.entry] = np.array(choice.labels, object)[codes]
    return cells


def with_codes(space: Continuous, actions: Any) -> np.ndarray:
    """The inverse of `with_labels`, as (rows, size). An unknown label is at -1."""
    if not isinstance(space, Mixed):
        return np.asarray(actions, np.float32).reshape(-1, space.size)
    cells = np.array(actions, object).reshape(-1, space.size)
    for choice in space.choices:
        cells[:, choice.entry] = positions(cells[:, choice.entry], choice.labels)
    return cells.astype(np.float32)


def paths_of(fields: tuple[Field, ...]) -> list[tuple[str, ...]]:
    """The keys that lead to each field in an action. A log's one column of maps is that map."""
    is_one_map = len({field.column for field in fields}) == 1 and fields[0].keys
    return [field.keys if is_one_map else (field.column, *field.keys) for field in fields]


def by_name(fields: tuple[Field, ...], actions: np.ndarray, rows: Any = slice(None)) -> Any:
    """A mapping, with those `rows` of each field in its own shape and type."""
    flat, named = actions.reshape(len(actions), -1), dict[str, Any]()
    for field, at, path in zip(fields, field_offsets(fields), paths_of(fields), strict=True):
        values = flat[:, at : at + field.size]
        if values.dtype == object and len({*map(type, values.flat)}) == 1:
            values = np.array(values.tolist())
            is_narrow = values.dtype.kind == "f" and (values == values.astype(np.float32)).all()
            values = values.astype(np.float32) if is_narrow else values
        put(named, path, values.reshape(len(flat), *field.shape)[rows])
    return named


def put(holder: dict[str, Any], path: tuple[str, ...], value: Any) -> None:
    for key in path[:-1]:
        holder = holder.setdefault(key, {})
    holder[path[-1]] = value


def in_a_row(fields: tuple[Field, ...], action: Any) -> Any:
    """The inverse of `by_name`, also for a list of single actions. An array stays as it is."""
    if isinstance(action, list) and action and is_named(action[0]):
        return np.vstack([in_a_row(fields, each) for each in action])
    if not (fields and is_named(action)):
        return action
    names = [".".join(path) for path in paths_of(fields)]
    parts = [inside(action, name) for name in names]
    if any(part is ABSENT for part in parts):
        raise InputError(f"An action has {listing(names)}.")
    return np.hstack(
        [np.array(p, object).reshape(-1, f.size) for f, p in zip(fields, parts, strict=True)]
    )


def each_row(actions: Any) -> list[Any]:
    """A batch of actions, named or not, as plain values for each row."""
    if not isinstance(actions, Mapping):
        return list(actions.tolist())
    rows = zip(*map(each_row, actions.values()), strict=True)
    return [dict(zip(actions, values, strict=True)) for values in rows]
