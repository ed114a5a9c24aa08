"""The candidates that a caller lists, as ids or as mappings, read as the log's were."""

import json
from collections.abc import Mapping
from functools import cached_property
from numbers import Real
from typing import Any

import numpy as np

from offbeat.core.offers import KEY_SIZE, MOST_CANDIDATES, Offers, keys_of
from offbeat.core.preprocessing import is_missing
from offbeat.core.spaces import CandidateSet, Field, field_offsets
from offbeat.errors import InputError, listing, printable
from offbeat.policy.lookup import ABSENT, in_latest, inside
from offbeat.policy.observations import category_codes, category_text, positions


class OfferReader:
    def __init__(self, space: CandidateSet, fills: bool, history: int) -> None:
        self._space, self._fills, self._history = space, fills, history

    def listed(self, obs: Any, candidates: Any) -> Any:
        """Those that are given, or else those in the observation. None stands for all the table."""
        column = self._space.column
        if candidates is None and column:
            if (candidates := in_latest(obs, column, self._history)) is ABSENT:
                candidates = None
            if candidates is None:
                raise InputError(
                    "The policy chooses among candidates, so it needs them: as candidates, or "
                    f"under {printable(column)} in the observation."
                )
        return candidates

    def read(self, candidates: Any, rows: int | None, most: float = np.inf) -> Offers:
        """One list serves all of the `rows`, and may set their number if that is None."""
        if isinstance(candidates, Offers):
            offers, is_one = candidates, False
        elif candidates is None:
            offers, is_one = self.whole_table, True
        else:
            lists = self.lists_in(candidates, 1)
            offers, is_one = self._read(lists), len(lists) == 1
        if len(offers.values) * ((rows or 1) if is_one else 1) > most:
            raise InputError(f"There are more than {most:,} candidates in all.")
        if is_one:
            return offers.take(np.zeros(rows or 1, np.int64))
        if rows not in (None, len(offers)):
            raise InputError(
                f"There are {len(offers)} lists of candidates for {rows} observations."
            )
        return offers

    def lists_in(self, candidates: Any, rows: int) -> list[list[Any]]:
        """A list for each row, or none if every row offers all of the table."""
        if candidates is None:
            return []
        cells = _as_list(candidates)
        [first, *others] = self._space.fields
        if not (others or self._space.id_name) and first.shape and _depth(cells) > len(first.shape):
            is_one = _depth(cells) == len(first.shape) + 1  # each candidate is a list of numbers
            cells = [[{first.name: each} for each in row] for row in ([cells] if is_one else cells)]
        lists = list(map(_as_list, cells)) if any(map(_is_list, cells)) else [cells]
        return lists * rows if len(lists) == 1 else lists

    @cached_property
    def whole_table(self) -> Offers:
        assert self._space.table is not None
        return self._read([list(self._space.table.ids)])

    @cached_property
    def _table(self) -> tuple[dict[str, int], np.ndarray]:
        table, width = self._space.table, self._space.features.size
        ids, values = (table.ids, table.values) if table else ((), ())
        rows = {category_text(each): row for row, each in enumerate(ids)}
        return rows, np.array(values, np.float32).reshape(-1, width)

    def _read(self, lists: list[list[Any]]) -> Offers:
        counts = np.array([len(each) for each in lists])
        if not 0 < counts.min() <= counts.max() <= MOST_CANDIDATES:
            odd = counts.max() if counts.min() else 0
            raise InputError(f"A row lists from 1 to {MOST_CANDIDATES:,} candidates, not {odd:,}.")
        space, items = self._space, [item for each in lists for item in each]
        offers = Offers(np.zeros((len(items), space.features.size + KEY_SIZE), np.float32), counts)
        ids, texts = offers.positions + space.first_position, []
        if space.id_name:
            ids = np.fromiter(map(self._id, items), object, len(items))
            texts = list(map(category_text, ids))
            offers.values[:, -KEY_SIZE:] = keys_of(texts)
            if len(set(zip(offers.rows.tolist(), texts, strict=True))) < len(texts):
                raise InputError("A list of candidates has the same id twice.")
        for field, at in zip(space.fields, field_offsets(space.fields), strict=True):
            offers.values[:, at : at + field.size] = self._feature(field, at, items, texts)
        return Offers(offers.values, counts, ids)

    def _id(self, item: Any) -> Any:
        name = str(self._space.id_name)
        found = inside(item, name) if isinstance(item, Mapping) else item
        found = found.item() if isinstance(found, np.generic) else found
        if not isinstance(found, str | int | float) or is_missing(found, in_words=False):
            raise InputError(f"Every candidate needs its {printable(name)}, as text or a number.")
        return found

    def _feature(self, field: Field, at: int, items: list[Any], ids: list[str]) -> np.ndarray:
        space, (rows, table) = self._space, self._table
        if field.name == space.id_name:
            return category_codes(field, ids)[:, None]
        cells = [inside(i, field.name) if isinstance(i, Mapping) else ABSENT for i in items]
        is_own = np.array([cell is not ABSENT and cell is not None for cell in cells])
        values = np.full((len(items), field.size), np.nan, np.float32)
        values[is_own] = _numbers(field, [c for c, own in zip(cells, is_own, strict=True) if own])
        lacking = ~is_own
        if space.table and field.name in space.table.fields:
            found = np.array([rows.get(each, -1) for each in ids])
            if (is_new := lacking & (found < 0)).any():
                raise InputError(
                    f"The candidate {printable(ids[is_new.argmax()])} is not in the policy's table "
                    f"of items. Give it with its features ({listing(f.name for f in space.fields)})"
                    ", or give a newer table with --action-features."
                )
            values[lacking] = table[found[lacking], at : at + field.size]
            return values
        may_lack = self._fills or at in space.gaps or "" in (field.categories or ())
        is_unnamed = not any(isinstance(item, Mapping) for item in items)
        if is_unnamed or (np.isnan(values).any() and not may_lack):
            names = dict.fromkeys(filter(None, [space.id_name, *(f.name for f in space.fields)]))
            raise InputError(
                f"A candidate lacks {printable(field.name)}. Each needs {listing(names)}, by name."
            )
        if field.categories is not None:
            values[lacking] = positions([""], field.categories)
        return values


def _numbers(field: Field, cells: list[Any]) -> np.ndarray:
    if field.categories is not None:
        return category_codes(field, cells)[:, None]
    try:
        with np.errstate(over="ignore"):
            known = [np.nan if isinstance(c, str) and is_missing(c) else c for c in cells]
            values = np.array(known, np.float32).reshape(len(cells), field.size)
        if not np.isinf(values).any():
            return values
    except (TypeError, ValueError, OverflowError):
        pass
    what = f"finite numbers of shape {field.shape}" if field.shape else "a finite number"
    raise InputError(f"Each candidate's {printable(field.name)} should be {what}.")


def _depth(cell: Any) -> int:
    """Of the lists around its first number, or 0 if it holds none."""
    depth = 0
    while isinstance(cell, list | tuple | np.ndarray) and len(cell):
        cell, depth = cell[0], depth + 1
    return depth if isinstance(cell, Real) else 0


def _is_list(cell: Any) -> bool:
    is_written = isinstance(cell, str) and cell.startswith("[") and cell.endswith("]")
    return is_written or isinstance(cell, list | tuple | np.ndarray) or hasattr(cell, "columns")


def _as_list(cell: Any) -> list[Any]:
    """Also from a frame with a row for each candidate, and from JSON, as a CSV file holds it."""
    if hasattr(cell, "columns"):
        return list(cell.to_dict("records"))
    try:
        cell = json.loads(cell) if isinstance(cell, str) else cell
        if not isinstance(cell, str | Mapping):
            return list(cell)
    except (TypeError, ValueError, RecursionError):
        pass
    raise InputError(f"The candidates of a row are a list, not {printable(repr(cell))}.")
