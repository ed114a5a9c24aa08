"""Other tools' layouts, told by their columns. Each stands for data options."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pyarrow as pa

from offbeat.datasets.columns import cells, paths
from offbeat.datasets.columns.candidate_layout import have_features
from offbeat.datasets.columns.spellings import SAMPLE_ROWS
from offbeat.datasets.options import DataOptions
from offbeat.datasets.readers.base import Declared
from offbeat.datasets.roles import ROLES, Roles, is_stream_id, named_columns
from offbeat.errors import listing

# Flags whose names have other uses. They stand only as long as the log's episodes bear them out.
DOUBTFUL_FLAGS = ("mask", "masks", "discount", "discounts")


@dataclass(frozen=True)
class Layout:
    """Patterns are regular expressions for whole names, in which `~` is any of `_`, `.` and `/`.

    The pattern of a role gives it every column that it matches, negated if it begins with `-`.
    """

    name: str
    marks: str  # patterns, each of which must match a column
    roles: Mapping[str, str] = field(default_factory=dict)
    options: Mapping[str, Any] = field(default_factory=dict)
    lacks: tuple[str, ...] = ()  # roles for which the log has no column of a known name
    formats: tuple[str, ...] = ()  # empty for any
    owns: tuple[str, ...] = ()  # roles that no other column may play, if its pattern finds none
    moot_with: str | None = None  # a role: once the user names its column, the layout is not tried
    takes_leaves: bool = False  # whether the observation is of innermost fields, each by its name
    fits: Callable[[pa.Table, Roles], bool] = lambda table, roles: True
    warn: Callable[[pa.Table], Iterator[str]] = lambda table: iter(())


def _holds_continuation_flags(table: pa.Table, roles: Roles) -> bool:
    """One number a row: 0, or else 1 or a discount near it."""
    array = cells.unwrapped(table[roles["terminated"][0][1:]])
    values = cells.numbers(cells.truths_as_numbers(array))[~cells.absent(array), 0]
    return bool(np.all((values == 0) | ((values >= 0.9) & (values <= 1))) and values.any())


def _masks_beside_terminals(table: pa.Table) -> Iterator[str]:
    names = (_matching(name, table.column_names)[0] for name in ("masks", "terminals"))
    arrays = (cells.truths_as_numbers(cells.unwrapped(table[name])) for name in names)
    masks, ends = (cells.numbers(each)[:, 0] for each in arrays)
    if np.isin(masks, (0, 1)).all() and masks.any() and (masks == ends).any():
        yield (
            "masks is ignored, and disagrees with terminals. In OGBench's layout, 0 in masks is "
            "the termination and terminals only cuts an episode off. If that is so, pass "
            "--column terminated=-masks --column truncated=terminals."
        )


def _holds_single_numbers(table: pa.Table, roles: Roles) -> bool:
    kinds = [table[name].type for name in _matching("masks|terminals", table.column_names)]
    return all(pa.types.is_primitive(kind) for kind in kinds)


def _is_one_episode(table: pa.Table, roles: Roles) -> bool:
    [name] = _matching("discount", table.column_names)
    return bool(cells.numbers(cells.unwrapped(table[name]))[:-1].all())


def _follow(table: pa.Table, roles: Roles) -> bool:
    """Whether the next observations are the following rows' or, being lists, any rows'."""
    now, later = (table[roles[role][0]][:SAMPLE_ROWS] for role in ("obs", "next_obs"))
    seen, expected = ([str(cell) for cell in each.to_pylist()] for each in (now, later))
    if cells.cell_shape(cells.unwrapped(now)):
        return len(set(seen) & set(expected)) > len(set(expected)) / 4
    return sum(map(str.__eq__, expected, seen[1:])) > len(seen) / 2


def _unread_images(table: pa.Table) -> Iterator[str]:
    if images := _matching(r"observation~images?(~.*)?", table.column_names):
        yield f"Video and camera frames are not read: the observation lacks {listing(images)}."


def _skipped_events(table: pa.Table) -> Iterator[str]:
    if "_skipLearn" in table.column_names:
        yield (
            "Events with _skipLearn were never shown, but are read like the rest. To leave them "
            "out, pass --where '_skipLearn IS NOT TRUE'."
        )


def _odd_events(table: pa.Table) -> Iterator[str]:
    yield from _skipped_events(table)
    if "c._multi" not in paths.nested_names(table):
        return
    offered = paths.with_columns(table[:SAMPLE_ROWS], ["c._multi"])["c._multi"].to_pylist()
    if any(each != offered[0] for each in offered):
        yield (
            "The candidates in c._multi differ between events but have no features, so the action "
            "is read as a place in that list, which then stands for different items. Name the "
            "item with --derive."
        )


def _offers_features(table: pa.Table, roles: Roles) -> bool:
    [column], [action] = roles["candidates"], roles["action"]
    first = paths.with_columns(table[:SAMPLE_ROWS], [column])
    return have_features(first, column, action, _VW_NOTES)


_EPISODE_ROLES = ("next_obs", "episode", "terminated", "truncated", "done", "start", "step")
# Dreamer stores each part of an observation under the environment's own name for it.
_DREAMERS_OBSERVATION = (
    r"image|vector|state|obs|observation|proprio|\w*(position|velocity|orientation|angle|height)s?"
    r"|joints|touch|upright|to_target|dist_to_target|target|extremities|torso_\w+|egocentric_state"
    r"|force_torque|imu"
)

_VW_NOTES = ("_*", "*._*")  # keys that it does not learn from
_VW = Layout(
    "Vowpal Wabbit decision log",
    "_label_cost _label_Action",
    {
        "obs": r"c(\.[^_.][^.]*)+",
        "action": "_label_Action",
        "reward": "-_label_cost",
        "propensity": "_label_probability",
    },
    {"one_step": True, "on_missing": "fill"},
    takes_leaves=True,
    warn=_odd_events,
)

# The first that fits counts.
TOOLS = (
    replace(
        _VW,
        marks=rf"{_VW.marks} c\._multi",
        roles={**_VW.roles, "candidates": r"c\._multi"},
        options={**_VW.options, "first_position": 1, "ignore_features": _VW_NOTES},
        fits=_offers_features,
        warn=_skipped_events,
    ),
    _VW,
    Layout(
        "LeRobot",
        "episode_index frame_index observation~.*",
        {
            "obs": r"observation~(?!images?(~|$)|.*_is_pad$).*",
            "action": r"action(?!.*_is_pad$)(~.*)?",
            "reward": "next~reward",
            "done": "next~done",
        },
        {"end_flags": "last"},
        warn=_unread_images,
    ),
    Layout(
        "TorchRL",
        "action next~reward next~(done|terminated)",
        {
            "obs": "obs|observation(_vector)?|state|pixels",
            "reward": "next~reward",
            "terminated": "next~terminated",
            "truncated": "next~truncated",
            "done": "next~done",
            "episode": "collector~traj_ids|traj_ids?",
            "log_propensity": "sample_log_prob",
        },
        owns=("terminated", "truncated", "done"),  # those at the root belong to the step before
        # Beside `reward`, a flat `next_reward` is the following step's.
        fits=lambda table, roles: (
            roles["reward"][0][4] != "_" or "reward" not in table.schema.names
        ),
    ),
    Layout(
        "Dreamer",
        "action reward is_first",
        {"obs": _DREAMERS_OBSERVATION},
        lacks=("next_obs", "episode", "time"),
        formats=("NPZ",),
    ),
    Layout(
        "Dreamer",  # before it had flags, and as DrQ and ExORL write it
        "action reward discount",
        {"obs": _DREAMERS_OBSERVATION},
        {"episode_per_file": True},
        lacks=(*_EPISODE_ROLES, "time"),
        formats=("NPZ",),
        fits=_is_one_episode,
    ),
    Layout("RLDS", "is_first is_last"),
    Layout("RLlib columns", "eps_id obs actions"),
    Layout("Stable-Baselines3", "observations next_observations actions rewards dones timeouts"),
)
# Each that fits counts, for the roles that are still open.
NAMES = (
    Layout(
        "",
        "masks terminals",
        moot_with="terminated",
        fits=_holds_single_numbers,
        warn=_masks_beside_terminals,
    ),
    Layout("", "dones_float", {"done": "dones_float"}, lacks=("done",)),
    Layout("", "not_?dones?", {"terminated": "-not_?dones?"}, lacks=("terminated",)),
    *(
        Layout(
            "",
            name,
            {"terminated": f"-{name}"},
            lacks=("terminated",),
            fits=_holds_continuation_flags,
        )
        for name in DOUBTFUL_FLAGS
    ),
    *(
        Layout("", f"{name} {later}", {"obs": name, "next_obs": later})
        for name in ("s", "obs", "state")
        for later in [rf"{name}('|_?prime|_tp1{'|p' * (name == 's')})"]
    ),
    *(
        Layout("", f"{name} {later}", {"obs": name, "next_obs": later}, fits=_follow)
        for name, later in [("obs1", "obs2"), *((n, f"{n}[2_]") for n in ("s", "obs", "state"))]
    ),
)


def recognise(table: pa.Table, declared: Declared, options: DataOptions, format: str) -> Declared:
    """What the file's reader declares, and whatever the columns of its first rows add to that."""
    if options.rules < 2:
        return declared
    stored = table.column_names
    names = [*stored, *paths.nested_names(table)]
    for group in (TOOLS, NAMES):
        for layout in (each for each in group if each.moot_with not in options.columns):
            if (roles := _roles(layout, table, names, declared, format)) is None:
                continue
            declared = replace(
                declared,
                columns={**roles, **declared.columns},
                layout=declared.layout or layout.name,
                options={**layout.options, **declared.options},
                warnings=(*declared.warnings, *layout.warn(table)),
            )
            if group is TOOLS:
                break
    return _with_streams(table, declared, options)


def _roles(
    layout: Layout, table: pa.Table, names: Sequence[str], declared: Declared, format: str
) -> Roles | None:
    """None unless the layout fits."""
    if layout.formats and format not in layout.formats:
        return None
    if not all(_matching(mark, names) for mark in layout.marks.split()):
        return None
    stored = table.column_names
    if any(declared.columns.get(role) or named_columns(role, stored) for role in layout.lacks):
        return None
    roles = {}
    for role, pattern in layout.roles.items():
        found = _matching(pattern.removeprefix("-"), names)
        if role == "obs" and layout.takes_leaves:
            parents = {name.rpartition(".")[0] for name in names}
            found = [name for name in found if name not in parents]
        found = [name for name in found if name.rpartition(".")[0] not in found]
        if found or role in layout.owns:
            roles[role] = tuple("-" * pattern.startswith("-") + name for name in found)
    return roles if layout.fits(table, roles) else None


def _matching(pattern: str, names: Sequence[str]) -> list[str]:
    expression = re.compile(pattern.replace("~", "[_./]"), re.IGNORECASE)
    return [name for name in names if expression.fullmatch(name.strip())]


def _with_streams(table: pa.Table, declared: Declared, options: DataOptions) -> Declared:
    """Several environments' rows are told apart by their id, unless episode ids do that."""
    used = {name for role in set(ROLES) - {"group"} for name in options.columns.get(role, ())}
    streams = [name for name in table.column_names if is_stream_id(name) and name not in used]
    if len(streams) != 1 or "episode" in declared.columns:
        return declared
    ids = [*streams, *named_columns("episode", table.column_names)[:1]]
    try:
        counts = [
            table.group_by(keys).aggregate([]).num_rows for keys in (streams, ids, ids[1:] or ids)
        ]
    except pa.ArrowException:  # lists or maps, which are no ids
        return declared
    if not 1 < counts[0] <= len(table) / 2 or (len(ids) > 1 and counts[1] == counts[2]):
        return declared
    return replace(declared, columns={**declared.columns, "episode": tuple(ids)})
