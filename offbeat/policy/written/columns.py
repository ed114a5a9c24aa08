"""Stored observations as the columns that the user's file had."""

from collections.abc import Container

import numpy as np

from offbeat.core.offers import Offers
from offbeat.core.spaces import CandidateSet, Field, ObservationSpace, field_offsets

# Numbers are float64, with NaN where they are missing. Text is objects, with None. Truths are
# bool, and masked where they are missing.
Columns = dict[str, np.ndarray]

_USUAL = 1e-13, 1e15  # sizes whose rounding needs only the powers of ten that a float64 holds


def column_name(field: Field) -> str:
    return field.name.removeprefix("-")


def columns_of(
    space: ObservationSpace, numbers: np.ndarray, pixels: np.ndarray | None, wanted: Container[str]
) -> Columns:
    """`numbers` are as a prepared log holds them: filled, and followed by the marks of gaps."""
    raw, columns = numbers[:, : space.raw_size].astype(np.float32), {}
    if space.filling and (marked := list(space.filling.marked)):
        raw[:, marked] = np.where(numbers[:, space.raw_size :] == 1, np.nan, raw[:, marked])
    for field, offset in zip(space.fields, field_offsets(space.fields), strict=True):
        if column_name(field) in wanted:
            values = raw[:, offset : offset + field.size].reshape(len(raw), *field.shape)
            columns[column_name(field)] = _as_logged(field, values)
    for image, values in zip(space.images, space.split_images(pixels), strict=True):
        if column_name(image) in wanted:
            columns[column_name(image)] = values.copy()
    return columns


def feature_names(space: CandidateSet, observed: Container[str]) -> dict[str, Field]:
    """A candidate's feature is candidate.NAME, and also NAME unless the observation has that."""
    bare = {field.name: field for field in space.fields if field.name not in observed}
    return bare | {f"candidate.{field.name}": field for field in space.fields}


def pair_columns(
    space: CandidateSet, columns: Columns, offers: Offers, observed: Container[str] | None = None
) -> Columns:
    """A row for each candidate: its own row's `columns`, and its features."""
    own = columns_of(space.features, offers.features, None, [f.name for f in space.fields])
    names = feature_names(space, columns if observed is None else observed)
    repeated = {name: values[offers.rows] for name, values in columns.items()}
    return repeated | {name: own[field.name] for name, field in names.items()}


def shortest_decimals(values: np.ndarray) -> np.ndarray:
    """Each float32 as the float64 that it prints as, so that a logged 0.1 equals 0.1 again."""
    narrow = values.ravel()
    wide = narrow.astype(np.float64)
    is_usual = (np.abs(wide) > _USUAL[0]) & (np.abs(wide) < _USUAL[1])
    left = np.flatnonzero(is_usual)
    for digits in range(6, 10):  # arithmetic, since going through text is slow
        places = digits - 1 - np.floor(np.log10(np.abs(wide[left])))
        up, down = 10.0 ** places.clip(0), 10.0 ** (-places).clip(0)
        rounded = np.round(wide[left] * up / down) * down / up
        fits = rounded.astype(np.float32) == narrow[left]
        wide[left[fits]], left = rounded[fits], left[~fits]
    rest = ~is_usual & np.isfinite(wide) & (wide != 0)
    wide[rest] = narrow[rest].astype(str).astype(np.float64)
    return wide.reshape(values.shape)


def _as_logged(field: Field, values: np.ndarray) -> np.ndarray:
    is_negated = field.column.startswith("-")
    if field.categories is not None:
        words = np.array([word or None for word in field.categories] + [None], object)
        return words[np.nan_to_num(values, nan=-1).astype(int)]
    if field.boolean:
        return np.ma.masked_array((values != 0) != is_negated, np.isnan(values))
    return shortest_decimals(0 - values if is_negated else values)
