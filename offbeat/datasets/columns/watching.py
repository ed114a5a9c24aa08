"""What only the rows in their file order show, noted while they are decoded."""

from dataclasses import dataclass, field

import numpy as np

from offbeat.datasets.columns import rows
from offbeat.datasets.columns.layout import ColumnLayout
from offbeat.datasets.columns.rows import Flags, has

WIDE_RANGE = 50  # values that lie closer together than this are never spikes


@dataclass
class Watch:
    """One run's counts. Bad rows, and those that --where leaves out, count for nothing."""

    zero_rows: int = 0
    zeros_passed: int = 0  # rows of zeros that their episode goes on after, with other values
    zero_tail: int = 0  # the longest run of them that a table ends in
    bare_ends: int = 0  # done, but neither terminated nor truncated
    gaps: np.ndarray | bool = False  # for each number of the observation, whether one is missing
    extremes: dict[str, np.ndarray] = field(default_factory=dict)  # lowest and highest, if wide
    ends_run: bool = False  # whether the last row so far has an end flag...
    _last_next_obs: np.ndarray | None = None  # ...and what it led to

    def see(
        self,
        layout: ColumnLayout,
        columns: dict[str, np.ndarray],
        flags: np.ndarray,
        keys: np.ndarray | None,
    ) -> np.ndarray:
        """Returns the flags, with those that the values and their order give."""
        if layout.options.rules < 2:
            return flags
        flags = self._with_zeros(layout, columns, flags, keys)
        sound = ~has(flags, rows.BAD | rows.LEFT_OUT)
        for name in ("obs", "action", "reward"):
            self._note_extremes(name, columns[name].reshape(len(flags), -1), sound)
        if layout.options.fills:
            for name in {"obs", "next_obs"} & columns.keys():
                self.gaps |= (np.isnan(columns[name]) & sound[:, None]).any(axis=0)
        return self._with_links(columns, flags)

    def _with_zeros(
        self,
        layout: ColumnLayout,
        columns: dict[str, np.ndarray],
        flags: np.ndarray,
        keys: np.ndarray | None,
    ) -> np.ndarray:
        if any(field.categories is not None for field in layout.action):
            return flags
        idle = np.flatnonzero((columns["reward"] == 0) & (columns["action"][:, 0] == 0))
        idle = idle[~columns["action"][idle].any(axis=1)]
        flags[idle] |= rows.IDLE
        if not (layout.obs or layout.pixels) or any(f.categories is not None for f in layout.obs):
            return flags
        zero = idle[~has(flags[idle], rows.BAD | rows.LEFT_OUT | rows.NO_ACTION)]
        zero = zero[columns["obs"][zero, 0] == 0]
        # Stored flags such as not_done are 0 there too, so ends are no sign of life.
        names = ["obs", "next_obs", "pixels", "next_pixels"] + ["order"] * ("time" in layout.roles)
        for name in columns.keys() & names if len(zero) else ():
            zero = zero[~columns[name][zero].reshape(len(zero), columns[name][0].size).any(axis=1)]
        passed = zero[(np.diff(zero, append=len(flags)) > 1)]
        self.zeros_passed += int(
            len(passed) if keys is None else (keys[passed] == keys[passed + 1]).sum()
        )
        self.zero_rows += len(zero)
        tail = np.count_nonzero(zero == np.arange(len(flags) - len(zero), len(flags)))
        self.zero_tail = max(self.zero_tail, int(tail))
        if layout.options.zero_rows == "drop":
            flags[zero] = rows.LEFT_OUT | rows.NO_ACTION
            if "order" in columns:
                columns["order"][zero] = np.inf
        return flags

    def _note_extremes(self, name: str, values: np.ndarray, sound: np.ndarray) -> None:
        if not np.fmax.reduce(values, None) - np.fmin.reduce(values, None) >= WIDE_RANGE:
            return
        by_entry = (values if sound.all() else values[sound]).T
        if by_entry.size:
            found = np.stack([np.fmin.reduce(by_entry, 1), np.fmax.reduce(by_entry, 1)])
            low, high = self.extremes.get(name, found)
            self.extremes[name] = np.stack([np.fmin(low, found[0]), np.fmax(high, found[1])])

    def _with_links(self, columns: dict[str, np.ndarray], flags: np.ndarray) -> np.ndarray:
        ended = has(flags, rows.ENDED)
        after = np.flatnonzero(ended[:-1]) + 1
        flags[after] |= rows.AFTER_END
        flags[0] |= Flags(rows.AFTER_END * self.ends_run)
        if "next_obs" in columns:
            obs, next_obs = columns["obs"], columns["next_obs"]
            flags[after[(next_obs[after - 1] == obs[after]).all(axis=1)]] |= rows.CONTINUES
            if self.ends_run and np.array_equal(self._last_next_obs, obs[0]):  # type: ignore[arg-type]
                flags[0] |= rows.CONTINUES
            self._last_next_obs = next_obs[-1].copy()
        self.ends_run = bool(ended[-1])
        return flags
