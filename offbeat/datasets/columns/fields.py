"""The shape and kind of what a column holds, learned from its first cells."""

import json
import pickletools
from collections.abc import Container, Sequence
from contextlib import suppress
from math import prod
from typing import Any

import pyarrow as pa

from offbeat.core.spaces import Field
from offbeat.datasets import limits
from offbeat.datasets.columns import cells
from offbeat.datasets.columns.paths import find_column
from offbeat.datasets.options import DataOptions
from offbeat.errors import InputError, listing, printable

_STRAY_SHARE = 0.1  # a key that fewer rows have is no part of the observation
_UNUSABLE = {
    "pickled_object": "it holds pickled Python objects, which offbeat never loads",
    "variable_shape": "its cells differ in shape",
}


def fields_of(
    tables: Sequence[pa.Table],
    columns: Sequence[str],
    categorical: Container[str],
    file: str,
    observing: DataOptions | None = None,
) -> dict[Field, pa.Array]:
    """The columns' fields, each with its first cells. Observations come with the options."""
    fields, fills = {}, observing and observing.fills
    for name in columns:
        holders = [(table, at) for table in tables if (at := find_column(table, name)) is not None]
        table, at = max(holders, key=lambda pair: len(pair[0]) - pair[0][pair[1]].null_count)
        try:
            refuse_unusable(table.field(at))
            found = list(cells.leaves(cells.unwrapped(table[at])))
            if observing and observing.rules > 1 and not fills:
                found = _without_stray_keys(found)
            for keys, array in found:
                if fills and not cells.holds_categories(
                    known := cells.without_missing_words(array)
                ):
                    array = known
                shape = cells.cell_shape(array)
                if not keys:
                    shape = tensor_shape(table.field(at), shape)
                if 0 in shape or len(shape) > limits.NESTING:
                    raise ValueError(f"its cells have the shape {shape}")
                is_label = name in categorical or ".".join((name, *keys)) in categorical
                is_text = not shape and (is_label or cells.holds_categories(array))
                is_boolean = not is_text and cells.holds_truths(array)
                fields[Field(name, shape, keys, () if is_text else None, is_boolean)] = array
        except (ValueError, pa.ArrowException) as error:
            raise InputError(f"{file}: column {printable(name)} cannot be used: {error}.") from None
    width = sum(field.size for field in fields)
    if not 0 < width <= limits.ROW_WIDTH:
        raise InputError(
            f"{file}: {listing(columns)} holds {width:,} numbers a row; "
            f"it must hold from 1 to {limits.ROW_WIDTH:,}."
        )
    return fields


def _without_stray_keys(leaves: list[tuple[Any, pa.Array]]) -> list[tuple[Any, pa.Array]]:
    """Where few rows have a key, those are the odd ones, and not the rest."""
    counts = [len(array) - array.null_count for _, array in leaves]
    least = _STRAY_SHARE * max(counts, default=0)
    return [leaf for leaf, count in zip(leaves, counts, strict=True) if count >= least]


def refuse_unusable(field: pa.Field) -> None:
    """Raises `ValueError` for a type whose storage could be mistaken for its values."""
    stored = (field.metadata or {}).get(b"ARROW:extension:name", b"").decode(errors="replace")
    name = getattr(field.type, "extension_name", stored)
    for mark, cause in _UNUSABLE.items():
        if mark in name:
            raise ValueError(cause)


def tensor_shape(field: pa.Field, flat: tuple[int, ...]) -> tuple[int, ...]:
    """A tensor is stored as a flat list, with its shape beside the type. Nothing is unpickled."""
    stated: Any = getattr(field.type, "shape", None)
    with suppress(KeyError, TypeError, ValueError):
        stated = stated or _stored_shape(field.metadata[b"ARROW:extension:metadata"])
        if prod(stated) == prod(flat):
            return tuple(map(int, stated))
    return flat


def _stored_shape(text: bytes) -> Any:
    if text.startswith(b"\x80"):  # Ray 2.49 to 2.54 pickled the tuple; listing opcodes runs none
        return [value for code, value, _ in pickletools.genops(text) if "INT" in code.name]
    return json.loads(text)
