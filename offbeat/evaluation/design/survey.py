"""A count of the scored episodes: their units, and the steps at which some were cut off."""

from collections.abc import Iterable

import numpy as np

from offbeat.evaluation.design.blocks import Columns

_MOST_GROUPS, _FEWEST_GROUPS, _MOST_CELLS = 200, 20, 1_000_000
_MOST_COUNTED = 1_000_000  # units


class Survey:
    """The jackknife leaves out each of `groups` in turn, and a unit is always within one."""

    def __init__(self, parts: Iterable[Columns], horizon: int, is_grouped: bool) -> None:
        self.episodes = self.rows = self.lacking_propensities = 0
        self._is_grouped, units = is_grouped, np.zeros(0, np.int64)
        counts = np.zeros((3, horizon))
        for rows in parts:
            self.episodes += int(rows["starts"].sum())
            self.rows += len(step := rows["step"])
            known = np.isfinite(rows["log_propensity"]).sum() if "log_propensity" in rows else 0
            self.lacking_propensities += len(step) - int(known)
            for at, marks in enumerate((~rows["terminated"], rows["is_cut"], rows["lacks_next"])):
                counts[at] += np.bincount(step, marks, horizon)
            if is_grouped and len(units) < _MOST_COUNTED:
                units = np.union1d(units, rows["unit"][rows["starts"]])
        self.units, self._units = len(units) if is_grouped else self.episodes, units
        most = int(np.clip(_MOST_CELLS // horizon, _FEWEST_GROUPS, _MOST_GROUPS))
        self.groups, self.cut = min(most, self.units), int(counts[1].sum())
        # Of the episodes that go on from each step:
        self.cut_share, self.share_lacking_next = counts[1:] / np.maximum(counts[0], 1)

    @property
    def log_stand_ins(self) -> np.ndarray:
        """For how many episodes one stands that is still followed at each step."""
        followed = np.where(self.cut_share < 1, 1 - self.cut_share, 1)
        return -np.append(0, np.cumsum(np.log(followed[:-1])))

    def groups_of(self, rows: Columns, episodes_before: int) -> np.ndarray:
        episode = np.cumsum(rows["starts"]) - 1
        if not self._is_grouped:
            return (episodes_before + episode) % self.groups
        return np.searchsorted(self._units, rows["unit"][rows["starts"]])[episode] % self.groups
