"""Which decoded values each `--shift NAME=ROWS` moves."""

from offbeat.core.spaces import field_offsets
from offbeat.datasets.columns.layout import FLAG_ROLES, ColumnLayout
from offbeat.datasets.columns.rows import END_ROLES
from offbeat.datasets.roles import loosely_matching
from offbeat.errors import InputError, MissingColumn, listing, printable

_SHIFTED_WHOLE = ("action", "reward", "propensity", "log_propensity", "weight", "mask")


def shifted_columns(layout: ColumnLayout) -> dict[str, int]:
    """By how many rows each column is shifted. A role's name stands for its columns."""
    shifts: dict[str, int] = {}
    for pattern, rows in layout.options.shift.items():
        used = layout.columns
        names = [pattern] if pattern in used else loosely_matching(pattern, used)
        if not (names := names or list(layout.roles.get(pattern, ()))):
            raise MissingColumn(
                f"--shift {printable(pattern)}: no column of that name plays a role. Those that do "
                f"are {listing(used, 30)}. To shift what --derive reads, shift the derived column."
            )
        shifts |= dict.fromkeys(names, rows)
    return {name: rows for name, rows in shifts.items() if rows}


def shifted_roles(layout: ColumnLayout) -> dict[str, int]:
    """The same for the roles whose columns move as one."""
    shifts, found = shifted_columns(layout), {}
    for role in _SHIFTED_WHOLE if shifts else ():
        amounts = {shifts.get(name, 0) for name in layout.roles.get(role, ())}
        if len(amounts) > 1:
            raise InputError(f"--shift: the columns of the {role} must all be shifted alike.")
        found[role] = max(amounts, default=0)
    return {role: rows for role, rows in found.items() if rows}


def shifted_observations(layout: ColumnLayout) -> dict[tuple[str, int], list[int]]:
    """For "obs" or "pixels" and a number of rows, the positions that move by it."""
    shifts = shifted_columns(layout)
    positions: dict[tuple[str, int], list[int]] = {}
    for part, fields in (("obs", layout.obs), ("pixels", layout.pixels)):
        for field, offset in zip(fields, field_offsets(fields), strict=True):
            if rows := shifts.get(field.column):
                positions.setdefault((part, rows), []).extend(range(offset, offset + field.size))
    return positions


def check_shifts(layout: ColumnLayout) -> None:
    shifts, moved = shifted_columns(layout), shifted_roles(layout)
    if layout.candidates and (
        "action" in moved or {*layout.roles.get("candidates", ())} & {*shifts}
    ):
        raise InputError(
            "--shift: a choice stays on the row that lists its candidates, so neither can be "
            "shifted. Shift the observation and the reward the other way instead."
        )
    # An end flag on a final observation already counts for the step before it.
    ends_early = 1 in (moved.get("action"), moved.get("reward"))
    for role in (*FLAG_ROLES, "episode", "step", "time", "next_obs", "next_mask"):
        for name in set(layout.roles.get(role, ())) & shifts.keys():
            if not (role in END_ROLES and shifts[name] == 1 and ends_early):
                raise InputError(
                    f"--shift {printable(name)}: the {role} column cannot be shifted. "
                    "Shift the action, the reward or the observation instead."
                )
