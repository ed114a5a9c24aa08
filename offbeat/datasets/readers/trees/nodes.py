"""Whatever a container holds, as mappings of arrays."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from offbeat.datasets.limits import NESTING
from offbeat.datasets.readers.tensors import ArrayLike, Column
from offbeat.datasets.readers.trees import views

NOTES = frozenset({"info", "infos", "metadata"})  # free-form by convention, so never read
Tree = Mapping[str, Column]


class Group(Mapping[str, Any]):
    """A mapping that fetches a member only when it is asked for, and only once."""

    def __init__(self, names: Iterable[str], fetch: Callable[[str], Any]) -> None:
        self._members, self._fetch = dict.fromkeys(names), fetch

    def __getitem__(self, name: str) -> Any:
        if self._members[name] is None:
            self._members[name] = self._fetch(name)
        return self._members[name]

    def __contains__(self, name: object) -> bool:
        return name in self._members

    def __iter__(self) -> Iterator[str]:
        return iter(self._members)

    def __len__(self) -> int:
        return len(self._members)

    def once(self, name: str) -> Any:
        """A member that is not kept, as a log may have millions."""
        return self._fetch(name)


class Listed(Group):
    """A list of dicts or tuples, as a list for each key."""


def node(value: Any, depth: int = 0) -> Column:
    """A dict, list, series or array as a mapping of arrays, or as an array."""
    if isinstance(value, Listed):
        return value
    if isinstance(value, Mapping):
        if depth > NESTING:
            raise ValueError(f"groups are nested more than {NESTING} deep")
        keys = {str(key): key for key in value}
        fetch = value.once if isinstance(value, Group) else value.__getitem__
        return Group(keys, lambda name: node(fetch(keys[name]), depth + 1))
    if isinstance(value, list | tuple):
        return _listed(value, depth)
    array = as_array(value)
    if not (isinstance(array, np.ndarray) and array.dtype.kind == "O"):
        return array
    if array.ndim:
        return _listed(array.tolist(), depth)
    return node(inner, depth) if isinstance(inner := array.item(), dict | list) else array


def as_array(values: Any) -> ArrayLike:
    if isinstance(values, list | tuple):  # cell by cell, so that one odd cell changes no other
        return np.fromiter(values, object, len(values))
    sliceable = isinstance(getattr(values, "dtype", None), np.dtype)
    is_series = hasattr(values, "iloc")
    return values if sliceable and not is_series else np.asarray(values)


def by_key(items: Sequence[Mapping[Any, Any]], depth: int = 0) -> Listed:
    keys = {str(key): key for item in items for key in item}
    if len(keys) * len(items) > 1_000_000 + 20 * sum(map(len, items)):
        raise ValueError(f"its dicts have {len(keys):,} different keys, and share few of them")
    return Listed(keys, lambda name: node([item.get(keys[name]) for item in items], depth + 1))


def _listed(cells: Sequence[Any], depth: int) -> Column:
    first = cells[0] if cells else None
    if isinstance(first, dict):
        if all(isinstance(cell, dict) and cell.keys() == first.keys() for cell in cells):
            return by_key(cells, depth)
    elif isinstance(first, np.ndarray | views.View) and first.shape:
        if all(_is_numeric(cell) and cell.shape == first.shape for cell in cells):
            return views.stacked(cells)
    elif cells and _is_all_numbers(cells):
        with suppress(ValueError):  # cells of several shapes
            if _is_numeric(array := np.array(cells)):
                return array
    return as_array(cells)


def _is_numeric(cell: object) -> bool:
    return isinstance(cell, np.ndarray | views.View) and cell.dtype.kind in "biuf"


def _is_all_numbers(cell: object) -> bool:
    """Checked first, since NumPy would give every cell the room of the longest text."""
    if isinstance(cell, list | tuple):
        return set(map(type, cell)) <= {float, int, bool} or all(map(_is_all_numbers, cell))
    return isinstance(cell, float | int | np.number | np.bool_) or (
        isinstance(cell, np.ndarray) and _is_numeric(cell)
    )


def arrays_in(tree: Tree) -> dict[str, Column]:
    """The members that may hold steps, without the empty groups among their fields."""
    return _pruned({name: tree[name] for name in tree if name not in NOTES})


def _pruned(tree: Tree) -> dict[str, Column]:
    found = {name: _pruned(m) if isinstance(m, Mapping) else m for name, m in tree.items()}
    return {name: m for name, m in found.items() if not isinstance(m, Mapping) or m}


def values_of(tree: Tree, name: str) -> np.ndarray:
    """The whole numbers in a small array that describes the others."""
    array: Any = tree[name]
    return np.asarray(array[:] if array.shape else array[()]).astype(np.int64).ravel()
