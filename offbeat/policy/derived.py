"""An observation's derived columns, made from the raw ones that a caller gives."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from math import prod
from typing import Any

import numpy as np

from offbeat.core.preprocessing import Derivation, kind_in
from offbeat.core.spaces import ObservationSpace
from offbeat.errors import InputError, listing, printable
from offbeat.policy.lookup import ABSENT, inside


@dataclass
class Derived:
    """For one mapping or frame, which may hold a batch."""

    columns: dict[str, Any] = field(default_factory=dict)  # in the form that a caller could give
    inputs: dict[str, list[Any]] = field(default_factory=dict)  # a cell for each observation
    absent: list[str] = field(default_factory=list)  # inputs that were not given
    axes: tuple[int, ...] = ()


def derived_for(space: ObservationSpace, records: Sequence[Any]) -> list[Derived]:
    """The records' rows go through each expression together."""
    found = [Derived() for _ in records]
    if space.derivation is None:
        return found
    groups = defaultdict(list)
    names = [name for name, _ in space.derivation.inputs + space.derivation.columns]
    for record, own in zip(records, found, strict=True):
        values = {name: each for name in names if (each := inside(record, name)) is not ABSENT}
        if derivation := _to_derive(space.derivation, space.derived_columns, frozenset(values)):
            _take_inputs(own, derivation, values, space)
            groups[derivation].append(own)
    for derivation, group in groups.items():
        _derive(derivation, group)
    return found


def can_derive(space: ObservationSpace, record: Any) -> bool:
    """Whether the record has every raw column that the space's derived ones are made from."""
    own = space.derivation and _to_derive(space.derivation, space.derived_columns, frozenset())
    return own is not None and all(inside(record, name) is not ABSENT for name, _ in own.inputs)


@lru_cache(256)
def _to_derive(
    derivation: Derivation, wanted: tuple[str, ...], given: frozenset[str]
) -> Derivation | None:
    """A derived column that is given stands, unless all that it is made from is given too."""
    from offbeat.core.sql.programs import needed

    def stands(name: str) -> bool:
        own = needed(derivation, [name])
        is_derived = name in given and name not in dict(derivation.inputs)
        return is_derived and own is not None and not given >= dict(own.inputs).keys()

    return needed(derivation, [name for name in wanted if not stands(name)])


def _take_inputs(
    own: Derived, derivation: Derivation, values: dict[str, Any], space: ObservationSpace
) -> None:
    kinds = {name: kind_in(text) for name, text in derivation.inputs}
    own.absent = [name for name in kinds if name not in values]
    if own.absent and not space.filling:
        raise InputError(
            f"The observation lacks {printable(own.absent[0])}. "
            f"The policy takes {listing(space.raw_names)}."
        )
    given = {name: _listed(values[name]) for name in kinds if name in values}
    axes = {name: _axes(value, _depth(kinds[name])) for name, value in given.items()}
    own.axes = max(axes.values(), key=len, default=())
    if prod(own.axes[1:]) > space.history or len(own.axes) > 1 + (space.history > 1):
        name = max(axes, key=lambda name: len(axes[name]))
        raise InputError(f"{printable(name)} holds lists of {own.axes}, unlike in the log.")
    for name in kinds:
        cells: list[Any] = [given.get(name)]
        for length in own.axes:
            cells = [[None] * length if each is None else _listed(each) for each in cells]
            if any(not isinstance(each, list) or len(each) != length for each in cells):
                raise InputError(f"{printable(name)} should have a value for each of {own.axes}.")
            cells = [cell for each in cells for cell in each]
        own.inputs[name] = cells


def _derive(derivation: Derivation, group: list[Derived]) -> None:
    from offbeat.core.sql.values import derive

    cells = {name: [c for own in group for c in own.inputs[name]] for name, _ in derivation.inputs}
    rows = sum(prod(own.axes) for own in group)
    result = derive(derivation, cells, rows)
    if result.faults:
        row = min(result.faults)
        raise InputError(f"Observation {row}: {result.faults[row]}.")
    for name, column in result.columns.items():
        values, first = np.fromiter(column.to_pylist(), object, rows), 0
        for own in group:
            part = values[first : (first := first + prod(own.axes))]
            own.columns[name] = part.reshape(own.axes).tolist()


def _listed(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind == "M":
        value = value.astype("datetime64[us]")
    value = value.tolist() if hasattr(value, "tolist") else value
    return list(value) if isinstance(value, tuple) else value


def _depth(kind: Any) -> int:
    return 1 + _depth(kind[0]) if isinstance(kind, list) else 0


def _axes(value: Any, depth: int) -> tuple[int, ...]:
    """The lengths of the lists around the cells, which are themselves lists `depth` deep."""
    lengths, level = [], [value]
    while lists := [each for each in map(_listed, level) if isinstance(each, list)]:
        lengths.append(len(lists[0]))
        level = [entry for each in lists for entry in each]
    is_written = any(isinstance(each, str) and each.startswith("[") for each in level)
    return tuple(lengths[: max(len(lengths) - depth * (not is_written), 0)])
