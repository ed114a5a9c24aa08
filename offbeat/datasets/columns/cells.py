"""Arrow columns to NumPy, whole columns at a time.

A cell that is not what it should be comes out as NaN. `fault` then explains the few that a
message names, so the fast path never has to.
"""

import math
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from offbeat.core.preprocessing import MISSING_WORDS
from offbeat.datasets import limits
from offbeat.datasets.columns import spellings
from offbeat.datasets.readers.tensors import is_list as is_list
from offbeat.datasets.roles import natural
from offbeat.errors import printable
from offbeat.policy.observations import WHOLE_WITH_DECIMALS, category_text

EMPTY = "the cell is empty (null or NaN)"
_MICROSECONDS = {"s": 1e6, "ms": 1e3, "us": 1, "ns": 1e-3}
_NUMERIC = f"{spellings.NUMBER}|{spellings.LIST}"


def unwrapped(column: pa.Array | pa.ChunkedArray) -> pa.Array:
    """One contiguous array, without dictionary encoding or an extension type.

    Text comes out trimmed, blank text as null, and "[True, False]" as "[1, 0]".
    """
    array = column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column
    if isinstance(array, pa.ExtensionArray):
        return unwrapped(array.storage)
    if pa.types.is_dictionary(array.type):
        return unwrapped(array.dictionary_decode())
    if pa.types.is_string_view(array.type):
        return unwrapped(array.cast(pa.large_string()))
    if is_text(array):
        trimmed = pc.utf8_trim(array, spellings.PADDING)
        if pc.starts_with(trimmed, "[").true_count:
            trimmed = _listed_truths_as_numbers(trimmed)
        empty = pc.equal(pc.binary_length(trimmed), 0)
        return pc.if_else(empty, None, trimmed) if empty.true_count else trimmed
    return array


def is_text(array: pa.Array) -> bool:
    return pa.types.is_string(array.type) or pa.types.is_large_string(array.type)


def leaves(
    array: pa.Array, keys: tuple[str, ...] = ()
) -> Iterator[tuple[tuple[str, ...], pa.Array]]:
    """The arrays inside a column of structs or maps, each with the keys that lead to it."""
    if len(keys) > limits.NESTING:
        raise ValueError(f"it is nested more than {limits.NESTING} deep")
    inner = children(array)
    if not inner and not pa.types.is_struct(array.type) and not _holds_maps(array):
        yield keys, array
    for key, child in inner.items():
        yield from leaves(child, (*keys, key))


def children(array: pa.Array) -> dict[str, pa.Array]:
    """The fields of a column of structs, maps or JSON objects. Any other column has none."""
    if is_list(array) and pa.types.is_struct(array.type.value_type):
        lengths = pc.list_value_length(array)
        if pc.max(lengths).as_py() == 1:  # an object in a list of its own, as some services write
            array = pc.list_element(pc.if_else(pc.equal(lengths, 1), array, None), 0)
    if pa.types.is_struct(array.type):
        return dict(zip(array.type.names, map(unwrapped, array.flatten()), strict=True))
    if not _holds_maps(array):
        return {}
    maps = spellings.parsed_maps(array) if is_text(array) else array
    names = sorted(pc.unique(maps.keys).to_pylist(), key=lambda key: natural(str(key)))
    return {
        str(key): unwrapped(pc.map_lookup(maps, pa.scalar(key, maps.type.key_type), "last"))
        for key in names
    }


def _holds_maps(array: pa.Array) -> bool:
    return pa.types.is_map(array.type) or (is_text(array) and spellings.mostly(array, r"^\{"))


def cell_shape(array: pa.Array) -> tuple[int, ...]:
    """The shape that most of the first cells have."""
    sample = array.drop_null()[: spellings.SAMPLE_ROWS]
    if is_text(sample) and spellings.mostly(sample, spellings.LIST):
        shapes = Counter(spellings.text_shape(text) for text in sample[:50].to_pylist())
        return shapes.most_common(1)[0][0]
    if not is_list(sample) or not len(sample):
        return ()
    length = pc.mode(pc.list_value_length(sample))[0]["mode"].as_py()
    return (length, *cell_shape(unwrapped(sample.flatten())))


def holds_categories(array: pa.Array) -> bool:
    """Whether this is text that stands for itself, and not numbers with a stray word among them."""
    if not is_text(array) or array.null_count == len(array):
        return False
    return not (spellings.mostly(array, _NUMERIC) or holds_truths(array))


def holds_bytes(array: pa.Array) -> bool:
    kind = array.type
    while isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType):
        kind = kind.value_type
    return bool(kind == pa.uint8())


def holds_truths(array: pa.Array) -> bool:
    """Whether the cells are true or false, as booleans or spelled out."""
    if is_text(array):
        # The first cell may be a unit, which is then a bad cell and no third category.
        return spellings.mostly(array[1:] if len(array) > 2 else array, "^(true|false)$", share=1)
    return pa.types.is_boolean(array.type)


def truths_as_numbers(array: pa.Array) -> pa.Array:
    """Spelled-out truths as "1" and "0". Elsewhere a stray TRUE is a bad cell, not a 1."""
    if not is_text(array):
        return array
    words = pc.utf8_lower(array)
    known = pc.index_in(words, pa.array(list(spellings.TRUTHS), words.type))
    digits = pa.array(list(map(str, spellings.TRUTHS.values())), words.type)
    return pc.coalesce(digits.take(known), array)


def holds_whole_numbers(array: pa.Array) -> bool:
    """Whether the cells are written as integers: 20 is, 20.0 is not."""
    if is_list(array):
        return holds_whole_numbers(unwrapped(array.flatten()))
    if is_text(array):
        numeric = spellings.matches(array, _NUMERIC)
        whole = spellings.matches(array, f"{spellings.WHOLE}|^nan$")
        return not pc.any(pc.and_not(numeric, whole)).as_py()
    return not (pa.types.is_floating(array.type) or pa.types.is_decimal(array.type))


def numbers(array: pa.Array, size: int = 1, dtype: type = np.float64) -> np.ndarray:
    """A (rows, size) array. Rows whose cell does not hold `size` numbers hold NaN."""
    if is_text(array) and spellings.matches(array, spellings.LIST).true_count:
        array = spellings.split_lists(pc.if_else(spellings.ambiguous(array), None, array))
    counts = np.ones(len(array), np.int64)
    while is_list(array):
        lengths = pc.list_value_length(array).fill_null(0).to_numpy()
        totals = np.concatenate([[0], np.cumsum(lengths)])
        counts = np.diff(totals[np.cumsum(counts)], prepend=0)
        array = unwrapped(array.flatten())
    with np.errstate(over="ignore"):
        values: np.ndarray = _scalars(array).astype(dtype, copy=False)
    fits = counts == size
    if fits.all():
        return values.reshape(len(counts), size)
    rows: np.ndarray = np.full((len(counts), size), np.nan, dtype)
    rows[fits] = values[np.repeat(fits, counts)].reshape(-1, size)
    return rows


def texts(array: pa.Array) -> pa.Array:
    """Cells as text, such that 7, 7.0 and "7" are the same."""
    kind = array.type
    if isinstance(kind, pa.FixedSizeBinaryType) or kind in (pa.binary(), pa.large_binary()):
        with suppress(pa.ArrowInvalid):
            return texts(unwrapped(array.cast(pa.binary()).cast(pa.string())))
        return pa.array([cell and cell.hex() for cell in array.to_pylist()], pa.string())
    if is_list(array):
        single = pc.if_else(pc.equal(pc.list_value_length(array), 1), array, None)
        return texts(unwrapped(pc.list_element(single, 0)))
    if pa.types.is_floating(array.type):
        array = pc.if_else(pc.is_nan(array), None, array)
        with suppress(pa.ArrowInvalid):
            return array.cast(pa.int64()).cast(pa.string())
        encoded = array.dictionary_encode()
        words = list(map(category_text, encoded.dictionary.to_numpy()))
        return pa.array(words, pa.string()).take(encoded.indices)
    array = array.cast(pa.string())
    if pc.match_substring(array, ".0").true_count:
        return pc.replace_substring_regex(array, WHOLE_WITH_DECIMALS, r"\1")
    return array


def instants(array: pa.Array) -> np.ndarray:
    """Numbers that sort as the cells do, whether those are numbers, dates or ISO 8601 text."""
    if holds_categories(array):
        import pandas as pd

        times = pd.to_datetime(array.to_pandas(), errors="coerce", utc=True, format="ISO8601")
        array = pa.array(times)
    if pa.types.is_date(array.type) or pa.types.is_timestamp(array.type):
        zone = getattr(array.type, "tz", None)
        array = array.cast(pa.timestamp("us", zone), safe=False).cast(pa.int64())
    elif pa.types.is_temporal(array.type):
        counts = array.view(pa.int64() if array.type.bit_width == 64 else pa.int32())
        return numbers(counts)[:, 0] * _MICROSECONDS[array.type.unit]
    return numbers(array)[:, 0]


def holds_times(array: pa.Array) -> bool:
    """Whether `instants` gives microseconds, and not the cells' own numbers."""
    return holds_categories(array) or pa.types.is_temporal(array.type)


def absent(array: pa.Array) -> np.ndarray:
    return array.is_null().to_numpy(zero_copy_only=False)


def without_missing_words(array: pa.Array) -> pa.Array:
    """Text with null for NA, n/a and their like."""
    if not is_text(array):
        return array
    is_missing = pc.is_in(pc.utf8_lower(array), pa.array(MISSING_WORDS, array.type))
    return pc.if_else(is_missing, None, array) if is_missing.true_count else array


def only_lacks_values(array: pa.Array, values: np.ndarray) -> np.ndarray:
    """The rows whose NaNs among `values` stand for missing numbers, and not for wrong cells."""
    if is_text(array):
        is_listed = spellings.matches(array, spellings.LIST_WITH_GAPS).fill_null(False)
        has_digits = spellings.matches(array, r"\d").fill_null(False)
        fits = ~np.isnan(values).all(axis=1) | ~has_digits.to_numpy(zero_copy_only=False)
        return absent(array) | (is_listed.to_numpy(zero_copy_only=False) & fits)
    if is_list(array):
        inner = array
        while is_list(inner):
            inner = inner.flatten()
        lengths = pc.list_value_length(array).fill_null(0).to_numpy()
        fits = (lengths == values.shape[1]) | ~np.isnan(values).all(axis=1)
        are_numbers = pa.types.is_floating(inner.type) or pa.types.is_integer(inner.type)
        return blank(array) | (fits & (are_numbers or pa.types.is_null(inner.type)))
    return absent(array) | pa.types.is_floating(array.type)


def blank(array: pa.Array) -> np.ndarray:
    """Absent, or an empty list."""
    if not is_list(array) and not is_text(array):
        return absent(array)
    empty = pc.equal(pc.list_value_length(array), 0) if is_list(array) else pc.equal(array, "[]")
    return empty.fill_null(True).to_numpy(zero_copy_only=False)


def fault(cell: pa.Array, size: int) -> str:
    """Why the one cell in `cell` did not give `size` finite numbers."""
    if not cell[0].is_valid:
        return EMPTY
    parts = cell
    if is_text(cell) and spellings.matches(cell, spellings.LIST).true_count:
        if spellings.ambiguous(cell).true_count:
            return (
                f"{printable(repr(cell[0].as_py()))} can be read in two ways; "
                "write numbers with decimal points and minus signs"
            )
        parts = spellings.split_lists(cell)
    while is_list(parts):
        parts = unwrapped(parts.flatten())
    for value, number in zip(parts.to_pylist(), _scalars(parts), strict=True):
        if value is None:
            return "a value is missing (null or NaN)"
        if math.isinf(number):
            return "a value is infinite"
        if math.isnan(number):
            is_nan = str(value).strip().lower() == "nan"
            return "a value is NaN" if is_nan else f"{printable(repr(value))} is not a number"
        if abs(float(number)) > float(np.finfo(np.float32).max):
            return f"{number:g} is too large for a 32-bit float"
    return f"the cell holds {len(parts)} numbers, not {size}"


def _listed_truths_as_numbers(array: pa.Array) -> pa.Array:
    is_listed = spellings.matches(array, r"^\[([\s,\[\]]|true|false)*(true|false)[\s\]]+$")
    if not is_listed.true_count:
        return array
    with_ones = pc.replace_substring(pc.utf8_lower(array), "true", "1")
    return pc.if_else(is_listed, pc.replace_substring(with_ones, "false", "0"), array)


def _scalars(array: pa.Array) -> np.ndarray:
    kind = array.type
    if is_text(array):
        array = spellings.parsed_numbers(array)
    elif pa.types.is_boolean(kind) or pa.types.is_decimal(kind) or pa.types.is_float16(kind):
        array = array.cast(pa.float64(), safe=False)
    elif not (pa.types.is_integer(kind) or pa.types.is_floating(kind)):
        return np.full(len(array), np.nan)
    return array.to_numpy(zero_copy_only=False)
