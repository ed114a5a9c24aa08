"""What a log's columns hold, learned from its first rows."""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from math import prod
from typing import Any

import pyarrow as pa

from offbeat.datasets import cells, limits
from offbeat.datasets.options import DataOptions
from offbeat.datasets.readers.base import Declared
from offbeat.datasets.roles import Roles, assign_roles, matching, plain
from offbeat.errors import InputError, listing, printable
from offbeat.spaces import Field

_EPISODE_ROLES = ("next_obs", "terminated", "truncated", "done", "start", "episode", "step", "time")


@dataclass(frozen=True)
class Layout:
    """The columns that are read. A field of text has empty `categories` until all rows are seen."""

    roles: Roles
    ignored: tuple[str, ...]
    obs: tuple[Field, ...]
    next_obs: tuple[Field, ...]
    action: tuple[Field, ...]

    @property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(name for names in self.roles.values() for name in names))

    @property
    def action_size(self) -> int:
        return sum(field.size for field in self.action)

    @property
    def row_bytes(self) -> int:
        """Roughly what a row takes in memory."""
        return 4 * sum(field.size for field in self.obs + self.next_obs + self.action) + 40


def infer_layout(
    tables: Sequence[pa.Table], options: DataOptions, declared: Declared, file: str
) -> Layout:
    """`tables` are the first of the log, and `file` holds the very first."""
    names = tables[0].column_names
    chosen = {**options.columns, **dict.fromkeys(_EPISODE_ROLES if options.one_step else (), ())}
    roles = assign_roles(names, chosen, dict(declared.columns), file)
    if "log_propensity" in roles and "propensity" in roles:
        del roles["log_propensity" if "propensity" in options.columns else "propensity"]
    categorical = matching(options.categorical, names, "--categorical", file)
    obs = _fields(tables, roles["obs"], categorical, file)
    action = _fields(tables, roles["action"], (), file)
    if len(action) > 1 and (text := [field for field in action if field.categories is not None]):
        raise InputError(
            f"{file}: the action has several columns, and {printable(text[0].name)} holds text. "
            "Name the one action column, or the numeric ones, with --column action=NAME."
        )
    next_obs: tuple[Field, ...] = ()
    if "next_obs" in roles:
        if len(roles["next_obs"]) != len(roles["obs"]):
            raise InputError(
                f"{file}: the next observation ({listing(roles['next_obs'])}) needs one column for "
                f"each column of the observation ({listing(roles['obs'])})."
            )
        partner = dict(zip(roles["obs"], roles["next_obs"], strict=True))
        next_obs = tuple(replace(field, column=partner[field.column]) for field in obs)
    used = {name for columns in roles.values() for name in columns}
    return Layout(roles, tuple(name for name in names if name not in used), obs, next_obs, action)


def find_column(table: pa.Table, name: str) -> int | None:
    """The position of a column, which later files may spell in another case."""
    if exact := table.schema.get_all_field_indices(name):
        return exact[0]
    names = [plain(other) for other in table.column_names]
    return names.index(plain(name)) if plain(name) in names else None


def _fields(
    tables: Sequence[pa.Table], columns: Sequence[str], categorical: Sequence[str], file: str
) -> tuple[Field, ...]:
    fields = []
    for name in columns:
        holders = [(table, at) for table in tables if (at := find_column(table, name)) is not None]
        table, at = max(holders, key=lambda pair: len(pair[0]) - pair[0][pair[1]].null_count)
        try:
            for keys, array in cells.leaves(cells.unwrapped(table[at])):
                shape = cells.cell_shape(array)
                if not keys:
                    shape = _tensor_shape(table.field(at), shape)
                if 0 in shape or len(shape) > limits.NESTING:
                    raise ValueError(f"its cells have the shape {shape}")
                is_text = not shape and (name in categorical or cells.holds_categories(array))
                is_boolean = not is_text and cells.holds_truths(array)
                fields.append(Field(name, shape, keys, () if is_text else None, is_boolean))
        except ValueError as error:
            raise InputError(f"{file}: column {printable(name)} cannot be used: {error}.") from None
    width = sum(field.size for field in fields)
    if not 0 < width <= limits.ROW_WIDTH:
        raise InputError(
            f"{file}: {listing(columns)} holds {width:,} numbers a row; "
            f"it must hold from 1 to {limits.ROW_WIDTH:,}."
        )
    return tuple(fields)


def _tensor_shape(field: pa.Field, flat: tuple[int, ...]) -> tuple[int, ...]:
    """Ray and Arrow store a tensor as a flat list, and its shape beside the type."""
    stated: Any = getattr(field.type, "shape", None)
    if stated is None:
        with suppress(KeyError, TypeError, ValueError):
            stated = json.loads(field.metadata[b"ARROW:extension:metadata"])
    with suppress(TypeError):
        if prod(stated) == prod(flat):
            return tuple(map(int, stated))
    return flat
