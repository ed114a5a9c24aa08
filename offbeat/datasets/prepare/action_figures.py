"""What the shards show of candidates and of mixed actions, and the spaces that follow from it."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from operator import add

import numpy as np

from offbeat.core.offers import Offers, training_width
from offbeat.core.spaces import CandidateSet, Choice, Continuous, Discrete, Mixed
from offbeat.core.spec import Moments, floats
from offbeat.datasets.columns.candidate_layout import CandidateLayout
from offbeat.datasets.columns.offering import recoded

_SAMPLE_CANDIDATES = 50_000
Ranges = dict[tuple[int, int], np.ndarray]  # by entry and code: every entry's lowest and highest


@dataclass(frozen=True)
class Offered:
    """The candidates of the rows that act. It adds up over shards."""

    lengths: Counter[int] = field(default_factory=Counter)
    moments: Sequence[Moments] = ()  # of each feature's known values
    gaps: frozenset[int] = frozenset()
    sample: tuple[Offers, np.ndarray] | None = None  # some rows, and their actions

    @classmethod
    def of(cls, offers: Offers, action: np.ndarray, acted: np.ndarray) -> "Offered":
        gaps = frozenset(np.flatnonzero(np.isnan(offers.features).any(axis=0)).tolist())
        if not acted.all():
            offers, action = offers.take(acted), action[acted]
        columns = np.ascontiguousarray(offers.features.T)
        moments = [Moments.of(each[~np.isnan(each)]) for each in columns]
        head = slice(1 + np.searchsorted(offers.counts.cumsum(), _SAMPLE_CANDIDATES))
        sample = (offers.take(head), action[head].copy()) if len(offers) else None
        return cls(Counter(offers.counts.tolist()), moments, gaps, sample)

    def __add__(self, other: "Offered") -> "Offered":
        moments = [*map(add, self.moments, other.moments)] or self.moments or other.moments
        return Offered(
            self.lengths + other.lengths,
            moments,
            self.gaps | other.gaps,
            self.sample or other.sample,
        )


def candidate_set(space: CandidateSet, layout: CandidateLayout, offered: Offered) -> CandidateSet:
    """`space` has the log's vocabularies."""
    vocabularies, gaps, table = space.features.vocabularies, set(offered.gaps), None
    if items := layout.items:
        values = recoded(items.values, layout.space.features.vocabularies, vocabularies)
        gaps |= set(np.flatnonzero(np.isnan(values).any(axis=0)).tolist()) & set(space.gaps)
        are_whole = items.are_whole and space.has_whole_ids
        table = replace(items, values=values, are_whole=are_whole).table()
    shift, scale = scaling(offered.moments, vocabularies)
    lengths = offered.lengths
    return replace(
        space,
        size=training_width(lengths),
        mean_count=sum(length * rows for length, rows in lengths.items()) / lengths.total(),
        shift=shift,
        scale=scale,
        gaps=tuple(sorted(gaps)),
        table=table,
    )


def scaling(
    moments: Sequence[Moments], vocabularies: Mapping[int, object]
) -> tuple[tuple[float, ...], tuple[float, ...]]:
    shift, scale = np.zeros(len(moments)), np.ones(len(moments))
    for at, each in enumerate(moments):
        if each.count and at not in vocabularies:
            shift[at], scale[at] = each.mean[0], each.std[0] if each.low < each.high else 1
    return floats(shift), floats(scale)


def ranges_of(decisions: np.ndarray, entries: Sequence[int]) -> Ranges:
    found = {}
    for entry in entries:
        ranked = decisions[np.argsort(decisions[:, entry], kind="stable")]
        codes, firsts = np.unique(ranked[:, entry].astype(np.int64), return_index=True)
        lows, highs = (each.reduceat(ranked, firsts) for each in (np.minimum, np.maximum))
        for code, low, high in zip(codes.tolist(), lows, highs, strict=True):
            found[entry, code] = np.stack([low, high])
    return found


def joined_ranges(*parts: Ranges) -> Ranges:
    def widened(one: np.ndarray, other: np.ndarray) -> np.ndarray:
        return np.stack([np.minimum(one[0], other[0]), np.maximum(one[1], other[1])])

    keys = {key for part in parts for key in part}
    return {key: reduce(widened, (part[key] for part in parts if key in part)) for key in keys}


def mixed_space(space: Continuous, choices: Mapping[int, Discrete], ranges: Ranges) -> Mixed:
    """A label that no decision has is given the range of all."""
    made = []
    for entry, choice in choices.items():
        whole = np.array([space.low, space.high])
        ends = np.array([ranges.get((entry, code), whole) for code in range(choice.size)])
        ends[:, :, entry] = np.arange(choice.size)[:, None]
        low, high = (tuple(map(floats, ends[:, side])) for side in (0, 1))
        made.append(Choice(entry, choice.labels, low, high))
    return within_bounds(Mixed(space.shape, space.low, space.high, choices=tuple(made)))


def within_bounds(space: Mixed) -> Mixed:
    """With room for every label, and with no label's amounts outside the bounds."""
    low, high = np.array(space.low), np.array(space.high)
    for choice in space.choices:
        low[choice.entry], high[choice.entry] = 0, len(choice.labels) - 1

    def clipped(ends: Sequence[Sequence[float]]) -> tuple[tuple[float, ...], ...]:
        return tuple(map(floats, np.clip(ends, low, high)))

    choices = tuple(replace(c, low=clipped(c.low), high=clipped(c.high)) for c in space.choices)
    return replace(space, low=floats(low), high=floats(high), choices=choices)
