"""Which of a log's columns are read, and as what, learned from its first rows."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import pyarrow as pa

from offbeat.core.spaces import MASK_KEY, Field, Label, image_axes
from offbeat.datasets.columns import cells, paths
from offbeat.datasets.columns.candidate_layout import (
    CandidateLayout,
    candidate_layout,
    recognised_candidates,
)
from offbeat.datasets.columns.deriving import Deriver
from offbeat.datasets.columns.fields import fields_of
from offbeat.datasets.columns.fields import refuse_unusable as refuse_unusable
from offbeat.datasets.columns.fields import tensor_shape as tensor_shape
from offbeat.datasets.columns.keeping import SideColumns, side_columns
from offbeat.datasets.columns.mixing import possible_choices
from offbeat.datasets.columns.paths import find_column as find_column
from offbeat.datasets.options import DataOptions
from offbeat.datasets.readers.base import FAULT_COLUMN, Declared
from offbeat.datasets.roles import (
    Roles,
    assign_roles,
    is_stream_id,
    matching,
    named_columns,
    partners_of,
    plain,
)
from offbeat.errors import InputError, MissingColumn, listing, printable

_EPISODE_ROLES = (
    *("next_obs", "next_mask", "terminated", "truncated", "done"),
    *("start", "episode", "step", "time"),
)
CHANCE_ROLES = {"propensity", "log_propensity"}
FLAG_ROLES = ("terminated", "truncated", "done", "start")
FILE_COLUMN = "(file)"  # the episode id that --episode-per-file adds
_DEFAULT_OPTIONS, _NO_SIDE_COLUMNS = DataOptions(), SideColumns()


@dataclass(frozen=True)
class ColumnLayout:
    """The columns that are read. A field of text has empty `categories` until all rows are seen."""

    roles: Roles
    ignored: tuple[str, ...]
    obs: tuple[Field, ...]
    next_obs: tuple[Field, ...]
    action: tuple[Field, ...]
    chosen: Roles  # what the user and the format said, which `roles` was found from
    declared: Roles
    pixels: tuple[Field, ...] = ()
    next_pixels: tuple[Field, ...] = ()
    mask: tuple[Field, ...] = ()
    next_mask: tuple[Field, ...] = ()
    may_be_choices: bool = True  # false if the first rows already rule out discrete actions
    options: DataOptions = _DEFAULT_OPTIONS
    deriver: Deriver | None = None
    sources: tuple[str, ...] = ()  # read for the sake of derived, nested or negated columns
    indirect: tuple[str, ...] = ()  # the nested and negated columns
    unfilled: tuple[str, ...] = ()  # fields that the first rows leave empty, taken for numbers
    has_dates: bool = False  # in its time column, which may hold plain numbers instead
    mask_labels: tuple[Label, ...] = ()  # if the mask has a key for each action, not a position
    side: SideColumns = _NO_SIDE_COLUMNS  # apart from the roles, so that they change no row
    candidates: CandidateLayout | None = None
    named_choices: tuple[Field, ...] = ()  # the action's fields that --categorical names
    possible_choices: tuple[Field, ...] = ()  # those that may be choices beside amounts

    def __contains__(self, name: object) -> bool:
        """Whether to read a column: one that the first rows lack has yet to be judged."""
        return name not in self._ignored

    @cached_property
    def tolerated(self) -> frozenset[str]:
        """The columns that are read only to be kept."""
        return frozenset(self.ignored) - self._ignored - {*self.side.grouping}

    @cached_property
    def _ignored(self) -> frozenset[str]:
        return frozenset(name for name in self.ignored if plain(name) not in self.side.sources)

    @property
    def has_stream_ids(self) -> bool:
        """Whether an episode column names an environment, which goes on after an episode's end."""
        return any(map(is_stream_id, self.roles.get("episode", ())))

    def shaped(self, table: pa.Table) -> pa.Table:
        """The table with the nested and negated columns that play a role."""
        flags = [name for role in FLAG_ROLES for name in self.roles.get(role, ())]
        names = (*self.indirect, *self.side.grouping)
        return paths.with_columns(table, names, flags, self.roles.get("reward", ()))

    def refuse_late_roles(self, table: pa.Table, file: str) -> dict[str, tuple[str, ...]]:
        """Stop at a column that would have played a role, had the log's first rows had it.

        A log may well begin to record its propensities, so that role is returned.
        """
        first = list(dict.fromkeys([*self.columns, *self.ignored, *self.sources, FAULT_COLUMN]))
        known = set(map(plain, first))
        late = [
            name
            for name, column in zip(table.column_names, table.columns, strict=True)
            if plain(name) not in known and column.null_count < len(column)
        ]
        roles = _roles(first + late, self.chosen, self.declared, file) if late else {}
        may_begin = self.options.rules > 1 and not CHANCE_ROLES & self.roles.keys()
        begun = {role: roles.pop(role) for role in CHANCE_ROLES & roles.keys() if may_begin}
        for role, names in roles.items():
            if added := [name for name in names if name in late]:
                raise InputError(
                    f"{file}: it has the {role} column {listing(added)}, which the log's first "
                    "rows lack. Give all rows the same columns, or do without it: pass "
                    f"--column {role}={','.join(map(printable, self.roles.get(role, ())))}"
                )
        return begun

    @property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(name for names in self.roles.values() for name in names))

    @property
    def stored_columns(self) -> list[str]:
        """Those that are read from the files as they are."""
        made = {FILE_COLUMN, *self.options.derive, *self.indirect}
        return [*(name for name in self.columns if name not in made), *self.sources]

    @property
    def action_size(self) -> int:
        return sum(field.size for field in self.action)

    @property
    def mask_size(self) -> int:
        return sum(field.size for field in self.mask)

    @property
    def fields(self) -> tuple[Field, ...]:
        return self.obs + self.next_obs + self.action + self._byte_fields

    @property
    def row_bytes(self) -> int:
        """Roughly what a row takes in memory."""
        floats = sum(field.size for field in self.obs + self.next_obs + self.action)
        return 4 * floats + sum(field.size for field in self._byte_fields) + 40

    @property
    def _byte_fields(self) -> tuple[Field, ...]:
        return self.pixels + self.next_pixels + self.mask + self.next_mask


Layout = ColumnLayout  # its released name


def infer_layout(
    tables: Sequence[pa.Table],
    options: DataOptions,
    declared: Declared,
    file: str,
    deriver: Deriver | None = None,
) -> ColumnLayout:
    """`tables` are the first of the log, as `deriver` leaves them. `file` holds the very first."""
    stored = [name for name in tables[0].column_names if name != FAULT_COLUMN]
    if repeated := [name for name, count in Counter(stored).items() if count > 1]:
        raise InputError(f"{file}: several columns are named {listing(repeated)}.")
    chosen = _chosen(tables[0], options, declared, file)
    named = [name for each in (chosen, declared.columns) for part in each.values() for name in part]
    observed_as = chosen.get("obs") or declared.columns.get("obs") or named_columns("obs", stored)
    named += _indirect_partners(observed_as, tables[0])
    tables = [paths.with_columns(table, named) for table in tables]
    names = [name for name in tables[0].column_names if name != FAULT_COLUMN]
    roles = _roles(names, chosen, dict(declared.columns), file)
    if options.episode_per_file and not options.one_step:
        roles["episode"] = tuple(dict.fromkeys((FILE_COLUMN, *roles.get("episode", ()))))
    kind = options.action_space or declared.action_space
    is_open = not (kind or {"candidates", "mask"} & roles.keys() or "candidates" in chosen)
    # Only beside a table: otherwise a job that ran before would give a policy that needs more.
    if is_open and options.action_features and (found := recognised_candidates(tables, roles)):
        roles["candidates"] = found
    action = fields_of(tables, roles["action"], (), file)
    candidates = candidate_layout(tables, roles, tuple(action), options, file)
    nested = paths.nested_names(tables[0]) if "." in "".join(options.categorical) else []
    for name in candidates.names if candidates else ():
        nested += [name, *(f"{column}.{name}" for column in roles.get("candidates", ()))]
    categorical = set(matching(options.categorical, names + nested, "--categorical", file))
    observed = fields_of(tables, roles["obs"], categorical, file, options) if "obs" in roles else {}
    mask = tuple(fields_of(tables, roles["mask"], (), file)) if "mask" in roles else ()
    next_mask = _partners(mask, roles, "mask", "mask", file)
    if not (mask or candidates or "mask" in chosen):
        mask = tuple(field for field in observed if field.keys[-1:] == (MASK_KEY,))
        next_mask = _partners(mask, roles, "obs", "observation", file)
    pixels = tuple(f for f, cell in observed.items() if cells.holds_bytes(cell) and image_axes(f))
    others = {*pixels, *mask}
    obs = tuple(field for field in observed if field not in others)
    may_mix = options.rules > 1 and not (mask or candidates or kind == "discrete")
    named_choices = tuple(f for f in action if may_mix and {f.column, f.name} & categorical)
    possible = possible_choices(action, named_choices, kind) if may_mix else ()
    are_whole = not kind and all(map(cells.holds_whole_numbers, action.values()))
    used = {name for columns in roles.values() for name in columns}
    direct = set(stored)
    indirect = tuple(name for name in names if name in used and name not in direct)
    read = {plain(root) for name in indirect for root in paths.roots(name)}
    sources = [name for name in stored if plain(name) in read and name not in options.derive]
    sources += deriver.inputs if deriver else ()
    used.update(sources)
    ignored = tuple(name for name in stored if name not in used and name != FILE_COLUMN)
    layout = ColumnLayout(
        roles,
        ignored,
        obs,
        _partners(obs, roles, "obs", "observation", file),
        tuple(action),
        chosen,
        dict(declared.columns),
        pixels,
        _partners(pixels, roles, "obs", "observation", file),
        mask,
        next_mask,
        kind == "discrete" or are_whole or len(possible) == len(action),
        options,
        deriver,
        tuple(sources),
        indirect,
        tuple(f.name for f, cell in observed.items() if cell.null_count == len(cell)),
        any(cells.holds_times(cells.unwrapped(tables[0][name])) for name in roles.get("time", ())),
        _mask_labels(mask, action) if options.rules > 1 else (),
        side_columns(tables, options, roles, ignored, file),
        candidates,
        named_choices,
        possible if len(action) > 1 or named_choices else (),
    )
    _check_actions(layout, file)
    _check_derived(layout, file)
    return layout


def _chosen(table: pa.Table, options: DataOptions, declared: Declared, file: str) -> Roles:
    """The roles that the options settle, one way or the other."""
    chosen = paths.spelled_out(options.columns, table, file)
    chosen.pop("group", None)
    if chosen.get("candidates") or options.action_features:
        chosen.setdefault("mask", ())
    if options.one_step:
        chosen |= dict.fromkeys(_EPISODE_ROLES, ())
        if not (declared.columns.get("obs") or named_columns("obs", table.column_names)):
            chosen.setdefault("obs", ())
    elif chosen.get("obs") == ():
        raise InputError(f"{file}: a log with no observation needs --one-step.")
    elif options.max_gap and not chosen.get("time"):
        for role in ("time", "step"):
            named = declared.columns.get(role) or named_columns(role, table.column_names)
            chosen.setdefault(role, tuple(named[:1]))
        if not chosen["time"]:
            raise MissingColumn(
                f"{file}: --max-gap needs times. Name them with --column time=NAME."
            )
    return chosen


def _indirect_partners(obs: Sequence[str], table: pa.Table) -> list[str]:
    """Next observations that are themselves nested or negated."""
    indirect = [name for name in obs if name[:1] == "-" or "." in name]
    if not indirect and "next" not in table.column_names:
        return []
    partners = partners_of(obs, [*paths.nested_names(table), *table.column_names])
    return [f"-{partner}" if name[:1] == "-" else partner for name, partner in partners.items()]


def _check_derived(layout: ColumnLayout, file: str) -> None:
    derived = set(map(plain, layout.options.derive))
    pairs = zip(layout.roles.get("obs", ()), layout.roles.get("next_obs", ()), strict=False)
    for now, later in pairs:
        if plain(now) in derived and plain(later) not in derived and now in layout.sources:
            raise InputError(
                f"{file}: --derive changes {printable(now)} but not {printable(later)}. Derive "
                "both, or pass --column next_obs= with no name."
            )


def _partners(
    fields: tuple[Field, ...], roles: Roles, role: str, noun: str, file: str
) -> tuple[Field, ...]:
    """The same fields, one step later."""
    if not fields or f"next_{role}" not in roles:
        return ()
    now, later = roles[role], roles[f"next_{role}"]
    if len(later) != len(now):
        raise InputError(
            f"{file}: the next {noun} ({listing(later)}) needs one column for "
            f"each column of the {noun} ({listing(now)})."
        )
    partner = dict(zip(now, later, strict=True))
    return tuple(replace(field, column=partner[field.column]) for field in fields)


def _mask_labels(mask: tuple[Field, ...], action: dict[Field, pa.Array]) -> tuple[Label, ...]:
    """The mask's keys, if the first rows' actions are among them."""
    keys = [field.keys[-1] for field in mask if field.keys and field.size == 1]
    if not keys or len(set(keys)) < len(mask) or sum(field.size for field in action) > 1:
        return ()
    [(field, taken)] = action.items()
    if field.categories is not None:
        return tuple(keys) if set(cells.texts(taken).to_pylist()) & set(keys) else ()
    numbers = [int(key) for key in keys if key.isdecimal()]
    fits = len(numbers) == len(keys) and numbers == sorted(numbers)
    is_named = fits and set(cells.texts(taken).drop_null().to_pylist()) <= set(keys)
    return tuple(numbers) if is_named else ()


def _check_actions(layout: ColumnLayout, file: str) -> None:
    text = [field for field in layout.action if field.categories is not None]
    if text and layout.action_size > 1 and not (layout.may_be_choices or layout.options.rules > 1):
        raise InputError(
            f"{file}: the action has several columns, and {printable(text[0].name)} holds text "
            "where others are continuous. Name those to use with --column action=NAME."
        )
    is_unmatched = text and not layout.mask_labels
    if layout.mask and (is_unmatched or layout.action_size > 1 or layout.mask_size < 2):
        raise InputError(
            f"{file}: {listing(field.name for field in layout.mask)} is taken as an action mask, "
            "which needs the actions to be 0, 1, 2... or its keys, and a flag for each. "
            "To do without it, pass --column mask= with no name."
        )


def _roles(names: Sequence[str], chosen: Roles, declared: Roles, file: str) -> Roles:
    roles = assign_roles(names, chosen, declared, file)
    if "log_propensity" in roles and "propensity" in roles:
        del roles["log_propensity" if "propensity" in chosen else "propensity"]
    return roles
