"""Edits to sorted rows, before they become episodes: cuts, shifts and carried values.

Each looks only at nearby rows, so that it can stream over an episode of any length.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import pyarrow as pa

from offbeat.core.preprocessing import Filling
from offbeat.datasets.columns import rows
from offbeat.datasets.columns.layout import ColumnLayout
from offbeat.datasets.columns.rows import Flags, episode_starts, has, to_numpy, with_values
from offbeat.datasets.columns.shifts import shifted_observations, shifted_roles

BY_WHERE, AS_ZEROS = "left out by --where", "all zeros"
_HOLE = 64  # more rows than this, left out in a run, always cut their episode
_STORED_AS = {"propensity": "log_propensity"}
_MOVING_FLAGS = {"action": rows.BLANK_ACTION, "reward": rows.BLANK_REWARD}

Edited = tuple[pa.Table, np.ndarray | None]  # every row, and which of them to drop


@dataclass(frozen=True)
class Edit:
    change: Callable[[pa.Table], Edited]
    reach: int = 0  # the rows on each side that a row's outcome depends on, but for two
    reason: str = ""  # for the rows that it drops
    feeds_back: bool = False  # whether it takes the earlier rows as it left them


def edits_for(layout: ColumnLayout, filling: Filling | None, max_gap: float | None) -> list[Edit]:
    options, edits = layout.options, []
    if options.end_flags == "last":
        edits.append(Edit(_keep_last_flags))
    if options.reset_rows == "drop":
        edits.append(Edit(_drop_resets, reason="only a reset"))
    if options.time_limit and (options.where or max_gap or options.shift or options.chain):
        edits.append(Edit(partial(_mark_time_limits, options.time_limit), options.time_limit))
    if options.where:
        edits.append(Edit(_cut_at_holes, _HOLE, BY_WHERE))
    if max_gap:
        edits.append(Edit(partial(_cut_at_gaps, max_gap)))
    if options.chain in ("split", "rejoin"):
        edits.append(Edit(_cut_at_breaks))
    if reach := max(map(abs, options.shift.values()), default=0):
        edits.append(Edit(partial(_shift, layout, filling), reach, "shifted out of their episode"))
    if filling and filling.carried:
        edits.append(Edit(partial(_carry, filling), feeds_back=True))
    if filling and "next_obs" in layout.roles and not layout.pixels:
        edits.append(Edit(_take_next_from_following))
    return edits


def edited(
    tables: Iterable[pa.Table], edits: Sequence[Edit], dropped: Counter[str]
) -> Iterator[pa.Table]:
    """Consecutive tables, each as if all had been edited as one. Drops are added to `dropped`."""
    for edit in edits:
        tables = _streamed(edit, iter(tables), dropped)
    return iter(tables)


def _streamed(edit: Edit, tables: Iterator[pa.Table], dropped: Counter[str]) -> Iterator[pa.Table]:
    context = edit.reach + 2
    earlier: list[pa.Table] = []
    ahead: list[pa.Table] = []
    while True:
        while sum(map(len, ahead[1:])) < context and (table := next(tables, None)) is not None:
            ahead.append(table)
        if not ahead:
            return
        own = ahead.pop(0)
        if not len(own):
            yield own
            continue
        before = sum(map(len, earlier))
        whole = pa.concat_tables([*earlier, own, *ahead])[: before + len(own) + context]
        changed, drop = edit.change(whole := whole.combine_chunks())
        stop = before + len(own)
        earlier = [(changed if edit.feeds_back else whole)[max(0, stop - context) : stop]]
        if drop is None or not drop[before:stop].any():
            yield changed[before:stop]
            continue
        dropped[edit.reason] += int(drop[before:stop].sum())
        yield changed[before:stop].filter(~drop[before:stop])


def _starts(table: pa.Table) -> tuple[np.ndarray, np.ndarray]:
    flags = to_numpy(table["flags"])
    return flags, episode_starts(flags, to_numpy(table["key"]))


def _keep_last_flags(table: pa.Table) -> Edited:
    flags, keys = to_numpy(table["flags"]).copy(), to_numpy(table["key"])
    goes_on = (keys[1:] == keys[:-1]) & ~has(flags[1:], rows.NO_ACTION)
    flags[:-1][goes_on] &= ~Flags(rows.ENDED)
    return with_values(table, flags=flags), None


def after_ends(flags: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """The rows that their stream of steps has straight after an end flag."""
    after = has(flags, rows.AFTER_END | rows.CONTINUES)
    after[1:] = np.where(keys[1:] == keys[:-1], has(flags[:-1], rows.ENDED), after[1:])
    return after & ~has(flags, rows.NO_ACTION)


def _drop_resets(table: pa.Table) -> Edited:
    after = after_ends(to_numpy(table["flags"]), to_numpy(table["key"]))
    return table, after & (to_numpy(table["reward"]) == 0)


def _mark_time_limits(limit: int, table: pa.Table) -> Edited:
    """Later edits change the lengths of episodes, by which a time-out would be known."""
    flags, starts = _starts(table)
    acted = ~has(flags, rows.NO_ACTION)
    begins = np.flatnonzero(starts)
    lasts = np.append(begins[1:], len(table)) - 1
    last_steps = np.maximum(lasts - ~acted[lasts], begins)
    on_limit = np.add.reduceat(acted.astype(np.int64), begins) == limit
    timed_out = np.zeros(len(table), bool)
    timed_out[last_steps[on_limit & ~has(flags[lasts] | flags[last_steps], rows.TERMINATED)]] = True
    return rows.with_flag(table, rows.TRUNCATED, timed_out), None


def _cut_at_gaps(longest: float, table: pa.Table) -> Edited:
    time = to_numpy(table["time"])
    with np.errstate(invalid="ignore"):
        late = (np.diff(time, prepend=time[0]) > longest) & np.isfinite(time)
    return rows.with_flag(table, rows.START, late), None


def _cut_at_breaks(table: pa.Table) -> Edited:
    flags = to_numpy(table["flags"])
    unsound = has(flags, rows.BAD)  # its values are placeholders, and it must spoil its episode
    breaks = rows.chain_breaks(table) & ~unsound & ~np.roll(unsound, 1)
    return rows.with_flag(table, rows.START, breaks & ~has(flags, rows.NO_ACTION)), None


def _cut_at_holes(table: pa.Table) -> Edited:
    """A step that is left out cuts its episode, unless the rows around it still follow."""
    flags, starts = _starts(table)
    drop, index = has(flags, rows.LEFT_OUT), np.arange(len(table))
    drop[1:] |= drop[:-1] & has(flags[1:], rows.NO_ACTION) & ~starts[1:]
    if not drop.any():
        return table, None
    before = np.maximum.accumulate(np.where(drop, 0, index))
    after = np.minimum.accumulate(np.where(drop, index[-1], index)[::-1])[::-1]
    holes, cuts = np.flatnonzero(drop), drop.copy()
    before, after = before[holes], after[holes]
    is_near = (after - before <= _HOLE) & ~drop[before] & ~drop[after]
    if "order" in table.column_names:  # another machine's row for the same moment is no step
        order = to_numpy(table["order"])
        tied = np.equal(order[holes], [order[before], order[after]]).any(axis=0)
        kept, episodes = order[~drop], np.cumsum(starts)[~drop]
        are_coarse = ((kept[1:] == kept[:-1]) & (episodes[1:] == episodes[:-1])).any()
        cuts[holes] &= ~(is_near & tied) | are_coarse
    if "next_obs" in table.column_names and "pixels" not in table.column_names:
        expected, found = to_numpy(table["next_obs"])[before], to_numpy(table["obs"])[after]
        cuts[holes] &= ~is_near | rows.differ(expected, found)
    return _around(table, flags, starts, drop, cuts), drop


def _around(
    table: pa.Table, flags: np.ndarray, starts: np.ndarray, drop: np.ndarray, cuts: np.ndarray
) -> pa.Table:
    """Flags the rows that remain, so that episodes begin and end where they should."""
    kept, flags = np.flatnonzero(~drop), flags.copy()
    pieces = np.cumsum(starts | cuts)[kept]
    flags[kept[np.diff(pieces, prepend=1) > 0]] |= rows.START
    # Its episode went on, so its end is no termination, whatever --episode-end says.
    is_last = np.diff(pieces, append=-1) != 0
    lost_rest = np.append(drop[1:] & ~starts[1:], False)[kept]
    flags[kept[is_last & lost_rest & ~has(flags[kept], rows.ENDED)]] |= rows.TRUNCATED
    return with_values(table, flags=flags)


def _shift(layout: ColumnLayout, filling: Filling | None, table: pa.Table) -> Edited:
    stored, starts = _starts(table)
    episode, index = np.cumsum(starts), np.arange(len(table))
    flags, drop = stored.copy(), np.zeros(len(table), bool)
    ends_early = np.zeros(len(table), bool)
    columns: dict[str, np.ndarray] = {}

    def source(offset: int) -> tuple[np.ndarray, np.ndarray]:
        rows_from = (index + offset).clip(0, index[-1])
        return rows_from, (rows_from != index + offset) | (episode[rows_from] != episode)

    for (part, offset), positions in shifted_observations(layout).items():
        rows_from, outside = source(offset)
        drop |= outside
        if part == "obs" and filling:
            marks = enumerate(filling.marked, len(filling.values))
            positions = [*positions, *(mark for mark, position in marks if position in positions)]
        for name in {part, f"next_{part}"} & set(table.column_names):
            values = columns.setdefault(name, to_numpy(table[name]).copy())
            values[:, positions] = to_numpy(table[name])[:, positions][rows_from]
    for role, offset in shifted_roles(layout).items():
        rows_from, outside = source(offset)
        for name in {_STORED_AS.get(role, role), f"next_{role}"} & set(table.column_names):
            columns[name] = to_numpy(table[name])[rows_from]
        bit = Flags(_MOVING_FLAGS.get(role, 0))
        flags = flags & ~bit | stored[rows_from] & bit
        if offset > 0:
            ends_early |= outside
        else:
            drop |= outside
    # The first row that has no step left to take is the episode's final observation.
    drop[1:] |= ends_early[1:] & ends_early[:-1] & ~starts[1:]
    flags[ends_early | has(flags, rows.BLANK_ACTION)] |= rows.NO_ACTION
    acted = ~has(flags, rows.NO_ACTION)
    columns["reward"] = columns.get("reward", to_numpy(table["reward"])) * ~ends_early
    unfit = has(flags, rows.BLANK_REWARD)
    if "mask" in table.column_names:
        action, mask = (columns.get(name, to_numpy(table[name])) for name in ("action", "mask"))
        unfit |= ~mask[index, action]
    flags[unfit & acted & ~drop] |= rows.BAD | rows.UNFIT
    drop &= ~has(flags, rows.BAD)
    flags[starts] |= rows.START  # a new final observation must not pass for the last episode's
    flags[0] = flags[0] & ~Flags(rows.START) | stored[0] & rows.START
    return _around(with_values(table, **columns), flags, starts, drop, drop), drop


def _carry(filling: Filling, table: pa.Table) -> Edited:
    """A row with nothing earlier to take keeps the constant that it was filled with."""
    starts, obs = _starts(table)[1], to_numpy(table["obs"]).copy()
    columns = {"obs": obs}
    if "next_obs" in table.column_names:
        columns["next_obs"] = to_numpy(table["next_obs"]).copy()
    for position in filling.carried:
        mark = len(filling.values) + filling.marked.index(position)
        is_source = (obs[:, mark] == 0) | starts
        obs[:, position] = obs[np.maximum.accumulate(is_source * np.arange(len(obs))), position]
        if (later := columns.get("next_obs")) is not None:
            later[:, position] = np.where(later[:, mark], obs[:, position], later[:, position])
    return with_values(table, **columns), None


def _take_next_from_following(table: pa.Table) -> Edited:
    """A next observation that is missing as a whole is the following row's, once that is filled."""
    flags, starts = _starts(table)
    lacking = np.flatnonzero(has(flags[:-1], rows.NO_NEXT_OBS) & ~starts[1:])
    if not len(lacking):
        return table, None
    flags, later = flags.copy(), to_numpy(table["next_obs"]).copy()
    later[lacking] = to_numpy(table["obs"])[lacking + 1]
    flags[lacking] &= ~Flags(rows.NO_NEXT_OBS)
    return with_values(table, flags=flags, next_obs=later), None
