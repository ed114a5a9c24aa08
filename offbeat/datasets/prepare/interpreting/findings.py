"""Testing how a log was read against its rows. docs/real-logs.md lists the checks.

A check that settles a matter gives the options to read the log with. Any other gives a warning.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from offbeat.datasets.columns import cells, rows
from offbeat.datasets.columns.layout import ColumnLayout
from offbeat.datasets.columns.rows import Fault
from offbeat.datasets.columns.watching import Watch
from offbeat.datasets.options import as_flags
from offbeat.datasets.prepare.assembly import Tally
from offbeat.datasets.prepare.interpreting.layouts import DOUBTFUL_FLAGS, is_stream_id
from offbeat.datasets.roles import plain
from offbeat.errors import printable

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


def zero_rows(layout: ColumnLayout, watches: Sequence[Watch], total: int) -> Iterator[Finding]:
    """A buffer that was saved before it was full ends in rows of zeros."""
    count, passed = (
        sum(getattr(w, name) for w in watches) for name in ("zero_rows", "zeros_passed")
    )
    if layout.options.zero_rows or not 2 <= count < total:
        return
    if not passed:
        cause = (
            f"The last {count:,} rows of the file or its episodes hold only zeros, as padding does"
        )
        yield Finding(cause, {"zero_rows": "drop"}, is_settled=True)
    elif max(watch.zero_tail for watch in watches) >= _LONG_TAIL:
        cause = (
            f"{count:,} rows hold only zeros. The file ends in a long run of them, which may be "
            "the unfilled part of a buffer, but others lie among real steps"
        )
        yield Finding(cause, {"zero_rows": "drop"})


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


def of_episodes(layout: ColumnLayout, tally: Tally, watches: Sequence[Watch]) -> Iterator[Finding]:
    """In order, since a fault that one of them finds can mislead those after it."""
    if layout.options.one_step:
        return
    yield from _doubtful_flags(layout, tally)
    yield from _chain(layout, tally)
    yield from _placeholder_rows(layout, tally)
    yield from _reset_rows(layout, tally)
    yield from _next_starts(layout, tally)
    yield from _unexplained_ends(layout, watches)
    yield from _time_gaps(layout, tally)


def _doubtful_flags(layout: ColumnLayout, tally: Tally) -> Iterator[Finding]:
    [name, *_] = layout.roles.get("terminated", [""])
    if "terminated" in layout.options.columns or plain(name) not in DOUBTFUL_FLAGS:
        return
    roles, signs = layout.roles, tally.signs
    has_ids = (
        not all(map(is_stream_id, roles.get("episode", ()))) and not layout.options.episode_per_file
    )
    restarts = "next_obs" in roles and signs.after_ends_continuing < signs.after_ends / 2
    off = {"columns": {"terminated": ()}}
    if signs.ends_passed * has_ids + signs.ends_unconfirmed > _RARE * signs.terminations or (
        signs.terminations > tally.rows / 4 and not (has_ids or restarts or "done" in roles)
    ):
        yield Finding(f"{printable(name[1:])} is 0 on rows that end no episode", off, True)
    elif not signs.terminations and {"done", "dones"} & set(map(plain, roles.get("done", ()))):
        yield Finding(f"{printable(name[1:])} is never 0, so it marks no end", off, True)


def _chain(layout: ColumnLayout, tally: Tally) -> Iterator[Finding]:
    signs, breaks = tally.signs, tally.next_obs_differs.count
    if layout.options.chain or not breaks:
        return
    is_ordered = bool({"step", "time"} & layout.roles.keys())
    has_ids = not all(map(is_stream_id, layout.roles.get("episode", ())))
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


def _placeholder_rows(layout: ColumnLayout, tally: Tally) -> Iterator[Finding]:
    """A row for each observation leaves one row an episode with no action of its own."""
    options, roles, signs = layout.options, layout.roles, tally.signs
    if options.shift or options.last_row or "next_obs" in roles:
        return
    usual = signs.idle_inner / max(signs.inner, 1)
    # With few inner rows, none being idle says little.
    chance = (signs.idle_inner + 1) / (signs.inner + 2)
    is_first = signs.idle_firsts == signs.firsts and chance**signs.firsts < _NO_ACCIDENT
    is_last = signs.idle_ends == signs.ends and chance**signs.ends < _NO_ACCIDENT
    flagged = {plain(name) for role in ("start", "done") for name in roles.get(role, ())}
    if is_first:
        moved = ("action", "reward", "propensity", "log_propensity")
        shift = {name: 1 for role in moved for name in roles.get(role, ())}
        has_convention = "is_first" in flagged or bool(options.episode_per_file)
        cause = (
            "Every episode's first row has an action and reward of 0, as when each row holds the "
            "action that led to its observation"
        )
        if has_convention or not usual:
            is_settled = (
                has_convention and not is_last and (usual < _RARE or "is_last" not in flagged)
            )
            yield Finding(cause, {"shift": shift}, is_settled)
    if is_last and ("is_last" in flagged or not usual):
        cause = (
            "Every episode's flagged last row has an action and reward of 0, as when it holds only "
            "the final observation"
        )
        yield Finding(cause, {"last_row": "observation"}, "is_last" in flagged and not is_first)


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
    elif signs.after_ends_continuing == signs.after_ends:
        jumps = signs.after_end_distance / signs.after_ends > 2 * signs.end_distance / signs.ends
        if is_no_accident or jumps:
            cause = f"{cause} and starts at the final observation, {suffix}"
            yield Finding(cause, {"reset_rows": "drop"}, is_no_accident)


def _next_starts(layout: ColumnLayout, tally: Tally) -> Iterator[Finding]:
    signs, truncated = (
        tally.signs,
        tally.returns.count - tally.terminated_episodes - tally.loose_ends,
    )
    if "next_obs" in layout.options.columns or not truncated:
        return
    jumps = signs.end_distance * signs.after_ends > 3 * signs.after_end_distance * signs.ends
    if signs.after_ends_continuing == signs.after_ends > 1 and jumps:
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
