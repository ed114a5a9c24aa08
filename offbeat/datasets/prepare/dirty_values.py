"""Missing values, spikes and sentinels: what to fill in, and what to clip to."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import pyarrow as pa

from offbeat.core.preprocessing import Filling
from offbeat.core.spaces import Field, field_offsets
from offbeat.core.spec import Moments, floats
from offbeat.datasets.columns import rows
from offbeat.datasets.columns.layout import ColumnLayout
from offbeat.datasets.columns.rows import has, to_numpy
from offbeat.datasets.columns.watching import WIDE_RANGE
from offbeat.datasets.prepare.staging import Run
from offbeat.datasets.roles import matching

_SAMPLE_ROWS, _SAMPLE_NUMBERS = 20_000, 4_000_000
_SENTINEL = re.compile(r"-?9{3,}(\.9+)?|-99|-?3276[78]|65535|-?214748364[78]|4294967295")
_NEGATIVE_CODES = (-99, -999, -9999, -99_999, -999_999, -32_767, -32_768)
_FEWEST_USUAL = 20  # values that the outliers are to be told from
_MOST_SPIKES = 0.03
# In doublings of the distance from the median, between the usual values and the nearest outlier.
_SPIKE_GAP, _SENTINEL_GAP = 5, 2
_EXPONENTS = 300  # of float32, counted from its smallest


@dataclass(frozen=True)
class Spikes:
    """Values of one entry that lie far from all the rest, with nothing between."""

    entry: int
    count: int
    first_row: int
    value: float  # that row's
    low: float  # the range of the rest
    high: float

    @property
    def is_sentinel(self) -> bool:
        return _is_sentinel(self.value)


def find_filling(runs: Sequence[Run], layout: ColumnLayout, file: str) -> Filling | None:
    """Every number gets a value. Those with gaps, or with a rule of their own, get a mark too."""
    rules = layout.options.on_missing
    if not layout.options.fills or not layout.obs:
        return None
    values = _medians(_sample(runs, "obs"))
    marked = np.zeros(len(values), bool)
    carried = marked.copy()
    for run in runs:
        marked |= run.decoded.watch.gaps
    names = [name for field in layout.obs for name in (field.column, field.name)]
    for pattern, rule in rules.items() if isinstance(rules, dict) else ():
        named = set(matching([pattern], names, "--on-missing", file))
        for field, span in _spans(layout.obs):
            if field.categories is None and {field.column, field.name} & named:
                marked[span], carried[span] = True, rule == "last"
                values[span] = values[span] if isinstance(rule, str) else rule
    for field, span in _spans(layout.obs):
        if field.categories is not None:
            values[span] = -1  # never used: an empty category is a category
    positions = (tuple(np.flatnonzero(each).tolist()) for each in (carried, marked))
    return Filling(floats(values), *positions)


def find_spikes(runs: Sequence[Run], name: str, fields: tuple[Field, ...]) -> list[Spikes]:
    """Reads the runs again only for entries whose extremes are far from a sample's values."""
    if not (extremes := _extremes(runs, name)):
        return []
    low, high = extremes
    sample = _sample(runs, name)
    sample = np.where(np.isin(sample, _NEGATIVE_CODES), np.nan, sample)  # they may be most of it
    centres = _medians(sample)
    distances = np.abs(sample - centres)
    usual = _medians(np.where(distances > 0, distances, np.nan))
    reach = np.fmax(high - centres, centres - low)
    entries = [
        entry
        for entry in np.flatnonzero(_are_numbers(fields) & (reach >= WIDE_RANGE)).tolist()
        if reach[entry] >= 2 ** (_SPIKE_GAP - 1) * usual[entry]
        or _is_sentinel(low[entry])
        or _is_sentinel(high[entry])
    ]
    histograms = {entry: _Distances(entry, float(centres[entry])) for entry in entries}
    first_row = 0
    for run in runs if entries else ():
        table = run.read()
        values, sound = (
            _matrix(table[name]),
            np.flatnonzero(_sound(to_numpy(table["flags"]), name)),
        )
        for entry, histogram in histograms.items():
            histogram.add(values[sound, entry], first_row + sound)
        first_row += run.rows
    return [spikes for histogram in histograms.values() if (spikes := histogram.spikes())]


def may_add_spikes(
    runs: Sequence[Run], name: str, fields: tuple[Field, ...], earlier: Moments
) -> bool:
    """Whether the runs have a value that could be a spike, beside `earlier` ones that had none."""
    if not (extremes := _extremes(runs, name)):
        return False
    low, high = np.array([earlier.low, earlier.high])
    beyond = np.array([low - extremes[0], extremes[1] - high])
    # A spike is at least 2 ** (_SPIKE_GAP - 1) times as far from the median as any usual value.
    is_far = (beyond >= (2 ** (_SPIKE_GAP - 2) - 1) * (high - low)) & (
        beyond + high - low >= WIDE_RANGE
    )
    is_code = np.vectorize(_is_sentinel)(extremes)
    return bool((_are_numbers(fields) & (beyond > 0) & (is_far | is_code)).any())


def _extremes(runs: Sequence[Run], name: str) -> tuple[np.ndarray, ...]:
    watched = [run.decoded.watch.extremes for run in runs]
    found = [each[name] for each in watched if name in each]
    return (np.fmin.reduce(found)[0], np.fmax.reduce(found)[1]) if found else ()


def _are_numbers(fields: tuple[Field, ...]) -> np.ndarray:
    return np.concatenate([[field.categories is None] * field.size for field in fields])


class _Distances:
    """One entry's values, binned by the power of two of their distance from its median."""

    def __init__(self, entry: int, centre: float) -> None:
        self._entry, self._centre, self._seen = entry, centre, 0
        self._counts = np.zeros(_EXPONENTS, np.int64)
        self._lows, self._highs = np.full(_EXPONENTS, np.inf), np.full(_EXPONENTS, -np.inf)
        self._firsts: dict[int, tuple[int, float]] = {}  # a bin's first row, and its value

    def add(self, values: np.ndarray, source_rows: np.ndarray) -> None:
        self._seen += int(np.count_nonzero(~np.isnan(values)))
        apart = np.abs(values - np.float64(self._centre)) > 0
        values, source_rows = values[apart].astype(np.float64), source_rows[apart]
        bins = (np.frexp(values - self._centre)[1] + _EXPONENTS // 2).clip(0, _EXPONENTS - 1)
        counts = np.bincount(bins, minlength=_EXPONENTS)
        for new in np.flatnonzero((counts > 0) & (self._counts == 0)).tolist():
            first = np.argmax(bins == new)
            self._firsts[new] = int(source_rows[first]), float(values[first])
        self._counts += counts
        np.minimum.at(self._lows, bins, values)
        np.maximum.at(self._highs, bins, values)

    def spikes(self) -> Spikes | None:
        used, counts, centre = np.flatnonzero(self._counts), self._counts, self._centre
        lows, highs = self._lows, self._highs
        is_code = {at: lows[at] == highs[at] and _is_sentinel(lows[at]) for at in used.tolist()}
        for index, nearest in enumerate(used.tolist()):
            near, far = used[:index], used[index:].tolist()
            count, few = int(counts[far].sum()), max(2, _MOST_SPIKES * counts.sum())
            is_far = min(abs(lows[nearest] - centre), abs(highs[nearest] - centre)) >= WIDE_RANGE
            if not is_far or sum(counts[at] for at in far if not is_code[at]) > few:
                continue
            # Many rows of 999, not far from the rest, are more likely a price than a code.
            is_sure = is_code[nearest] and (lows[nearest] < 0 or count <= few)
            if is_sure and self._seen - count >= _FEWEST_USUAL:
                stands_out = nearest - near[-1] >= _SENTINEL_GAP if index else lows[nearest] < 0
            else:
                stands_out = (
                    counts[near].sum() >= _FEWEST_USUAL and nearest - near[-1] >= _SPIKE_GAP
                )
            if stands_out:
                usual = [centre, *lows[near], *highs[near]]
                first = min(self._firsts[at] for at in far)
                return Spikes(self._entry, count, *first, float(min(usual)), float(max(usual)))
        return None


def _is_sentinel(value: float) -> bool:
    text = np.format_float_positional(np.float32(value), trim="-")
    return abs(value) >= 1e30 or bool(_SENTINEL.fullmatch(text))


def _spans(fields: tuple[Field, ...]) -> Iterator[tuple[Field, slice]]:
    for field, offset in zip(fields, field_offsets(fields), strict=True):
        yield field, slice(offset, offset + field.size)


def _matrix(column: pa.ChunkedArray) -> np.ndarray:
    values = to_numpy(column)
    return values if values.ndim > 1 else values[:, None]


def _sound(flags: np.ndarray, name: str) -> np.ndarray:
    lacking = rows.NO_ACTION | rows.BLANK_ACTION if name == "action" else 0
    return ~has(flags, rows.BAD | rows.LEFT_OUT | lacking)


def _sample(runs: Sequence[Run], name: str) -> np.ndarray:
    """Random rows, since a fixed stride could fall in step with a column that is seldom filled."""
    # They are drawn from the whole log, since kept columns change where its runs end.
    edges = np.cumsum([0, *(_sound(to_numpy(run.read()["flags"]), name).sum() for run in runs)])
    width = _matrix(runs[0].read()[name][:1]).size
    count = min(edges[-1], min(_SAMPLE_ROWS, _SAMPLE_NUMBERS // width + _FEWEST_USUAL) + 1)
    picked = np.sort(np.random.default_rng(0).choice(edges[-1], count, replace=False))
    parts = []
    for run, (first, stop) in zip(runs, pairwise(edges), strict=True):
        table, own = run.read(), picked[(first <= picked) & (picked < stop)] - first
        sound = np.flatnonzero(_sound(to_numpy(table["flags"]), name))
        parts.append(_matrix(table[name].take(sound[own])))
    return np.concatenate(parts)


def _medians(sample: np.ndarray) -> np.ndarray:
    """Of each column's known values, and itself one of them; 0 where none is known."""
    ranked = np.sort(np.vstack([sample, np.full(sample.shape[1], np.nan, sample.dtype)]), axis=0)
    middle = (np.count_nonzero(~np.isnan(ranked), axis=0) - 1).clip(0) // 2
    return np.nan_to_num(ranked[middle, np.arange(sample.shape[1])])
