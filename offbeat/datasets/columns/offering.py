"""A log's candidates on their way to the store: decoded by run, then given one code and order."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa

from offbeat.core.offers import Offers
from offbeat.core.spaces import CandidateSet, field_offsets
from offbeat.datasets import limits
from offbeat.datasets.columns import cells, spellings
from offbeat.datasets.columns.candidate_layout import CandidateLayout, Positions
from offbeat.datasets.columns.candidates import read_lists
from offbeat.datasets.columns.features import Spelled, Words, too_many_words
from offbeat.datasets.columns.lists import rough_counts
from offbeat.datasets.columns.paths import find_column
from offbeat.datasets.columns.rows import CheckedTable, hashed
from offbeat.datasets.readers import base
from offbeat.datasets.roles import natural

NOT_LISTED = "is not among the row's candidates"


class OfferDecoder:
    """One run's candidates, with its own category codes."""

    def __init__(self, layout: CandidateLayout) -> None:
        self.layout = layout
        self.words = Words(layout.space.fields, layout.space.id_name, "")
        self.sound_codes: dict[str, set[int]] = {name: set() for name in self.words.codes}
        self.count = 0
        self.positions = Positions()
        self.unread: set[tuple[str, ...]] = set()
        self.has_whole_ids = layout.space.has_whole_ids

    def decode(self, source: CheckedTable, action: str) -> tuple[Offers, np.ndarray]:
        """The lists in their own order, and the position of each row's action."""
        space, self.words.file = self.layout.space, source.file
        array = source.column(space.column) if space.column else None
        listed = read_lists(source, array, space, self.layout.items, self.words)
        offers, ids, taken = listed.offers, listed.ids, source.column(action)
        self.unread.update(listed.unread)
        self.count += len(offers.values)
        if ids is None:
            return offers, self._places(source, action, offers.counts)
        self.has_whole_ids = self.has_whole_ids and ids.are_whole
        actions, places = Spelled.of(taken), np.full(len(offers), -1)
        found = np.flatnonzero(ids.indices == np.repeat(actions.among(ids.words), offers.counts))
        rows = np.searchsorted(offers.counts.cumsum(), found, "right")
        places[rows] = found - offers.firsts[rows]
        cause = NOT_LISTED if space.column else "is not in --action-features"
        source.reject(
            source.acted & (places < 0), action, lambda row: f"{actions.shown(row)} {cause}"
        )
        return offers, places.clip(0) * source.acted

    def _places(self, source: CheckedTable, action: str, counts: np.ndarray) -> np.ndarray:
        numbers, first = source.scalar(action), self.layout.space.first_position
        counted = source.acted & ~source.bad & ~source.unread
        self.positions += Positions.of(numbers[counted], counts[counted])
        places = numbers - first
        fits = (places == places.round()) & (places >= 0) & (places < counts)
        source.reject(
            source.acted & ~fits,
            action,
            lambda row: (
                f"{numbers[row]:g} is no position among {counts[row]} candidates, "
                f"counted from {first} (--first-position)"
            ),
        )
        return np.where(fits & source.acted, places, 0).astype(np.int64)

    def note_sound(self, offers: Offers, rows: np.ndarray) -> None:
        """Words that only bad rows hold are no categories."""
        fields, sound = self.layout.space.fields, np.repeat(rows, offers.counts)
        for field, at in zip(fields, field_offsets(fields), strict=True):
            if field.categories is not None:
                counts = np.bincount(offers.values[sound, at].astype(np.int64))
                self.sound_codes[field.name].update(np.flatnonzero(counts).tolist())

    @property
    def vocabularies(self) -> dict[int, tuple[str, ...]]:
        positions = self.layout.space.features.vocabularies
        return dict(zip(positions, map(tuple, self.words.codes.values()), strict=True))


def spans(layout: CandidateLayout, table: pa.Table) -> Iterator[slice]:
    """Rows whose candidates fill about one table. An id may stand for many numbers."""
    counts = np.full(len(table), len(layout.items.ids) if layout.items else 0)
    if layout.space.column and (at := find_column(table, layout.space.column)) is not None:
        counts = rough_counts(cells.unwrapped(table[at]))
    parts = counts.cumsum() * layout.item_bytes // base.TABLE_BYTES
    edges = [0, *(np.flatnonzero(np.diff(parts)) + 1).tolist(), len(table)]
    return map(slice, edges, edges[1:])


def listed_for_chosen(array: pa.Array, offers: Offers, places: np.ndarray) -> np.ndarray:
    """The cell's number or, where it lists one for every candidate, the chosen one's."""
    if cells.is_text(array) and spellings.matches(array, spellings.LIST).true_count:
        array = spellings.split_lists(array)
    if not cells.is_list(array):
        return cells.numbers(array)[:, 0]
    counts = rough_counts(array)
    values = np.append(cells.numbers(cells.unwrapped(array.flatten()))[:, 0], np.nan)
    fits = (counts == 1) | ((counts == offers.counts) & (counts > 0))
    return values[np.where(fits, counts.cumsum() - counts + places * (counts > 1), -1)]


def settled_space(runs: Sequence[OfferDecoder], source: str) -> CandidateSet:
    """With the vocabularies of the whole log and table, and no figures yet."""
    layout, fields = runs[0].layout, []
    for field in layout.space.fields:
        if field.categories is not None:
            seen = set(field.categories)
            for run in runs:
                sound = run.sound_codes[field.name]
                seen.update(w for w, code in run.words.codes[field.name].items() if code in sound)
            if len(seen) > limits.CATEGORIES:
                raise too_many_words(field, layout.space.id_name, source)
            field = replace(field, categories=in_natural_order(seen))
        fields.append(field)
    has_whole_ids = all(run.has_whole_ids for run in runs)
    return replace(layout.space, fields=tuple(fields), has_whole_ids=has_whole_ids)


def in_natural_order(words: set[str]) -> tuple[str, ...]:
    return tuple(sorted(words, key=lambda word: (natural(word), word)))


def recoded(
    values: np.ndarray, old: dict[int, tuple[str, ...]], new: dict[int, tuple[str, ...]]
) -> np.ndarray:
    """Candidates with the codes of other vocabularies. A word that those lack becomes -1."""
    changed = [at for at in old if old[at] != new[at]]
    values = values.copy() if changed else values
    for at in changed:
        position = {word: code for code, word in enumerate(new[at])}
        lookup = np.array([*(position.get(word, -1) for word in old[at]), -1], np.float32)
        values[:, at] = lookup[values[:, at].astype(np.int64)]
    return values


def in_stored_order(
    offers: Offers, places: np.ndarray, first_row: int, has_ids: bool
) -> tuple[Offers, np.ndarray, np.ndarray]:
    """With the new positions of the chosen candidate and of the first.

    Logs often list the chosen candidate first, which must not show among equal ones.
    """
    ties = None
    if not has_ids:
        ties = hashed(((first_row + offers.rows) << 16) + offers.positions)
    order, listing = offers.order(ties), np.flatnonzero(offers.counts)
    firsts, ranks = offers.firsts[listing], np.empty_like(order)
    ranks[order] = np.arange(len(order))
    stored, first = np.zeros((2, len(offers)), np.int64)
    stored[listing], first[listing] = (
        ranks[firsts + places[listing]] - firsts,
        ranks[firsts] - firsts,
    )
    return Offers(offers.values.take(order, axis=0), offers.counts), stored, first
