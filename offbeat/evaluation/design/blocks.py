"""A log's blocks as the verdict reads them: with each episode's key, unit and fold."""

from collections import Counter
from dataclasses import dataclass, replace
from zlib import crc32

import numpy as np
import pyarrow as pa

from offbeat.algos.estimators.folds import FOLDS
from offbeat.core.offers import chosen
from offbeat.datasets.columns.keeping import KEPT
from offbeat.datasets.columns.rows import hashed, to_numpy
from offbeat.datasets.storage.store import read_shard, to_episodes
from offbeat.datasets.streaming.blocks import Block
from offbeat.datasets.streaming.split import Split
from offbeat.errors import InputError, printable
from offbeat.evaluation.design.offered import item_labels
from offbeat.evaluation.design.rewards import Rewards
from offbeat.evaluation.design.units import Grouping
from offbeat.prelearners.episodes import Episodes

Columns = dict[str, np.ndarray]


@dataclass(frozen=True)
class KeyedBlock(Block):
    """Its rows also have their episode's `key`, and its independent `unit` with that's `fold`."""

    half: int | None = None  # 0 or 1, to take only that half of the units
    segment: int | None = None  # a continuing log is cut into episodes of this length
    segments_a_unit: int = 1
    grouping: Grouping | None = None
    numbering: tuple[str, int] | None = None  # the step column, and its value at a true start
    reward: str | None = None  # a kept column to take for the reward
    share: float = 1.0  # of the episodes, for a sample
    kept: tuple[str, ...] = ()  # the kept columns to load
    also: tuple[Split, bool] | None = None  # a second split, and whether to take what it holds out

    def load(self) -> Episodes:
        table = read_shard(self.shard)
        episodes, key = to_episodes(table), to_numpy(table["episode"])
        step, unit = episodes.step, key
        if self.numbering:
            late = _kept(table, self.numbering[0]) - self.numbering[1] - step
            step = step + np.nan_to_num(late[_firsts(episodes.starts)], posinf=0).clip(0).astype(
                int
            )
        if self.segment:
            stretch, step = np.divmod(step, self.segment)
            unit = key + hashed((stretch // self.segments_a_unit).astype(np.uint64))
            key = key + hashed(stretch.astype(np.uint64))
        if self.grouping:
            unit = self.grouping.units(_kept(table, self.grouping.column), unit)
        elif "group" in table.column_names:
            unit = to_numpy(table["group"])
        unit = unit[_firsts(episodes.starts | (step == 0))]
        wanted = self.split.held_out(table) == self.held_out
        if self.also:
            wanted &= self.also[0].held_out(table) == self.also[1]
        if self.half is not None:
            wanted &= draw(unit) // FOLDS % 2 == self.half
        if self.share < 1:
            wanted &= hashed(~key) / 2.0**64 < self.share
        columns = {KEPT + name: _kept(table, name) for name in self.kept}
        if self.kept:  # which log of a mixture this is
            columns["log"] = np.full(len(key), crc32(self.shard.sibling("").path.encode()))
        if self.reward:
            columns["received"] = episodes["reward"]  # which a policy may act on
            columns["reward"] = self._outcome(table, self.reward, episodes.has_action)
        columns |= {"key": key.view(np.int64), "unit": draw(unit), "fold": draw(unit) % FOLDS}
        keyed = replace(episodes, step=step).with_columns(**columns)
        return self.conformance.apply(keyed.cut(wanted))

    def _outcome(self, table: pa.Table, name: str, acted: np.ndarray) -> np.ndarray:
        values = np.where(acted, _kept(table, name), 0)
        if not np.isfinite(values).all():
            raise InputError(
                f"The outcome {printable(name)} is empty or no number in some rows. Say what those "
                f"count as, such as with --derive 'outcome=coalesce({printable(name)}, 0)'."
            )
        return values


def draw(unit: np.ndarray) -> np.ndarray:
    return (hashed(unit) >> np.uint64(8)).astype(np.int64)


def decisions(episodes: Episodes, horizon: int) -> np.ndarray:
    """The rows that are scored: every step within the horizon, with a next observation or not."""
    return episodes.has_action & ~episodes.overlap & (episodes.step < horizon)


def lacks_next(episodes: Episodes, horizon: int) -> np.ndarray:
    """Nothing is bootstrapped past the horizon, and so its last step needs no next observation."""
    return ~episodes.transition & (episodes.step < horizon - 1)


def plain_rows(horizon: int, episodes: Episodes) -> Columns:
    """The scored rows, without their observations."""
    names = ("key", "unit", "log", "weight", "action", "reward", "terminated", "log_propensity")
    columns = {n: v for n, v in episodes.columns.items() if n in names or n.startswith(KEPT)}
    columns |= {"step": episodes.step, "lacks_next": lacks_next(episodes, horizon)}
    if "candidates" in episodes:
        columns["action"] = item_labels(chosen(episodes["candidates"], episodes["action"]))
    scored = decisions(episodes, horizon)
    return {name: values[scored] for name, values in columns.items()}


def lengths(block: Block) -> tuple[Counter[int], Counter[int]]:
    """Of the episodes that end in this block: those that terminate, and those that are cut off."""
    episodes = block.load()
    if not len(episodes):
        return Counter(), Counter()
    from_start = episodes.starts & ((episodes.step == 0) | episodes.overlap)
    last = np.unique(episodes.last_of(episodes.has_action)[from_start])
    last = last[episodes.has_action[last] & ~episodes.overlap[last]]
    steps, terminated = episodes.step[last] + 1, episodes["terminated"][last]
    return Counter(steps[terminated].tolist()), Counter(steps[~terminated].tolist())


def first_steps(column: str, block: KeyedBlock) -> Counter[float]:
    """The numbers that the log gives its episodes' first rows, if it counts steps one by one."""
    episodes = replace(block, kept=(column,)).load()
    numbers = episodes[KEPT + column]
    rises = np.diff(numbers)[~episodes.starts[1:]]
    if np.sum(rises == 1) < 0.9 * len(rises):
        return Counter()
    return Counter(numbers[(episodes.step == 0) & np.isfinite(numbers)].tolist())


def rewards_in(block: Block) -> Rewards:
    episodes = block.load()
    return Rewards.of(episodes["reward"][episodes.has_action & ~episodes.overlap])


def _firsts(starts: np.ndarray) -> np.ndarray:
    return np.flatnonzero(starts)[np.cumsum(starts) - 1]


def _kept(table: pa.Table, name: str) -> np.ndarray:
    """One log of a mixture may lack a column that another has."""
    if KEPT + name not in table.column_names:
        return np.full(len(table), np.nan)
    return to_numpy(table[KEPT + name])
