"""Turning a reader's tables into uniform rows, and checking every cell on the way."""

from collections.abc import Callable
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from offbeat.datasets import cells, limits, rows
from offbeat.datasets.layout import Layout, find_column
from offbeat.datasets.rows import Fault, has, to_arrow
from offbeat.errors import InputError, listing, printable
from offbeat.policy.observations import category_text
from offbeat.spaces import Field

FAULTS_SHOWN = 10
_FLAG_BITS = {
    "terminated": rows.TERMINATED,
    "truncated": rows.TRUNCATED,
    "done": rows.DONE,
    "start": rows.START,
}
_LARGEST_EXACT_INTEGER = 2**53


class Decoder:
    """Decodes a run of consecutive tables, and remembers what only the whole log can settle."""

    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self.rows = 0
        self.bad_rows = 0
        self.faults: list[Fault] = []  # the first few, with rows counted within the run
        self.vocabularies: dict[tuple[str, int], dict[str, int]] = {}  # (role, field) -> codes
        self.sound_codes: dict[tuple[str, int], set[int]] = {}  # those seen outside bad rows
        self.action_values: set[float] = set()  # stops growing once too many to be labels
        self.actions_written_whole = True

    def decode(self, table: pa.Table, file: str) -> pa.Table:
        layout, source = self.layout, _Cells(table, file)
        layout.refuse_late_roles(table, file)
        action, no_action = self._fields(source, "action", layout.action, optional=True)
        source.acted = ~no_action
        flags = _flags(source, layout) | no_action * np.uint8(rows.NO_ACTION)
        columns = {"obs": self._fields(source, "obs", layout.obs)[0], "action": action}
        if layout.next_obs:
            columns["next_obs"], lacking = self._fields(source, "obs", layout.next_obs, True)
            flags |= lacking * np.uint8(rows.NO_NEXT_OBS)
        columns |= _measures(source, layout, action)
        arrays = {name: to_arrow(values) for name, values in columns.items()}
        if "episode" in layout.roles:
            arrays |= _episode_ids(source, layout.roles["episode"])
        self._note_actions(source, action)
        for key, codes in source.codes:
            sound = np.unique(codes[np.isfinite(codes) & ~source.bad]).astype(int)
            self.sound_codes.setdefault(key, set()).update(sound.tolist())
        arrays["flags"] = pa.array(flags | source.bad * np.uint8(rows.BAD))

        found = sorted(Fault(self.rows + row, *rest) for row, *rest in source.faults)
        self.faults = (self.faults + found)[:FAULTS_SHOWN]
        self.bad_rows += int(source.bad.sum())
        self.rows += len(table)
        return pa.table(arrays)

    def words(self, role: str, index: int) -> set[str]:
        """A field's categories, without those that only bad rows hold."""
        sound = self.sound_codes[role, index]
        return {word for word, code in self.vocabularies[role, index].items() if code in sound}

    def _fields(
        self, source: "_Cells", role: str, fields: tuple[Field, ...], optional: bool = False
    ) -> tuple[np.ndarray, np.ndarray]:
        """The fields side by side, and the rows that leave all of them out, if they may."""
        arrays = source.leaves(fields)
        for index, field in enumerate(fields):
            if field.categories is not None:
                arrays[index] = cells.texts(arrays[index])
            elif field.boolean:
                arrays[index] = cells.truths_as_numbers(arrays[index])
        lacking = np.logical_and.reduce([cells.absent(array) for array in arrays]) & optional
        # A lone action may turn out to be a label, which float32 could round.
        dtype = np.float64 if role == "action" and self.layout.action_size == 1 else np.float32
        parts = []
        for index, (field, array) in enumerate(zip(fields, arrays, strict=True)):
            if field.categories is None:
                values = cells.numbers(array, field.size, dtype)
            else:
                values = self._codes((role, index), field, array, source.file).astype(dtype)
                source.codes.append(((role, index), values[:, 0]))
            parts.append(source.finite(values, field.name, array, excused=lacking))
        return parts[0] if len(parts) == 1 else np.hstack(parts), lacking

    def _codes(self, key: tuple[str, int], field: Field, texts: pa.Array, file: str) -> np.ndarray:
        vocabulary, encoded = self.vocabularies.setdefault(key, {}), texts.dictionary_encode()
        codes = []
        for word in encoded.dictionary:
            codes.append(vocabulary.setdefault(category_text(word.as_py()), len(vocabulary)))
            if len(vocabulary) > limits.CATEGORIES:
                raise too_many_categories(field, file)
        return cells.numbers(pa.array(codes, pa.int32()).take(encoded.indices))

    def _note_actions(self, source: "_Cells", action: np.ndarray) -> None:
        fields = self.layout.action
        if fields[0].categories is not None or not source.acted.any():
            return
        arrays = source.leaves(fields)
        if self.actions_written_whole:
            self.actions_written_whole = all(map(cells.holds_whole_numbers, arrays))
        if self.layout.action_size == 1 and self.actions_written_whole:
            too_large = np.abs(action[:, 0]) >= _LARGEST_EXACT_INTEGER
            cause = "an integer this large cannot be an action; store such labels as words"
            source.reject(too_large, fields[0].name, cause)
        if self.layout.action_size == 1 and len(self.action_values) <= limits.CATEGORIES:
            values = np.unique(action[source.acted & ~source.bad])
            self.action_values.update(values[: limits.CATEGORIES + 1].tolist())


def too_many_categories(field: Field, where: str) -> InputError:
    return InputError(
        f"{where}: column {printable(field.name)} has more than {limits.CATEGORIES:,} different "
        "texts, the limit for categories. Leave it out with --column."
    )


class _Cells:
    """One table's columns, and the faults found in them so far."""

    def __init__(self, table: pa.Table, file: str) -> None:
        self.table, self.file = table, file
        self.acted = np.ones(len(table), bool)
        self.bad = np.zeros(len(table), bool)
        self.faults: list[tuple[int, str, str]] = []
        self.codes: list[tuple[tuple[str, int], np.ndarray]] = []  # of each field of categories

    def column(self, name: str) -> pa.Array:
        position = find_column(self.table, name)
        if position is None:
            raise InputError(
                f"{self.file}: the column {printable(name)} is missing, "
                "although the log's first rows have it."
            )
        return cells.unwrapped(self.table[position])

    def leaves(self, fields: tuple[Field, ...]) -> list[pa.Array]:
        found = {
            (name, keys): array
            for name in dict.fromkeys(field.column for field in fields)
            for keys, array in cells.leaves(self.column(name))
        }
        arrays = [found.pop((f.column, f.keys), pa.nulls(len(self.table))) for f in fields]
        for (name, keys), array in found.items():
            cause = f"the key {listing(keys)} is not in" if keys else "the cell is no map, unlike"
            self.reject(~cells.absent(array), name, f"{cause} the log's first rows")
        return arrays

    def finite(
        self, values: np.ndarray, name: str, array: pa.Array, excused: np.ndarray
    ) -> np.ndarray:
        """`values` with zeros where a cell was bad, which is noted unless the row is excused."""
        with np.errstate(over="ignore"):
            finite = np.isfinite(values.astype(np.float32, copy=False))
        if finite.all():
            return values
        self.reject(
            ~finite.all(axis=1) & ~excused,
            name,
            lambda row: cells.fault(array[row : row + 1], values.shape[1]),
        )
        return np.where(finite, values, 0)

    def scalar(self, name: str, truths: bool = False) -> np.ndarray:
        """A column of numbers that only a state-only row may leave empty."""
        array = self.column(name)
        if truths or cells.holds_truths(array):
            array = cells.truths_as_numbers(array)
        return self.finite(cells.numbers(array), name, array, excused=~self.acted)[:, 0]

    def reject(self, where: np.ndarray, name: str, cause: str | Callable[[int], str]) -> None:
        for row in np.flatnonzero(where & ~self.bad)[:FAULTS_SHOWN].tolist():
            self.faults.append((row, name, cause if isinstance(cause, str) else cause(row)))
        self.bad |= where


def _flags(source: _Cells, layout: Layout) -> np.ndarray:
    flags = np.zeros(len(source.table), np.uint8)
    for role, bit in _FLAG_BITS.items():
        for name in layout.roles.get(role, ()):
            values = source.scalar(name, truths=True)
            source.reject((values != 0) & (values != 1), name, partial(_not_a_flag, values))
            flags |= (values == 1) * np.uint8(bit)
    # Beside a column for one kind of end, `done` is no longer bare: it adds the other kind.
    if "terminated" in layout.roles or "truncated" in layout.roles:
        other = rows.TRUNCATED if "terminated" in layout.roles else rows.TERMINATED
        flags[has(flags, rows.DONE) & ~has(flags, rows.TERMINATED | rows.TRUNCATED)] |= other
    return flags


def _not_a_flag(values: np.ndarray, row: int) -> str:
    return f"{values[row]:g} is neither true nor false"


def _measures(source: _Cells, layout: Layout, action: np.ndarray) -> dict[str, np.ndarray]:
    """The columns that hold one number a row."""
    names = {role: columns[0] for role, columns in layout.roles.items()}
    found = {"reward": np.zeros(len(source.table))}
    if "reward" in names:
        found["reward"] = source.scalar(names["reward"])
    if "weight" in names:
        found["weight"] = source.scalar(names["weight"]).astype(np.float32)
        source.reject(found["weight"] < 0, names["weight"], "a weight cannot be negative")
    if name := names.get("step") or names.get("time"):
        array = source.column(name)
        order = cells.instants(array)
        source.reject(~np.isfinite(order) & source.acted, name, partial(_not_an_instant, array))
        found["order"] = np.where(np.isfinite(order), order, np.inf)  # unnumbered rows go last
    # Training does not need propensities, so an unreadable one is kept as NaN and warned of.
    if "log_propensity" in names:
        found["log_propensity"] = _of_action(source.column(names["log_propensity"]), action)
    elif "propensity" in names:
        with np.errstate(divide="ignore", invalid="ignore"):
            found["log_propensity"] = np.log(_of_action(source.column(names["propensity"]), action))
    return found


def _not_an_instant(array: pa.Array, row: int) -> str:
    if cells.is_text(array) and array[row].is_valid:
        cell = printable(repr(array[row].as_py()))
        return f"{cell} is not a number or an ISO 8601 time, such as 2024-01-31 09:30"
    return cells.fault(array[row : row + 1], 1)


def _of_action(array: pa.Array, action: np.ndarray) -> np.ndarray:
    """The cell's number or, where it lists one for every action, that of the action taken."""
    size = int(np.prod(cells.cell_shape(array))) or 1
    values = cells.numbers(array, size)
    if size == 1:
        return values[:, 0]
    taken = action[:, 0]
    listed = np.isin(taken, np.arange(size)) & (action.shape[1] == 1)
    picked = values[np.arange(len(values)), np.where(listed, taken, 0).astype(int)]
    return np.where(listed, picked, np.nan)


def _episode_ids(source: _Cells, names: tuple[str, ...]) -> dict[str, pa.Array]:
    parts = []
    for name in names:
        try:
            parts.append(cells.texts(source.column(name)))
        except pa.ArrowException:
            raise InputError(f"{source.file}: {printable(name)} cannot be an episode id.") from None
        source.reject(cells.absent(parts[-1]), name, "the cell is empty (null or NaN)")
    ids = pc.binary_join_element_wise(*parts, "|", null_handling="replace")
    encoded = ids.dictionary_encode()
    keys = rows.hashed(encoded.dictionary.to_numpy(zero_copy_only=False))
    return {"episode_id": ids, "key": pa.array(keys[encoded.indices.to_numpy()])}
