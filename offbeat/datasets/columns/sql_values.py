"""Cells as the values that SQL is given, alike whether a file stores them typed or as text."""

import json
from collections.abc import Collection
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from offbeat.core.sql.expressions import Path
from offbeat.core.sql.kinds import OTHER, TYPES, Kind
from offbeat.datasets import limits
from offbeat.datasets.columns import cells, spellings

_DATE = r"^\d{4}-\d\d-\d\d"
_IDENTIFIER = r"^0\d+$|^\d{19,}$"  # as a number, it would lose its zeros or its last digits


def kinds_of(
    array: pa.Array, paths: Collection[Path], as_text: Collection[Path], depth: int = 0
) -> list[Kind]:
    """What the cells may be, likeliest first.

    `paths` lead to what the SQL reads inside them, and `as_text` to what it uses as text.
    """
    if depth > limits.NESTING:
        return [OTHER]
    or_text = ["text"] if cells.is_text(array) else []
    present = cells.without_missing_words(array)
    if not cells.is_list(array) and (inner := cells.children(present)):
        fields = {}
        for key, child in inner.items():
            own, texts = (_inside(key, each) for each in (paths, as_text))
            if own or () in paths:
                fields[key] = kinds_of(child, own or [()], texts, depth + 1)
        fields = fields or {key: ["text"] for key in inner}  # for the message to choose from
        first = {key: each[0] for key, each in fields.items()}
        others = [first | {key: kind} for key, each in fields.items() for kind in each[1:]]
        return [first, *others, *or_text]
    if cells.is_list(array) or (or_text and _holds_lists(present)):
        entries = cells.unwrapped(_lists(present).flatten())
        return [[kind] for kind in kinds_of(entries, [()], (), depth + 1)] + or_text
    if not or_text and not pa.types.is_null(array.type):
        return _stored_kinds(array.type)
    found = _written_kinds(present.drop_null())
    is_name = () in as_text or spellings.matches(array.cast(pa.string()), _IDENTIFIER).true_count
    return ["text", *found] if is_name else [*found, "text"]


def plainly(column: pa.ChunkedArray, kind: Kind) -> pa.ChunkedArray | None:
    """As `converted`, but quicker, if every cell is in its usual form."""
    if not isinstance(kind, str) or kind == OTHER:
        return None
    if kind == "text":
        is_trim = cells.is_text(column) and all(map(_is_trim, column.chunks))
        return column.cast(pa.string()) if is_trim else None
    if cells.is_text(column) or _stored_kinds(column.type)[0] == kind:
        with suppress(pa.ArrowInvalid):
            return _without_nan(column.cast(TYPES[kind]))
    return None


def converted(array: pa.Array, kind: Kind) -> tuple[pa.Array, np.ndarray]:
    """The cells in the kind's type, and which of them do not fit it. Those become null."""
    if kind in ("text", OTHER):
        is_number = pa.types.is_floating(array.type) and kind == "text"
        array = cells.texts(array) if is_number else array
        return _cast(array, TYPES.get(kind, array.type)), np.zeros(len(array), bool)
    array = cells.without_missing_words(array) if cells.is_text(array) else _without_nan(array)
    is_odd = np.zeros(len(array), bool)
    if (plain := plainly(pa.chunked_array([array]), kind)) is not None:
        return plain.combine_chunks(), is_odd
    if isinstance(kind, dict):
        inner = _fields(array)
        parts = [converted(inner.get(key, pa.nulls(len(array))), kind[key]) for key in kind]
        is_odd = np.logical_or.reduce([odd for _, odd in parts])
        is_object = spellings.parsed_maps(array) if cells.is_text(array) else array
        lacking = is_object.is_null() if inner else pa.repeat(True, len(array))
        values = pa.StructArray.from_arrays([part for part, _ in parts], list(kind), mask=lacking)
    elif isinstance(kind, list):
        lists = _lists(array)
        entries, odd = converted(cells.unwrapped(lists.flatten()), kind[0])
        lengths = pc.list_value_length(lists).fill_null(0).to_numpy()
        is_odd[np.repeat(np.arange(len(array)), lengths)[odd]] = True
        offsets = np.append(0, np.cumsum(lengths))
        values = pa.LargeListArray.from_arrays(offsets, entries, mask=lists.is_null())
    else:
        values = _scalars(array, kind)
    return values, is_odd | (cells.absent(values) & ~cells.absent(array))


def _inside(key: str, paths: Collection[Path]) -> list[Path]:
    return [path[1:] for path in paths if path and path[0].lower() == key.lower()]


def _stored_kinds(stored: pa.DataType) -> list[Kind]:
    if pa.types.is_boolean(stored):
        return ["truth", "whole"]
    if pa.types.is_integer(stored):
        return [OTHER if stored == pa.uint64() else "whole"]
    if pa.types.is_floating(stored) or pa.types.is_decimal(stored):
        return ["float32" if stored in (pa.float16(), pa.float32()) else "number"]
    if pa.types.is_timestamp(stored):
        return ["zoned time" if stored.tz else "time"]
    return ["date" if pa.types.is_date(stored) else OTHER]


def _written_kinds(present: pa.Array) -> list[Kind]:
    if not len(present):
        return ["number", "time", "truth"]
    if cells.holds_truths(present):
        return ["truth", "whole"]
    if spellings.mostly(present, spellings.NUMBER):
        return ["whole" if cells.holds_whole_numbers(present) else "number"]
    if not spellings.mostly(present, rf"{_DATE}($|[T ]\d)"):
        return []
    if spellings.mostly(present, rf"{_DATE}$", share=1):
        return ["date"]
    return ["zoned time" if spellings.mostly(present, r":.*(Z|[+-][\d:]+)$") else "time"]


def _is_trim(texts: pa.Array) -> bool:
    """Whether each cell begins with an ASCII letter, digit or sign, and ends with one."""
    _, offsets, letters = texts.buffers()
    width = np.int32 if texts.type == pa.string() else np.int64
    edges = np.frombuffer(offsets, width, len(texts) + 1, texts.offset * width().itemsize)
    if not len(texts) or (edges[1:] == edges[:-1]).any():
        return False
    ends = np.frombuffer(letters, np.int8).take(np.append(edges[:-1], edges[1:] - 1))
    return bool(((ends > ord(" ")) & (ends != ord("["))).all())


def _scalars(array: pa.Array, kind: str) -> pa.Array:
    if kind in ("date", "time", "zoned time"):
        return _times(array, kind)
    array = cells.truths_as_numbers(array) if kind in ("truth", "whole") else array
    numbers = cells.numbers(array)[:, 0]
    if kind == "truth":
        return pa.array(numbers == 1, mask=(numbers != 0) & (numbers != 1))
    if kind != "whole":
        return pa.array(numbers, from_pandas=True).cast(TYPES[kind], safe=False)
    is_whole = (np.abs(numbers) < 2**53) & (numbers == np.floor(numbers))
    rounded = pa.array(np.where(is_whole, numbers, 0).astype(np.int64), mask=~is_whole)
    if not cells.is_text(array):
        return rounded
    digits = pc.if_else(spellings.matches(array, r"^-?\d{1,18}$"), array, None)
    return pc.coalesce(digits.cast(pa.int64()), rounded)


def _times(array: pa.Array, kind: str) -> pa.Array:
    if cells.is_text(array):
        import pandas as pd

        dated = pc.if_else(spellings.matches(array, _DATE), array, None).to_pandas()
        array = pa.array(pd.to_datetime(dated, errors="coerce", utc=True, format="ISO8601"))
    if not pa.types.is_timestamp(array.type) and not pa.types.is_date(array.type):
        return pa.nulls(len(array), TYPES[kind])
    times = array.cast(TYPES["time"], safe=False)
    values = times.cast(TYPES[kind], safe=False)
    return pc.if_else(pc.equal(values.cast(times.type), times), values, None)


def _cast(array: pa.Array, wanted: pa.DataType) -> pa.Array:
    if pa.types.is_nested(array.type) and wanted == pa.string():  # as a CSV would hold it
        return pa.array(list(map(_as_text, array.to_pylist())), wanted)
    return array.cast(wanted)


def _without_nan(array: pa.Array) -> pa.Array:
    if array.type in (pa.float32(), pa.float64()) and pc.any(is_nan := pc.is_nan(array)).as_py():
        return pc.if_else(is_nan, None, array)
    return array


def _fields(array: pa.Array) -> dict[str, pa.Array]:
    return cells.children(spellings.parsed_maps(array) if cells.is_text(array) else array)


def _holds_lists(texts: pa.Array) -> bool:
    return spellings.mostly(texts, rf'{spellings.LIST}|^\[\s*["{{]')


def _lists(array: pa.Array) -> pa.Array:
    """Null where a cell is no list."""
    if cells.is_list(array):
        return array
    if not cells.is_text(array):
        return pa.nulls(len(array), pa.list_(pa.string()))
    is_flat = pc.and_not(
        spellings.matches(array, spellings.LIST),
        pc.or_(spellings.ambiguous(array), spellings.matches(array, r'^\[\s*([\["]|\]$)')),
    ).fill_null(False)
    flat = spellings.split_lists(pc.if_else(is_flat, array, None).cast(pa.string()))
    if is_flat.true_count == len(array) - array.null_count:
        return flat
    others = map(_entries, pc.if_else(is_flat, None, array).to_pylist())
    return pc.if_else(is_flat, flat, pa.array(others, flat.type))


def _entries(text: str | None) -> list[str | None] | None:
    with suppress(ValueError, RecursionError):
        if text and isinstance(entries := json.loads(text), list):
            return list(map(_as_text, entries))
    return None


def _as_text(value: Any) -> str | None:
    return value if value is None or isinstance(value, str) else json.dumps(value, default=str)
