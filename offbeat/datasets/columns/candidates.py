"""Reading each row's candidates, for a log or for a trained policy, and checking every one."""

import os
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from offbeat.core.offers import KEY_SIZE, MOST_CANDIDATES, Offers, keys_of
from offbeat.core.spaces import CandidateSet, Field, field_offsets
from offbeat.datasets.columns import cells
from offbeat.datasets.columns.features import (
    Coder,
    Leaves,
    Spelled,
    find_leaf,
    known_codes,
    numbers_of,
)
from offbeat.datasets.columns.items import ItemFile, Items, items_of
from offbeat.datasets.columns.lists import candidate_leaves, lists_in
from offbeat.datasets.columns.ragged import with_placeholders
from offbeat.datasets.columns.rows import CheckedTable
from offbeat.datasets.readers.base import Hints, reported_as
from offbeat.errors import InputError, listing, printable

LACKS_NUMBER, OF_THE_TABLE = "lacks a number", "of --action-features "


def too_long(count: int) -> str:
    return f"it lists {count:,} candidates; the limit is {MOST_CANDIDATES:,}"


def offers_in(source: CheckedTable, array: pa.Array | None, space: CandidateSet) -> Offers:
    """The lists of a new table, in their own order. With no `array`, rows offer all of the table.

    A row with no list gets one placeholder, and is rejected unless `source.acted` excuses it.
    """
    items = items_of(space.table) if space.table else None
    listed = read_lists(source, array, space, items, known_codes)
    offers, ids = listed.offers, listed.ids
    if ids is None:
        answers = offers.positions + space.first_position
    elif space.has_whole_ids and ids.are_whole:
        answers = ids.as_integers()[ids.indices]
    else:
        answers = ids.words.to_numpy(zero_copy_only=False)[ids.indices]
    return with_placeholders(replace(offers, ids=answers))


def with_table(space: CandidateSet, path: str | os.PathLike[str]) -> CandidateSet:
    """The space with a fresh table of items, which has to give what its own did."""
    if space.id_name is None:
        raise InputError("--action-features needs ids, and this policy's candidates have none.")
    file = ItemFile.read(os.fspath(path), [space.id_name, space.id_name.split(".")[-1]], Hints())
    items = file.items(space.fields, space.id_name, known_codes)
    needed = space.table.fields if space.table else ()
    if (lacking := [name for name in needed if name not in items.fields]) or not items.fields:
        raise InputError(
            f"{file.name}: the policy reads {listing(lacking or (f.name for f in space.fields))} "
            f"of each item, but the columns are {listing(map('.'.join, file.leaves)) or 'none'}."
        )
    if space.column is None and len(items.ids) > MOST_CANDIDATES:
        raise InputError(
            f"{file.name}: every row would offer all {len(items.ids):,} items, and the limit is "
            f"{MOST_CANDIDATES:,}."
        )
    return replace(space, table=items.table())


@dataclass(frozen=True)
class Listed:
    offers: Offers  # in the lists' own order; a row may have none
    ids: Spelled | None
    unread: list[tuple[str, ...]]  # the structs' other filled fields


def read_lists(
    source: CheckedTable,
    array: pa.Array | None,
    space: CandidateSet,
    items: Items | None,
    coder: Coder,
) -> Listed:
    with reported_as(f"{source.file}: the candidates cannot be read"):
        return _Reading(source, array, space, items).listed(coder)


class _Reading:
    def __init__(
        self, source: CheckedTable, array: pa.Array | None, space: CandidateSet, items: Items | None
    ) -> None:
        self.source, self.space, self.items = source, space, items
        self.column = space.column or space.id_name or ""
        self.ids: Spelled | None = None
        self.leaves: Leaves = {}
        if array is not None:
            self._take_lists(cells.unwrapped(array))
        elif items is None or len(items.ids) > MOST_CANDIDATES:
            raise InputError(
                f"{source.file}: no column lists the candidates, as {printable(self.column)} did."
            )
        else:
            self.counts = len(items.ids) * ~source.unread
            every = np.tile(np.arange(len(items.ids)), np.count_nonzero(self.counts))
            self.ids = Spelled(items.ids, every)
        self.rows = np.repeat(np.arange(len(self.counts)), self.counts)
        self.values = np.zeros((len(self.rows), space.features.raw_size + KEY_SIZE), np.float32)

    def _take_lists(self, array: pa.Array) -> None:
        lists, source = lists_in(array), self.source
        counts, are_long = lists.counts, lists.counts > MOST_CANDIDATES
        source.reject(
            lists.odd, self.column, lambda row: f"{printable(repr(array[row].as_py()))} is no list"
        )
        source.reject(are_long, self.column, lambda row: too_long(counts[row]))
        source.reject((counts == 0) & source.acted, self.column, "it lists no candidates")
        items, are_read = lists.items, ~(are_long | source.unread)
        if not are_read.all():
            items = items.filter(np.repeat(are_read, counts))
        self.counts, self.leaves = counts * are_read, candidate_leaves(items)
        if self.space.id_name:
            keys = find_leaf(self.leaves, self.space.id_name) or ()
            self.ids = Spelled.of(self.leaves.pop(keys, pa.nulls(len(items))))

    def listed(self, coder: Coder) -> Listed:
        places = None
        if self.ids is not None:
            self._check_ids(self.ids)
            places = self.ids.among(self.items.ids) if self.items else None
            self.values[:, -KEY_SIZE:] = self._keys(self.ids)[self.ids.indices]
        for field, at in zip(self.space.fields, field_offsets(self.space.fields), strict=True):
            span = slice(at, at + field.size)
            values, lacking = self._own(field, coder)
            if self.items and places is not None and field.name in self.items.fields:
                self._reject(lacking & (places < 0), lambda _: "is not in --action-features")
                values = np.where(lacking[:, None], self.items.values[:, span][places], values)
            elif field.categories is not None and lacking.any():
                values[lacking] = coder(field, Spelled.of(pa.nulls(1)))
            self._check_gaps(field, at, values)
            self.values[:, span] = values
        unread = [keys for keys, leaf in self.leaves.items() if leaf.null_count < len(leaf)]
        return Listed(Offers(self.values, self.counts), self.ids, unread)

    def _keys(self, ids: Spelled) -> np.ndarray:
        is_table = self.items is not None and ids.words is self.items.ids
        return self.items.keys if self.items and is_table else keys_of(ids.words.to_pylist())

    def _own(self, field: Field, coder: Coder) -> tuple[np.ndarray, np.ndarray]:
        """What the lists themselves say of a field, and the candidates of which they do not."""
        count = len(self.rows)
        if self.ids is not None and field.name == self.space.id_name:
            return coder(field, self.ids)[:, None], np.zeros(count, bool)
        if (keys := find_leaf(self.leaves, field.name)) is None:
            return np.full((count, field.size), np.nan, np.float32), np.ones(count, bool)
        array = self.leaves.pop(keys)
        if field.categories is not None:
            spelled = Spelled.of(array)
            return coder(field, spelled)[:, None], spelled.blank
        values, is_odd = numbers_of(field, array)
        self._reject(
            is_odd,
            lambda at: (
                f"has a bad {printable(field.name)}: " + cells.fault(array[at : at + 1], field.size)
            ),
        )
        values[is_odd] = 0
        return values, np.isnan(values).all(axis=1)

    def _check_ids(self, ids: Spelled) -> None:
        self._reject(ids.blank, lambda _: f"has no {printable(str(self.space.id_name))}")
        pairs = self.rows * len(ids.words) + ids.indices
        ranked = np.sort(pairs)
        if len(twice := ranked[1:][ranked[1:] == ranked[:-1]]):
            self._reject(np.isin(pairs, twice), lambda _: "is listed more than once")

    def _check_gaps(self, field: Field, at: int, values: np.ndarray) -> None:
        if field.categories is None and (gaps := np.isnan(values)).any():
            gaps &= ~np.isin(at + np.arange(field.size), self.space.gaps)
            whose = OF_THE_TABLE * bool(self.items and field.name in self.items.fields)
            cause = f"{whose}{LACKS_NUMBER} in {printable(field.name)}"
            self._reject(gaps.any(axis=1), lambda _: cause)
            values[gaps] = 0

    def _reject(self, wrong: np.ndarray, cause: Callable[[int], str]) -> None:
        """Each row that has one of these candidates, for the first of them."""
        if not len(found := np.flatnonzero(wrong)):
            return
        rows = self.rows[found]

        def described(row: int) -> str:
            at = int(found[np.searchsorted(rows, row)])
            name = f"at position {at - self.counts[:row].sum() + self.space.first_position}"
            if self.ids is not None and not self.ids.blank[at]:
                name = self.ids.shown(at)
            return f"the candidate {name} {cause(at)}"

        where = np.bincount(rows, minlength=len(self.counts)) > 0
        self.source.reject(where, self.column, described)
