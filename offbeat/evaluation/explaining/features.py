"""The single values that a rule can ask about, under the user's names."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from offbeat.core.spaces import Field, ObservationSpace, field_offsets
from offbeat.core.sql import expressions
from offbeat.core.sql.spelling import identifier
from offbeat.policy.written.columns import column_name, columns_of

_MOST_WORDS = 100  # beyond these, a tree would only learn ids by heart


@dataclass(frozen=True, eq=False)
class Feature:
    """`values` are NaN where missing. A word is its position, and all rare ones the one after."""

    name: str
    sql: str
    values: np.ndarray
    words: tuple[str | bool, ...] | None = None
    has_gaps: bool = False  # anywhere in the log

    @cached_property
    def ranks(self) -> np.ndarray:
        """scikit-learn takes numbers that differ by less than 1e-7 for equal."""
        ranks = np.unique(self.values, return_inverse=True)[1].astype(np.float32)
        return np.where(np.isnan(self.values), np.float32("nan"), ranks)

    @cached_property
    def codes(self) -> np.ndarray:
        """Of words, with the missing ones last."""
        return np.nan_to_num(self.values, nan=len(self.words or ()) + 1).astype(int)


def entries_of(field: Field) -> list[str]:
    """What follows its name for each of its numbers. They count from 1, as in a rule."""
    return ["".join(f"[{at + 1}]" for at in index) for index in np.ndindex(field.shape)]


def nameable(space: ObservationSpace) -> list[Field]:
    """SQL ignores case, and takes some names for the clock's."""
    found: dict[str, Field] = {}
    for field in space.fields:
        try:
            expressions.parsed(identifier(column_name(field)))
        except expressions.SqlError:
            continue
        found.setdefault(column_name(field).lower(), field)
    return list(found.values())


def features_of(
    space: ObservationSpace, numbers: np.ndarray, gaps: tuple[int, ...], prefix: str = ""
) -> Iterator[Feature]:
    """`gaps` are the positions at which the log lacks some numbers."""
    fields = nameable(space)
    bare = ObservationSpace(space.fields, filling=space.filling)
    columns = columns_of(bare, numbers, None, set(map(column_name, fields)))
    offsets = dict(zip(space.fields, field_offsets(space.fields), strict=True))
    for field in fields:
        name = column_name(field)
        cells = columns[name].reshape(len(numbers), -1)
        for at, entry in enumerate(entries_of(field)):
            values, words = _coded(field, cells[:, at])
            has_gaps = offsets[field] + at in gaps or bool(np.isnan(values).any())
            sql = prefix + identifier(name) + entry
            yield Feature(prefix + name + entry, sql, values, words, has_gaps)


def _coded(field: Field, cells: np.ndarray) -> tuple[np.ndarray, tuple[str | bool, ...] | None]:
    if field.categories is None:
        numbers = np.ma.filled(cells.astype(float), np.nan)
        return numbers, (False, True) if field.boolean else None
    column = pd.Series(cells, dtype=object)
    common = set(column.value_counts().index[:_MOST_WORDS])
    words = tuple(word for word in field.categories if word in common)
    codes = pd.Index(words, dtype=object).get_indexer(column)
    return np.where(column.isna(), np.nan, np.where(codes < 0, len(words), codes)), words
