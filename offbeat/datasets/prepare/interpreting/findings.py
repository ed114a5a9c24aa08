"""Testing how a log was read against its rows. docs/real-logs.md lists the checks.

A check that settles a matter gives the options to read the log with. Any other gives a warning.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from offbeat.datasets.columns import cells, rows
from offbeat.datasets.columns.candidate_layout import Positions
from offbeat.datasets.columns.layout import FILE_COLUMN, ColumnLayout
from offbeat.datasets.columns.rows import Fault
from offbeat.datasets.columns.watching import Watch
from offbeat.datasets.options import as_flags
from offbeat.datasets.prepare.assembly import Tally
from offbeat.datasets.prepare.interpreting.layouts import DOUBTFUL_FLAGS
from offbeat.datasets.prepare.padding import Tails
from offbeat.datasets.prepare.signs import Signs
from offbeat.datasets.roles import is_stream_id, plain
from offbeat.errors import listing, printable

BEGINS_LATE = "begins after the first rows, whose propensities count as missing"
_NO_ACCIDENT = 1e-3  # the most that chance may have of giving what is taken for evidence
_RARE = 0.05
_LONG_TAIL = 10


@dataclass(frozen=True)
class Finding:
    cause: str
    options: Mapping[str, Any] = field(default_factory=dict)  # that would mend it
    is_settled: bool = False

    def __str__(self) -> str:
        if not self.options:
            return f"{self.cause}."
        flags = printable(as_flags(self.options), 300)
        if self.is_settled:
            return f"{self.cause}, so the log is read with {flags}."
        return f"{self.cause}. If that is so, pass {flags}."


def zero_rows(layout: ColumnLayout, tails: Tails, total: int) -> Iterator[Finding]:
    """A buffer that was saved before it was full ends in rows of zeros."""
    if layout.options.zero_rows or not 0 < tails.rows < total:
        return
    cause = (
        f"The last {tails.rows:,} rows of the file or its episodes hold only zeros, as padding does"
    )
    if is_settled := tails.certain_rows >= max(2, (1 - _RARE) * tails.rows):
        yield Finding(cause, {"zero_rows": "drop"}, is_settled)
    elif tails.certain_rows > 1 or tails.spans[-1][1] - tails.spans[-1][0] > max(
        _LONG_TAIL, tails.longest_elsewhere
    ):
        yield Finding(f"{cause}, but they could be real steps", {"zero_rows": "drop"})


def late_texts(layout: ColumnLayout, watches: Sequence[Watch]) -> Iterator[Finding]:
    if names := sorted(set().union(*(watch.late_texts for watch in watches))):
        cause = f"{listing(names)} is empty in the first rows, and later holds text"
        yield Finding(cause, {"categorical": (*layout.options.categorical, *names)}, True)


def late_propensities(watches: Sequence[Watch]) -> Iterator[Finding]:
    for role, names in (pair for watch in watches for pair in watch.late_roles.items()):
        yield Finding(f"{listing(names)} {BEGINS_LATE}", {"columns": {role: names}}, True)


def first_position(layout: ColumnLayout, seen: Positions, is_all: bool) -> Iterator[Finding]:
    """Whether places among candidates count from 0 or 1. `is_all` if every row has been seen."""
    candidates, name = layout.candidates, printable(layout.action[0].column)
    if not candidates or candidates.space.id_name or layout.options.first_position is not None:
        return
    cause = f"{name} is taken as a position among the candidates, and"
    if seen.zeros and (not seen.lengths or (is_all and seen.zeros >= seen.lengths)):
        yield Finding(f"{cause} is 0 at times", {"first_position": 0}, is_settled=True)
    elif seen.lengths and (not seen.zeros or is_all):
        cause = f"{cause} reaches the length of its list"
        yield Finding(cause, {"first_position": 1}, is_settled=True)
    elif is_all:
        cause = f"{cause} counted from 0, but it is never 0, so it may count from 1"
        yield Finding(cause, {"first_position": 1})


def unknown_rewards(layout: ColumnLayout, faults: Sequence[Fault]) -> Iterator[Finding]:
    """A reward that is derived from a missing observation is not made up from the filled one."""
    options, [name, *_] = layout.options, layout.roles.get("reward", [""])
    is_lacking = any(fault.column == name and fault.cause == cells.EMPTY for fault in faults)
    reward, action = (each.replace('"', '""') for each in (name, layout.action[0].column))
    known = f'"{reward}" IS NOT NULL'
    if layout.action[0].column not in layout.indirect:
        known += f' OR "{action}" IS NULL'  # a final observation needs none
    if options.fills and name in options.derive and is_lacking and known not in options.where:
        cause = f"{printable(name)} cannot be derived where values are missing, and is never filled"
        yield Finding(cause, {"where": (known,)}, is_settled=True)


def of_episodes(
    layout: ColumnLayout, tally: Tally, watches: Sequence[Watch], tool: str
) -> Iterator[Finding]:
    """In order, since a fault that one of them finds can mislead those after it."""
    if layout.options.one_step:
        return
    yield from _doubtful_flags(layout, tally)
    yield from _chain(layout, tally)
    yield from _placeholder_rows(layout, tally, tool)
    yield from _reset_rows(layout, tally)
    yield from _next_starts(layout, tally)
    yield from _unexplained_ends(layout, watches)
    yield from _time_gaps(layout, tally)


def _doubtful_flags(layout: ColumnLayout, tally: Tally) -> Iterator[Finding]:
    [name, *_] = layout.roles.get("terminated", [""])
    if "terminated" in layout.options.columns or plain(name) not in DOUBTFUL_FLAGS:
        return
    roles, signs, name = layout.roles, tally.signs, printable(name[1:])
    has_ids, off = _has_episode_ids(layout), {"columns": {"terminated": ()}}
    done = plain("".join(roles.get("done", ())))
    passed = signs.ends_passed * has_ids + signs.ends_unconfirmed
    if "next_obs" in roles and not (
        has_ids or "done" in roles or _jumps_after_ends(signs) or _jumps_at_ends(signs)
    ):
        passed += signs.after_ends_continuing * (2 * signs.after_ends_continuing > signs.after_ends)
    if passed > _RARE * signs.terminations:
        yield Finding(f"{name} is 0 on rows that end no episode", off, is_settled=True)
    elif not signs.terminations and (done in ("done", "dones") or (not done and "mask" in name)):
        yield Finding(f"{name} is never 0, so it marks no end", off, is_settled=True)
    elif signs.terminations > tally.rows / 4 and not (
        has_ids or {"next_obs", "done"} & roles.keys()
    ):
        cause = f"0 in {name} is taken as a termination, but it is so frequent that it may be none"
        yield Finding(cause, off)


def _has_episode_ids(layout: ColumnLayout) -> bool:
    return not all(map(is_stream_id, layout.roles.get("episode", ())))


def _jumps_after_ends(signs: Signs) -> bool:
    """Whether the rows after the ends move far more than the ends."""
    return signs.after_end_distance * signs.ends > 2 * (signs.end_distance * signs.after_ends)


def _jumps_at_ends(signs: Signs) -> bool:
    return signs.end_distance * signs.after_ends > 3 * (signs.after_end_distance * signs.ends)


def _chain(layout: ColumnLayout, tally: Tally) -> Iterator[Finding]:
    signs, breaks = tally.signs, tally.next_obs_differs.count
    if layout.options.chain or not breaks:
        return
    is_ordered = bool({"step", "time"} & layout.roles.keys())
    has_ids = _has_episode_ids(layout) and layout.roles["episode"] != (FILE_COLUMN,)
    if 2 * breaks <= signs.links:
        if not has_ids and "step" not in layout.roles:
            cause = f"In {breaks:,} places the next observation is not the following row's"
            yield Finding(cause, {"chain": "split"}, is_settled=True)
    elif not is_ordered and 2 * signs.link_distance >= signs.chance_distance:
        cause = (
            f"The rows seem out of order: in {breaks:,} of {signs.links:,} places the next "
            "observation is not the following row's"
        )
        # A shuffle would have scattered the end flags too.
        flags_are_placed = (
            not tally.reused_ids.count if has_ids else len(tally.lengths) == 1 < signs.ends
        )
        yield Finding(cause, {"chain": "rejoin"}, is_settled=not flags_are_placed)


def _placeholder_rows(layout: ColumnLayout, tally: Tally, tool: str) -> Iterator[Finding]:
    """A row for each observation leaves one row an episode with no action or reward of its own.

    A tool's convention settles it if the rows agree. Otherwise they must be unlike any others.
    """
    options, roles, signs = layout.options, layout.roles, tally.signs
    if options.shift or options.last_row or "next_obs" in roles or not signs.firsts:
        return
    idle_firsts, idle_ends = signs.idle_firsts == signs.firsts, 0 < signs.idle_ends == signs.ends
    is_first, is_last = (
        idle_firsts and not signs.rewarded_firsts,
        idle_ends and not signs.rewarded_ends,
    )
    # With few inner rows, none being idle says little.
    chance = (signs.idle_inner + 1) / (signs.inner + 2)
    is_dreamer, has_flags = tool == "Dreamer", tool in ("Dreamer", "RLDS")

    def stands_out(count: int) -> bool:
        return chance < _RARE and chance**count < _NO_ACCIDENT

    def later(*moved: str) -> dict[str, Any]:
        return {"shift": {name: 1 for role in moved for name in roles.get(role, ())}}

    if is_last and not (is_dreamer and is_first) and (has_flags or stands_out(signs.ends)):
        cause = (
            "Every episode's flagged last row has an action and reward of 0, as when it holds only "
            "the final observation"
        )
        if not is_dreamer or signs.rewarded_firsts:
            yield Finding(cause, {"last_row": "observation"}, is_settled=has_flags)
            return
    if (
        is_first
        and (has_flags or stands_out(signs.firsts))
        and not (idle_ends and is_dreamer and not stands_out(signs.firsts))
    ):
        cause = (
            "Every episode's first row has an action and reward of 0, as when each row holds the "
            "action that led to its observation"
        )
        is_settled = is_dreamer or (has_flags and stands_out(signs.firsts))
        yield Finding(cause, later("action", "reward", "propensity", "log_propensity"), is_settled)
    elif idle_ends and not signs.rewarded_firsts and has_flags and "reward" in roles:
        cause = (
            "Every episode's first reward and last action are 0, as when each row holds the "
            "reward that came with its observation"
        )
        is_settled = not is_first and (is_dreamer or not layout.may_be_choices)
        yield Finding(cause, later("reward"), is_settled)
    elif has_flags and not signs.rewarded_ends and 2 < signs.ends == signs.unrewarded:
        cause = "Only the last rows have a reward of 0, as when each is just a final observation"
        yield Finding(cause, {"last_row": "observation"})


def _reset_rows(layout: ColumnLayout, tally: Tally) -> Iterator[Finding]:
    signs = tally.signs
    if layout.options.reset_rows or layout.options.shift or not signs.after_ends:
        return
    if signs.after_ends_rewarded:
        return
    others = tally.rows - signs.after_ends
    chance = (signs.unrewarded - signs.after_ends + 1) / (others + 2)
    is_no_accident = "reward" in layout.roles and chance**signs.after_ends < _NO_ACCIDENT
    cause = "The row after each end has no reward"
    suffix = "as when a vector environment spends a step on resetting"
    if "next_obs" not in layout.roles:
        if is_no_accident and signs.unrewarded == signs.after_ends:
            yield Finding(f"{cause}, unlike any other, {suffix}", {"reset_rows": "drop"})
        return
    go_on = signs.after_ends_continuing >= max((1 - _RARE) * signs.after_ends, signs.ends / 2)
    if go_on and (is_no_accident or _jumps_after_ends(signs)):
        cause = f"{cause} and starts at the final observation, {suffix}"
        yield Finding(cause, {"reset_rows": "drop"}, is_no_accident and _jumps_after_ends(signs))


def _next_starts(layout: ColumnLayout, tally: Tally) -> Iterator[Finding]:
    signs, truncated = (
        tally.signs,
        tally.returns.count - tally.terminated_episodes - tally.loose_ends,
    )
    if "next_obs" in layout.options.columns or not truncated:
        return
    if signs.after_ends_continuing == signs.after_ends > 1 and _jumps_at_ends(signs):
        cause = (
            "The next observation at each end is the following episode's start, as when an "
            "environment resets in the same step, so truncated episodes would be valued by it"
        )
        yield Finding(cause, {"columns": {"next_obs": ()}})


def _unexplained_ends(layout: ColumnLayout, watches: Sequence[Watch]) -> Iterator[Finding]:
    roles = layout.roles
    if not {"terminated", "truncated", "done"} <= roles.keys():
        return
    if count := sum(watch.bare_ends for watch in watches):
        terminated, truncated, done = (printable(roles[r][0]) for r in rows.END_ROLES)
        cause = (
            f"{done} marks {count:,} ends at which neither {terminated} nor {truncated} is set, "
            "and they are taken as truncations. Those two may never have been filled in"
        )
        yield Finding(cause, {"columns": {"terminated": (), "truncated": ()}})


def _time_gaps(layout: ColumnLayout, tally: Tally) -> Iterator[Finding]:
    signs = tally.signs
    if layout.options.max_gap or not signs.pauses or signs.regular < 0.9 * signs.links:
        return
    interval = signs.regular_time / signs.regular
    usual, limit = (_duration(each, layout.has_dates) for each in (interval, 1.5 * interval))
    cause = (
        f"Rows are {usual} apart in {printable(layout.roles['time'][0])}, but there are "
        f"{signs.pauses:,} longer gaps, across which a row may not follow from the one before it"
    )
    yield Finding(cause, {"max_gap": limit})


def _duration(length: float, in_microseconds: bool) -> str:
    if not in_microseconds:
        return f"{length:.6g}"
    units = {"d": 86_400e6, "h": 3600e6, "min": 60e6, "s": 1e6}
    unit = next((unit for unit, size in units.items() if length >= size), "s")
    return f"{length / units[unit]:.3g}{unit}"
