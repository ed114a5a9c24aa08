"""What only the rows in their file order show, noted while they are decoded."""

from dataclasses import dataclass, field

import numpy as np

from offbeat.datasets.columns import rows
from offbeat.datasets.columns.layout import ColumnLayout
from offbeat.datasets.columns.rows import has

WIDE_RANGE = 50  # values that lie closer together than this are never spikes
_FINALS_KEPT = 64


@dataclass
class Watch:
    """One run's counts. Bad rows, and those that --where leaves out, count for nothing."""

    has_zeros: bool = False  # whether any row is nothing but zeros
    late_texts: set[str] = field(default_factory=set)  # fields that began empty, and are text
    late_roles: dict[str, tuple[str, ...]] = field(default_factory=dict)  # the first rows lack them
    bare_ends: int = 0  # done, but neither terminated nor truncated
    gaps: np.ndarray | bool = False  # for each number of the observation, whether one is missing
    extremes: dict[str, np.ndarray] = field(default_factory=dict)  # lowest and highest, if wide
    _ended: bool = False  # whether the last row so far has an end flag
    _finals: np.ndarray | None = None  # the next observations of the last table's ends

    def see(
        self,
        layout: ColumnLayout,
        columns: dict[str, np.ndarray],
        flags: np.ndarray,
        keys: np.ndarray | None,
        zero_obs: np.ndarray,
    ) -> None:
        """Adds the flags that the values and their order give. `zero_obs` has the codes of "0"."""
        if layout.options.rules < 2:
            return
        sound = ~has(flags, rows.BAD | rows.LEFT_OUT)
        for name in ("obs", "action", "reward"):
            self._note_extremes(name, columns[name].reshape(len(flags), -1), sound)
        if layout.options.fills:
            for name in {"obs", "next_obs"} & columns.keys():
                self.gaps |= (np.isnan(columns[name]) & sound[:, None]).any(axis=0)
        if not layout.candidates and all(field.categories is None for field in layout.action):
            idle = np.flatnonzero(columns["action"][:, 0] == 0)
            idle = idle[~columns["action"][idle].any(axis=1)]
            flags[idle] |= rows.IDLE
            zeros = _zeros_among(idle[sound[idle]], layout, columns, flags, zero_obs)
            flags[zeros] |= rows.ZEROS
            self.has_zeros |= bool(len(zeros))
        if not (layout.options.one_step or layout.has_stream_ids):
            self._note_ends(columns, flags, keys)

    def _note_extremes(self, name: str, values: np.ndarray, sound: np.ndarray) -> None:
        if not np.fmax.reduce(values, None) - np.fmin.reduce(values, None) >= WIDE_RANGE:
            return
        by_entry = (values if sound.all() else values[sound]).T
        if by_entry.size:
            found = np.stack([np.fmin.reduce(by_entry, 1), np.fmax.reduce(by_entry, 1)])
            low, high = self.extremes.get(name, found)
            self.extremes[name] = np.stack([np.fmin(low, found[0]), np.fmax(high, found[1])])

    def _note_ends(
        self, columns: dict[str, np.ndarray], flags: np.ndarray, keys: np.ndarray | None
    ) -> None:
        part = "pixels" if "pixels" in columns else "obs"
        ended, obs = has(flags, rows.ENDED), columns[part]
        after = np.flatnonzero(np.append(self._ended, ended[:-1]))
        if keys is not None and 4 * ((keys[1:] != keys[:-1]) & ~ended[:-1]).sum() > len(keys):
            after = after[:0]  # episodes are interleaved, so the row before is another's
        flags[after] |= rows.AFTER_END
        self._ended = bool(ended[-1])
        if "next_obs" not in columns:
            return
        own = columns[f"next_{part}"][ended]
        earlier = own[:0] if self._finals is None else self._finals
        finals, self._finals = np.vstack([earlier, own]), own[-_FINALS_KEPT:]
        candidates = np.flatnonzero(columns["reward"] == 0)
        if not len(finals):
            return
        if (finals[:_FINALS_KEPT] % 1).any():  # continuous values match only if one is the other
            by_first = np.argsort(finals[:, 0])
            ends = by_first[
                np.searchsorted(finals[by_first, 0], obs[candidates, 0]).clip(max=len(finals) - 1)
            ]
            flags[candidates[(finals[ends] == obs[candidates]).all(axis=1)]] |= rows.CONTINUES
        ends = len(earlier) + np.cumsum(ended)[after] - ended[after] - 1
        flags[after[(finals[ends] == obs[after]).all(axis=1)]] |= rows.CONTINUES


def _zeros_among(
    idle: np.ndarray,
    layout: ColumnLayout,
    columns: dict[str, np.ndarray],
    flags: np.ndarray,
    zero_obs: np.ndarray,
) -> np.ndarray:
    if not (layout.obs or layout.pixels):
        return idle[:0]
    # A stored flag that is set shows life. One such as not_done is 0 in an unfilled row too.
    is_negated = any(name[0] == "-" for name in layout.roles.get("terminated", ()))
    alive = rows.NO_ACTION | rows.START | rows.ENDED & ~(rows.TERMINATED * is_negated)
    zeros = idle[(columns["obs"][idle, 0] == zero_obs[0]) & ~has(flags[idle], alive)]
    timed = ["order"] * ("step" not in layout.roles)  # a reader may have numbered the steps itself
    for name in columns.keys() & {"reward", "obs", "next_obs", "pixels", "next_pixels", *timed}:
        values = columns[name].reshape(len(flags), -1)[zeros]
        zeros = zeros[(values == (zero_obs if name.endswith("obs") else 0)).all(axis=1)]
    return zeros
