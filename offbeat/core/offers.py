"""The candidates that each row offers, however many there are.

A candidate is a row of float32: its features, and then two numbers that stand for its id. A block
of episodes holds them as an array of objects, with one matrix for each of its rows.
"""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from hashlib import blake2b
from typing import Self

import numpy as np

MOST_CANDIDATES = 1000  # in one row
KEY_SIZE = 2
_KEY_BITS = 24  # that a float32 holds exactly
_FEW, _LONG_SHARE = 16, 0.01


@dataclass(frozen=True)
class Offers:
    """Every row's candidates, laid end to end."""

    values: np.ndarray  # (candidates, features + KEY_SIZE)
    counts: np.ndarray  # for each row
    ids: np.ndarray | None = None  # what a policy answers with; by default a candidate's position

    @classmethod
    def of(cls, cells: np.ndarray) -> Self:
        counts = np.fromiter(map(len, cells), np.int64, len(cells))
        return cls(np.concatenate(list(cells)), counts)

    @classmethod
    def blank(cls, features: int) -> Self:
        """One row with one candidate."""
        return cls(np.zeros((1, features + KEY_SIZE), np.float32), np.ones(1, np.int64))

    @classmethod
    def joined(cls, parts: Iterable["Offers"]) -> Self:
        values, counts, ids = zip(*((p.values, p.counts, p.answers) for p in parts), strict=True)
        return cls(*map(np.concatenate, (values, counts, ids)))

    def __len__(self) -> int:
        return len(self.counts)

    @cached_property
    def firsts(self) -> np.ndarray:
        return np.cumsum(self.counts) - self.counts

    @property
    def rows(self) -> np.ndarray:
        """For each candidate, the row that offers it."""
        return np.repeat(np.arange(len(self)), self.counts)

    @property
    def positions(self) -> np.ndarray:
        return np.arange(len(self.values)) - np.repeat(self.firsts, self.counts)

    @property
    def answers(self) -> np.ndarray:
        return self.positions if self.ids is None else self.ids

    @property
    def features(self) -> np.ndarray:
        return self.values[:, :-KEY_SIZE]

    def cells(self) -> np.ndarray:
        spans = zip(self.firsts.tolist(), np.cumsum(self.counts).tolist(), strict=True)
        return np.fromiter((self.values[start:stop] for start, stop in spans), object, len(self))

    def take(self, rows: np.ndarray | slice) -> "Offers":
        counts = self.counts[rows]
        index = np.repeat(self.firsts[rows] - np.cumsum(counts) + counts, counts)
        index += np.arange(len(index))
        return Offers(self.values[index], counts, None if self.ids is None else self.ids[index])

    def parts(self, places: int) -> Iterator[slice]:
        """Runs of rows that fill at most so many places once padded, or else are one row."""
        first = 0
        while first < len(self):
            widths = np.maximum.accumulate(self.counts[first : first + places])
            count = np.searchsorted(widths * np.arange(1, len(widths) + 1), places, "right")
            yield slice(first, first := first + max(int(count), 1))

    def order(self, ties: np.ndarray | None = None) -> np.ndarray:
        """An order within each row that does not depend on the list's: by id, then by features."""
        keys = joined_keys(self.values)
        by = [keys] if keys.any() else list(self.features.T)
        return np.lexsort([*([] if ties is None else [ties]), *by, self.rows])

    def ordered(self) -> "Offers":
        """A policy takes the first of equals, and logs often list the chosen candidate first."""
        order = self.order()
        return Offers(self.values[order], self.counts, self.answers[order])

    def padded(self, width: int | None = None, ids: bool = False) -> tuple[np.ndarray, np.ndarray]:
        """The features as (rows, width, features), perhaps with the ids, and the filled places."""
        values = self.values if ids else self.features
        filled = np.arange(width or self.counts.max(initial=1)) < self.counts[:, None]
        if filled.all():
            return values.reshape(*filled.shape, values.shape[1]).copy(), filled
        padded = np.zeros((*filled.shape, values.shape[1]), np.float32)
        padded[filled] = values
        return padded, filled

    def best(self, scores: np.ndarray) -> np.ndarray:
        """Each row's position of the highest score, or of the first of several."""
        return self.positions[np.lexsort([-scores, self.rows])[self.firsts]]

    def thinned(self, width: int, kept: np.ndarray) -> tuple["Offers", np.ndarray]:
        """At most `width` a row, with the one at `kept`, and that one's new position.

        A longer list keeps a stretch that any of its members would as likely have been kept with,
        which leaves a softmax over it unbiased (McFadden 1978).
        """
        if not (is_long := self.counts > width).any():
            return self, kept
        places = np.where(is_long, np.random.default_rng(0).integers(width, size=len(self)), kept)
        counts = self.counts.clip(max=width)
        rows = np.repeat(np.arange(len(self)), counts)
        positions = np.arange(len(rows)) - (np.cumsum(counts) - counts)[rows]
        index = self.firsts[rows] + (positions + (kept - places)[rows]) % self.counts[rows]
        return Offers(self.values[index], counts), places


def keys_of(texts: Iterable[str]) -> np.ndarray:
    """(ids, KEY_SIZE) numbers, the same in every process, for ids in their one spelling."""
    digests = b"".join(
        blake2b(text.encode(errors="replace"), digest_size=8).digest() for text in texts
    )
    halves = np.frombuffer(digests, "<u4").reshape(-1, KEY_SIZE)
    return (halves >> (32 - _KEY_BITS)).astype(np.float32)


def joined_keys(values: np.ndarray) -> np.ndarray:
    """One integer for each candidate's id. Without ids it is 0."""
    high, low = values[:, -KEY_SIZE:].astype(np.int64).T
    return np.asarray(high << _KEY_BITS | low)


def chosen(cells: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """From each row's matrix, the candidate at its position."""
    return np.array([cell[at] for cell, at in zip(cells, positions.tolist(), strict=True)])


def training_width(lengths: Mapping[int, int]) -> int:
    """The candidates that training sees of a row, given how many rows list each number.

    A few very long lists are thinned, so that they do not set the cost of every row.
    """
    sizes, rows = np.array(sorted(lengths.items())).T
    usual = sizes[np.searchsorted(np.cumsum(rows), (1 - _LONG_SHARE) * rows.sum())]
    return int(min(sizes[-1], max(2 * usual, _FEW)))
