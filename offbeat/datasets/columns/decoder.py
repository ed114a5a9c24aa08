"""Turning a reader's tables into uniform rows, and checking every cell on the way."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from offbeat.core.spaces import Field
from offbeat.datasets import limits
from offbeat.datasets.columns import cells, ragged, rows
from offbeat.datasets.columns.keeping import KEPT, kept_values
from offbeat.datasets.columns.layout import CHANCE_ROLES, ColumnLayout, find_column
from offbeat.datasets.columns.mixing import ChoiceWatch
from offbeat.datasets.columns.offering import OfferDecoder, listed_for_chosen
from offbeat.datasets.columns.rows import FAULTS_SHOWN, CheckedTable, Fault, Flags, has, to_arrow
from offbeat.datasets.columns.shifts import shifted_roles
from offbeat.datasets.columns.watching import Watch
from offbeat.errors import InputError, printable
from offbeat.policy.observations import category_text

_FLAG_BITS = {
    "terminated": rows.TERMINATED,
    "truncated": rows.TRUNCATED,
    "done": rows.DONE,
    "start": rows.START,
}


class Decoder:
    """Decodes a run of consecutive tables, and remembers what only the whole log can settle."""

    def __init__(self, layout: ColumnLayout) -> None:
        self.layout = layout
        self.rows = 0
        self.bad_rows = 0
        self.faults: list[Fault] = []  # the first few, with rows counted within the run
        self.vocabularies: dict[tuple[str, int], dict[str, int]] = {}  # (role, field) -> codes
        self.sound_codes: dict[tuple[str, int], set[int]] = {}  # those seen outside bad rows
        # One set for each number of the action. Each stops growing once too large to be labels.
        self.action_values: list[set[float]] = [set() for _ in range(_labelled_entries(layout))]
        self.actions_written_whole = True
        self.watch, self.choices = Watch(), ChoiceWatch()
        self.offers = OfferDecoder(layout.candidates) if layout.candidates else None

    def decode(self, table: pa.Table, file: str, kept: np.ndarray | None = None) -> pa.Table:
        """`kept` marks the rows that --where keeps."""
        layout, source = self.layout, CheckedTable(table, file, self.layout.fields)
        self.watch.late_roles |= layout.refuse_late_roles(table, file)
        source.take_verdicts(table, kept)
        action, flags = self._actions_and_flags(source)
        offers, of_action = None, partial(_of_action, action=action)
        if self.offers:
            offers, places = self.offers.decode(source, layout.action[0].column)
            action, of_action = places, partial(listed_for_chosen, offers=offers, places=places)
        columns = {"obs": self._fields(source, "obs", layout.obs)[0], "action": action}
        if layout.pixels:
            columns["pixels"] = self._pixels(source, layout.pixels)[0]
        if "next_obs" in layout.roles:
            columns["next_obs"], lacking = self._fields(source, "obs", layout.next_obs, True)
            if layout.pixels:
                columns["next_pixels"], blank = self._pixels(source, layout.next_pixels, True)
                lacking = blank | (lacking & bool(layout.obs))
            flags |= lacking * Flags(rows.NO_NEXT_OBS)
        words = self.vocabularies.get(("action", 0))
        columns |= _masks(source, layout, action, words) | _measures(source, layout, of_action)
        if "reward" in shifted_roles(layout):
            flags |= cells.absent(source.column(layout.roles["reward"][0])) * Flags(
                rows.BLANK_REWARD
            )
        ids = _episode_ids(source, layout.roles["episode"]) if "episode" in layout.roles else {}
        if layout.side.group:
            columns["group"] = _hashes(_ids(source, layout.side.group, "a group", source.acted))
        for entry, names in layout.side.other_groups.items():
            columns[KEPT + entry] = _hashes(_ids(source, names, "a group", False))
        flags |= source.bad * Flags(rows.BAD) | source.unread * Flags(rows.LEFT_OUT)
        keys = ids["key"].to_numpy() if ids else None
        self.watch.see(layout, columns, flags, keys, self._zero_obs())

        sound = ~has(flags, rows.BAD | rows.LEFT_OUT)
        source.acted &= sound
        if self.offers and offers is not None:
            self.offers.note_sound(offers, sound)
        else:
            self._note_actions(source, action)
        flags |= source.bad * Flags(rows.BAD)
        for key, codes in source.codes:
            counted = source.acted if key[0] == "action" else sound
            seen = np.unique(codes[np.isfinite(codes) & counted & ~source.bad]).astype(int)
            self.sound_codes.setdefault(key, set()).update(seen.tolist())

        found = sorted(Fault(self.rows + row, *rest) for row, *rest in source.faults)
        self.faults = (self.faults + found)[:FAULTS_SHOWN]
        self.bad_rows += int(source.bad.sum())
        self.rows += len(table)
        arrays = {name: to_arrow(values) for name, values in columns.items()}
        if offers is not None:
            arrays[ragged.COLUMN] = ragged.offers_to_arrow(offers)
        return pa.table(arrays | ids | {"flags": pa.array(flags)} | kept_values(table, layout.side))

    def _zero_obs(self) -> np.ndarray:
        """The decoded observation of a row whose cells are all 0."""
        codes = [
            0 if field.categories is None else self.vocabularies["obs", index].get("0", -1)
            for index, field in enumerate(self.layout.obs)
        ]
        return np.repeat(codes or [0], [field.size for field in self.layout.obs] or [1])

    def _actions_and_flags(self, source: CheckedTable) -> tuple[np.ndarray, np.ndarray]:
        layout, unread = self.layout, source.unread
        is_final = np.zeros(len(unread), bool)
        if layout.options.last_row == "observation":
            is_final = has(
                _flags(source, layout), rows.DONE if "done" in layout.roles else rows.ENDED
            )
            source.unread = unread | is_final
        if layout.candidates:  # what the cell stands for is known once the lists are read
            no_action = cells.absent(cells.texts(source.column(layout.action[0].column)))
            action = np.zeros(len(unread))
        else:
            action, no_action = self._fields(source, "action", layout.action, optional=True)
        source.unread, no_action = unread, no_action | is_final
        source.acted = ~no_action
        shift = shifted_roles(layout).get("action", 0)
        # A row that is to get a later row's action is not yet known to be a final observation.
        bits = rows.NO_ACTION * (shift <= 0) | rows.BLANK_ACTION * (shift != 0)
        flags = _flags(source, layout) | no_action * Flags(bits)
        # Beside a column for one kind of end, `done` is no longer bare: it adds the other kind.
        if "terminated" in layout.roles or "truncated" in layout.roles:
            bare = has(flags, rows.DONE) & ~has(flags, rows.TERMINATED | rows.TRUNCATED)
            flags[bare] |= rows.TRUNCATED if "terminated" in layout.roles else rows.TERMINATED
            self.watch.bare_ends += int(np.count_nonzero(bare & ~unread))
        return action, flags

    def words(self, role: str, index: int) -> set[str]:
        """A field's categories, without those that only bad rows hold."""
        sound = self.sound_codes[role, index]
        return {word for word, code in self.vocabularies[role, index].items() if code in sound}

    def _fields(
        self, source: CheckedTable, role: str, fields: tuple[Field, ...], optional: bool = False
    ) -> tuple[np.ndarray, np.ndarray]:
        """The fields side by side, and the rows that leave all of them out, if they may."""
        if not fields:  # all of the observation is images, and Parquet has no empty lists
            return np.zeros((len(source.table), 1), np.float32), np.zeros(len(source.table), bool)
        arrays = source.leaves(fields)
        options, is_obs = self.layout.options, role == "obs"
        fills = is_obs and options.fills
        for index, field in enumerate(fields):
            if field.categories is not None:
                arrays[index] = cells.texts(arrays[index])
            elif fills:
                arrays[index] = cells.without_missing_words(arrays[index])
            is_untyped = field.name in self.layout.unfilled and field.categories is None
            if is_untyped and cells.holds_categories(cells.without_missing_words(arrays[index])):
                self.watch.late_texts.add(field.name)
            if field.boolean:
                arrays[index] = cells.truths_as_numbers(arrays[index])
        lacking = np.zeros(len(source.table), bool)
        if optional and all(array.null_count for array in arrays):
            lacking = np.logical_and.reduce([cells.absent(array) for array in arrays])
        # An action may turn out to be a label, which float32 could round.
        may_be_label = role == "action" and (self.action_values or self.layout.possible_choices)
        dtype = np.float64 if may_be_label else np.float32
        parts = []
        for index, (field, array) in enumerate(zip(fields, arrays, strict=True)):
            if field.categories is None:
                values = cells.numbers(array, field.size, dtype)
            else:
                words = array.fill_null("") if is_obs and options.rules > 1 else array
                if (unused := lacking | source.unread).any():
                    words = pc.if_else(unused, None, words)
                values = self._codes((role, index), field, words, source.file).astype(dtype)
                source.codes.append(((role, index), values[:, 0]))
            if fills and field.categories is None and (gaps := np.isnan(values)).any():
                gaps &= (cells.only_lacks_values(array, values) & ~lacking)[:, None]
                known = source.finite(np.where(gaps, 0, values), field.name, array, excused=lacking)
                parts.append(np.where(gaps, values, known))
            else:
                parts.append(source.finite(values, field.name, array, excused=lacking))
        return parts[0] if len(parts) == 1 else np.hstack(parts), lacking

    def _pixels(
        self, source: CheckedTable, images: tuple[Field, ...], optional: bool = False
    ) -> tuple[np.ndarray, np.ndarray]:
        values, lacking = self._fields(source, "pixels", images, optional)
        pixels = values.clip(0, 255).astype(np.uint8)
        cause = "a pixel is no whole number from 0 to 255, unlike in the log's first rows"
        source.reject((pixels != values).any(axis=1), images[0].name, cause)
        return pixels, lacking

    def _codes(self, key: tuple[str, int], field: Field, texts: pa.Array, file: str) -> np.ndarray:
        vocabulary, encoded = self.vocabularies.setdefault(key, {}), texts.dictionary_encode()
        codes = []
        for word in encoded.dictionary:
            codes.append(vocabulary.setdefault(category_text(word.as_py()), len(vocabulary)))
            if len(vocabulary) > limits.CATEGORIES:
                raise too_many_categories(field, file)
        return cells.numbers(pa.array(codes, pa.int32()).take(encoded.indices))

    def _note_actions(self, source: CheckedTable, action: np.ndarray) -> None:
        fields = self.layout.action
        if self.layout.possible_choices:
            self.choices.see(source, fields, self.layout.possible_choices, action)
        numeric = tuple(field for field in fields if field.categories is None)
        if not numeric or not source.acted.any():
            return
        if self.actions_written_whole:
            taken = source.leaves(numeric)
            if source.unread.any():
                taken = [array.filter(~source.unread) for array in taken]
            self.actions_written_whole = all(map(cells.holds_whole_numbers, taken))
        if self.action_values and self.actions_written_whole:
            too_large = (np.abs(action) >= limits.EXACT_INTEGER).any(axis=1)
            cause = "an integer this large cannot be an action; store such labels as words"
            source.reject(too_large, fields[0].name, cause)
        for entry, seen in enumerate(self.action_values):
            if len(seen) <= limits.CATEGORIES:
                values = np.unique(action[source.acted & ~source.bad, entry])
                seen.update(values[: limits.CATEGORIES + 1].tolist())


def _labelled_entries(layout: ColumnLayout) -> int:
    size = layout.action_size
    return size if size == 1 or (layout.may_be_choices and size <= limits.CHOICES) else 0


def too_many_categories(field: Field, where: str) -> InputError:
    return InputError(
        f"{where}: column {printable(field.name)} has more than {limits.CATEGORIES:,} different "
        "texts, the limit for categories. Leave it out with --column."
    )


def _flags(source: CheckedTable, layout: ColumnLayout) -> np.ndarray:
    flags = np.zeros(len(source.table), Flags)
    for role, bit in _FLAG_BITS.items():
        for name in layout.roles.get(role, ()):
            values = source.scalar(name, truths=True)
            source.reject((values != 0) & (values != 1), name, partial(_not_a_flag, values))
            flags |= (values == 1) * Flags(bit)
    return flags


def _not_a_flag(values: np.ndarray, row: int) -> str:
    return f"{values[row]:g} is neither true nor false"


def _masks(
    source: CheckedTable, layout: ColumnLayout, action: np.ndarray, words: dict[Any, int] | None
) -> dict[str, np.ndarray]:
    """A state with no mask, or one that allows nothing, is never bootstrapped from."""
    found, labels = {}, layout.mask_labels or range(layout.mask_size)
    codes = np.array([words.get(label, -1) for label in labels] if words is not None else labels)
    for role, fields in (("mask", layout.mask), ("next_mask", layout.next_mask)):
        if not fields:
            continue
        parts = []
        for field, array in zip(fields, source.leaves(fields), strict=True):
            values = cells.numbers(cells.truths_as_numbers(array), field.size)
            unsaid = ~source.acted if role == "mask" else cells.blank(array)
            if layout.mask_labels:  # a key that is left out allows nothing
                unsaid |= cells.absent(array)
            parts.append(source.finite(values, field.name, array, excused=unsaid))
        values, name = np.hstack(parts), fields[0].name
        allowed = values == 1
        source.reject(((values != 0) & ~allowed).any(axis=1), name, "a mask holds only 0 and 1")
        if role == "mask" and not {"action", "mask"} & shifted_roles(layout).keys():
            forbidden = source.acted & ~(allowed & (action == codes)).any(1)
            source.reject(forbidden, name, partial(_forbids, action[:, 0], list(words or ())))
        found[role] = allowed
    return found


def _forbids(action: np.ndarray, words: list[str], row: int) -> str:
    label = printable(words[int(action[row])]) if words else f"{action[row]:g}"
    return f"it forbids the action {label}"


def _measures(
    source: CheckedTable, layout: ColumnLayout, of_action: Callable[[pa.Array], np.ndarray]
) -> dict[str, np.ndarray]:
    """The columns that hold one number a row."""
    names = {role: columns[0] for role, columns in layout.roles.items()}
    found = {"reward": np.zeros(len(source.table))}
    if "reward" in names:
        acted = source.acted
        if "reward" in shifted_roles(layout):
            source.acted = acted & ~cells.absent(source.column(names["reward"]))
        found["reward"], source.acted = source.scalar(names["reward"]), acted
    if "weight" in names:
        found["weight"] = source.scalar(names["weight"]).astype(np.float32)
        source.reject(found["weight"] < 0, names["weight"], "a weight cannot be negative")
    ordering = {"order": names.get("step") or names.get("time")}
    if layout.options.max_gap:
        ordering["time"] = names.get("time")
    parsed: dict[str, np.ndarray] = {}
    for column, name in ordering.items():
        if name and name not in parsed:
            array = source.column(name)
            order = cells.instants(array)
            source.reject(~np.isfinite(order) & source.acted, name, partial(_not_an_instant, array))
            parsed[name] = np.where(np.isfinite(order), order, np.inf)  # unnumbered rows go last
        if name:
            found[column] = parsed[name]
    # Training does not need propensities, so an unreadable one is kept as NaN and warned of.
    if any(find_column(source.table, names[role]) is None for role in CHANCE_ROLES & names.keys()):
        found["log_propensity"] = np.full(len(source.table), np.nan)
    elif "log_propensity" in names:
        found["log_propensity"] = of_action(source.column(names["log_propensity"]))
    elif "propensity" in names:
        with np.errstate(divide="ignore", invalid="ignore"):
            found["log_propensity"] = np.log(of_action(source.column(names["propensity"])))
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


def _episode_ids(source: CheckedTable, names: tuple[str, ...]) -> dict[str, pa.Array]:
    ids = _ids(source, names, "an episode id", True)
    return {"episode_id": ids, "key": pa.array(_hashes(ids))}


def _ids(
    source: CheckedTable, names: tuple[str, ...], noun: str, needed: np.ndarray | bool
) -> pa.Array:
    parts = []
    for name in names:
        try:
            parts.append(cells.texts(source.column(name)))
        except pa.ArrowException:
            raise InputError(f"{source.file}: {printable(name)} cannot be {noun}.") from None
        source.reject(cells.absent(parts[-1]) & needed, name, cells.EMPTY)
    return pc.binary_join_element_wise(*parts, "|", null_handling="replace")


def _hashes(ids: pa.Array) -> np.ndarray:
    encoded = ids.dictionary_encode()
    keys = rows.hashed(encoded.dictionary.to_numpy(zero_copy_only=False))
    return keys[encoded.indices.to_numpy()]
