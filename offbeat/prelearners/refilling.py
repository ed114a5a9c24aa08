"""A log's rows as they would be had its missing values been filled by other rules."""

from dataclasses import dataclass

import numpy as np

from offbeat.core.preprocessing import Filling
from offbeat.prelearners.episodes import Episodes


@dataclass(frozen=True)
class Refilling:
    """The log's marks tell where values were missing. With no `wanted` rules, its own stand."""

    own: Filling | None
    wanted: Filling | None
    columns: tuple[int, ...]  # where the log has each of the numbers that are wanted

    def apply(self, episodes: Episodes) -> Episodes:
        if self.wanted is None:
            columns = list(self.columns or [0])
            names = ("obs", "next_obs")
            return episodes.with_columns(**{name: episodes[name][:, columns] for name in names})
        now, later = self._raw(episodes["obs"]), self._raw(episodes["next_obs"])
        known = self._last_known(episodes, now) if self.wanted.carried else None
        return episodes.with_columns(
            obs=self.wanted.apply(now, known), next_obs=self.wanted.apply(later, known)
        )

    def _raw(self, stored: np.ndarray) -> np.ndarray:
        if self.own and self.own.marked:
            stored, marked = stored.copy(), list(self.own.marked)
            is_missing = stored[:, len(self.own.values) :] == 1
            stored[:, marked] = np.where(is_missing, np.nan, stored[:, marked])
        return stored[:, list(self.columns)]

    def _last_known(self, episodes: Episodes, raw: np.ndarray) -> np.ndarray:
        # Where a block begins mid-episode, what the log carried into it is the last known value.
        is_carried = np.isin(self.columns, self.own.carried if self.own else ())
        is_resumed = (episodes.starts & (episodes.step > 0))[:, None] & is_carried
        seeded = np.where(is_resumed, episodes["obs"][:, list(self.columns)], raw)
        is_source = ~np.isnan(seeded) | episodes.starts[:, None]
        source = np.maximum.accumulate(is_source * np.arange(len(raw))[:, None], axis=0)
        return np.take_along_axis(seeded, source, axis=0)
