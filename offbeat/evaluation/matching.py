"""Where a log has what a policy observes, which may have been trained on another."""

import logging
from typing import Any

import numpy as np

from offbeat.core.offers import KEY_SIZE, Offers, joined_keys, keys_of
from offbeat.core.preprocessing import roots
from offbeat.core.spaces import ActionSpace, CandidateSet, Mixed, ObservationSpace, field_offsets
from offbeat.core.spec import DataSpec
from offbeat.errors import InputError, listing
from offbeat.policy.observations import category_text, positions

logger = logging.getLogger(__name__)


def check_same_actions(mine: ActionSpace, logged: ActionSpace, name: str) -> None:
    def form(space: ActionSpace) -> object:
        size = 0 if space.kind in ("discrete", "candidates") else space.size
        return space.kind, size, isinstance(space, Mixed) and space.amounts

    if form(mine) != form(logged):
        raise InputError(f"{name}: its actions are {mine}, but the log's are {logged}.")


class MatchingFeatures:
    """A log's candidates with a policy's features, in its order and by its codes.

    Where the log's table of items has changed, the policy goes by its own, as it will when shipped.
    """

    def __init__(self, mine: CandidateSet, logged: CandidateSet, name: str) -> None:
        if mine.id_name and not logged.id_name:
            raise InputError(
                f"{name}: it chooses by {listing([mine.id_name])}, but this log's actions are read "
                f"as positions. If they are ids, give them that name, as with --derive "
                f"{listing([mine.id_name])}=NAME --column action={listing([mine.id_name])}."
            )
        offsets = zip(logged.fields, field_offsets(logged.fields), strict=True)
        theirs = {field.name: (field, at) for field, at in offsets}
        self._columns: list[int] = []
        self._codes: dict[int, np.ndarray] = {}
        for field in mine.fields:
            other, at = theirs.get(field.name, (None, 0))
            is_text = field.categories is not None
            if not other or other.size != field.size or (other.categories is not None) != is_text:
                raise InputError(
                    f"{name}: its candidates have {listing(f.name for f in mine.fields)}, but the "
                    f"log's have {listing(theirs)}, and {listing([field.name])} is not alike. "
                    "Give the data options that it was trained with."
                )
            if is_text:
                codes = positions(other.categories or (), field.categories or ())
                self._codes[len(self._columns)] = np.append(codes, -1)
            self._columns += range(at, at + field.size)
        self._columns += range(-KEY_SIZE, 0)
        self._changed = self._changes(mine, logged, name) if mine.table and logged.table else None

    def __call__(self, cells: np.ndarray) -> Offers:
        offers = Offers.of(cells)
        values = self._matched(offers.values)
        if self._changed:
            keys, now, then = self._changed
            at = np.searchsorted(keys, joined := joined_keys(values)).clip(max=len(keys) - 1)
            is_of_table = (keys[at] == joined)[:, None] & _are_same(values, now[at])
            values = np.where(is_of_table, then[at], values)
        return Offers(values, offers.counts)

    def _matched(self, logged: np.ndarray) -> np.ndarray:
        values = logged[:, self._columns]
        for at, codes in self._codes.items():
            values[:, at] = codes[np.nan_to_num(values[:, at], nan=-1).astype(int)]
        return values

    def _changes(self, mine: CandidateSet, logged: CandidateSet, name: str) -> Any:
        """For the items that differ: their keys in order, the log's values and the policy's."""
        assert mine.table and logged.table
        then, now = _items(mine), self._matched(_items(logged))
        keys, own, theirs = np.intersect1d(joined_keys(then), joined_keys(now), return_indices=True)
        both = set(mine.table.fields) & set(logged.table.fields)
        is_given = np.repeat([f.name in both for f in mine.fields], [f.size for f in mine.fields])
        new, now = len(now) - len(keys), now[theirs]
        then = np.where(np.append(is_given, [False] * KEY_SIZE), then[own], now)
        differs = ~_are_same(then, now).all(axis=1)
        if differs.any() or new:
            logger.warning(
                "%s: the table of items has changed since it was trained, with %d items altered "
                "and %d new. It is judged by its own values for those that it has. To judge or "
                "ship it with the newer table, pass --action-features.",
                *(name, differs.sum(), new),
            )
        return (keys[differs], now[differs], then[differs]) if differs.any() else None


def _items(space: CandidateSet) -> np.ndarray:
    assert space.table
    values = np.array(space.table.values, np.float32).reshape(len(space.table.ids), -1)
    return np.hstack([values, keys_of(map(category_text, space.table.ids))])


def _are_same(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return np.asarray((first == second) | (np.isnan(first) & np.isnan(second)))


def matching_columns(
    policy: DataSpec, log: DataSpec, name: str
) -> tuple[tuple[int, ...], dict[int, np.ndarray]]:
    """Where the log has each of the policy's numbers, and its codes as the policy's."""
    mine, theirs = policy.observations, log.observations
    offsets = zip(theirs.fields, field_offsets(theirs.fields), strict=True)
    places = {field.name: range(at, at + field.size) for field, at in offsets}
    columns = list(range(theirs.raw_size))
    if all(field.name in places for field in mine.fields):
        columns = [at for field in mine.fields for at in places[field.name]]
    words = {
        n: theirs.vocabularies[at] for n, at in enumerate(columns) if at in theirs.vocabularies
    }
    shapes = [[image.shape for image in space.images] for space in (mine, theirs)]
    if mine.is_empty:
        return (), {}
    _check_meanings(mine, theirs, name)
    if (len(columns), words.keys(), shapes[1]) != (
        mine.raw_size,
        mine.vocabularies.keys(),
        shapes[0],
    ):
        raise InputError(
            f"{name}: it observes {listing(field.name for field in mine.fields + mine.images)} "
            f"({mine}), but the log has {listing(places)} ({theirs}). "
            "Give the data options that it was trained with."
        )
    lookups = {n: positions(words[n], own) for n, own in mine.vocabularies.items()}
    return tuple(columns), lookups


def _check_meanings(mine: ObservationSpace, theirs: ObservationSpace, name: str) -> None:
    """Columns that are named alike may have been negated or derived otherwise."""
    own, logged = (dict(s.derivation.columns if s.derivation else ()) for s in (mine, theirs))
    names = {field.name for field in theirs.fields}
    raw = dict(mine.derivation.inputs if mine.derivation else ())
    for field in mine.fields:
        opposite = field.name[1:] if field.name.startswith("-") else f"-{field.name}"
        is_raw = any(root in own.keys() & raw.keys() - logged.keys() for root in roots(field.name))
        if is_raw or (opposite in names and field.name not in names):
            raise InputError(
                f"{name}: it observes {listing([field.name])} as derived or negated in its "
                "training log, and this log is read otherwise. "
                "Give the data options that it was trained with."
            )
    replaced = logged.keys() & dict(theirs.derivation.inputs if theirs.derivation else ()).keys()
    read = own.keys() | (replaced & set(mine.raw_names))
    if other := [each for each, sql in logged.items() if each in read and own.get(each) != sql]:
        logger.warning("%s: this log derives %s otherwise than it does.", name, listing(other))
