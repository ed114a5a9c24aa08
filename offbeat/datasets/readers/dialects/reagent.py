"""ReAgent's logs, before its timeline step and after it, as JSON, Parquet or Arrow."""

from abc import abstractmethod
from collections.abc import Collection, Container, Iterator
from typing import Any, Literal

import pyarrow as pa

from offbeat.datasets.readers.base import Declared, Part, Reader, SourceFile, decoding
from offbeat.datasets.readers.binary.arrow import ArrowReader
from offbeat.datasets.readers.binary.parquet import ParquetReader, open_parquet
from offbeat.datasets.readers.dialects import reagent_columns
from offbeat.datasets.readers.dialects.reagent_columns import MASKS, adapted
from offbeat.datasets.readers.textual.json import json_tables
from offbeat.datasets.readers.textual.json_rows import first_row
from offbeat.datasets.readers.textual.text import Text, TextReader
from offbeat.errors import InputError

_ROLES = {
    "obs": ("state_features",),
    "action": ("action",),
    "reward": ("reward",),
    "next_obs": ("next_state_features",),
    "done": ("done",),
    "episode": ("mdp_id",),
    "step": ("sequence_number",),
    "propensity": ("action_probability", "propensity"),
}
_MARKS = {"mdp_id", "sequence_number", "state_features"}
_OWN_END_FLAGS = {"done", "dones", "terminal", "terminated", "truncated"}
_PARAMETRIC = "ReAgent's parametric actions (a choice among maps of features) are not supported"


class ReAgentReader(TextReader):
    name = "ReAgent JSON"
    sparse = True

    def recognises_text(self, text: Text) -> bool:
        return _is_reagent(first_row(text))

    def read_text(self, text: Text, columns: Container[str] | None) -> Iterator[pa.Table]:
        return adapted(json_tables(text), columns, text.name, text.hints.rules)

    def declared(self, file: SourceFile) -> Declared:
        return _declared(self.first_table(file), file)


class _TableReader(Reader):
    """The same dialect over another format's reader."""

    sparse = True
    storage: Reader

    @abstractmethod
    def names(self, file: SourceFile) -> Collection[str]: ...

    def recognises(self, file: SourceFile, head: bytes) -> bool:
        if file.hints.rules == 1 or not self.storage.recognises(file, head):
            return False
        with decoding(file.name, self.storage.name):
            return _is_reagent(self.names(file))

    def parts(self, file: SourceFile) -> list[Part]:
        return self.storage.parts(file)

    def read(self, part: Part, columns: Container[str] | None = None) -> Iterator[pa.Table]:
        with decoding(part.file.name, self.name):
            yield from adapted(self.storage.read(part), columns, part.file.name)

    def declared(self, file: SourceFile) -> Declared:
        tables = (table for part in self.parts(file) for table in self.read(part))
        return _declared(next(filter(len, tables), pa.table({})), file)


class _ParquetReader(_TableReader):
    name, storage = "ReAgent Parquet", ParquetReader()

    def names(self, file: SourceFile) -> Collection[str]:
        with file.open() as source:
            return open_parquet(source).schema_arrow.names


class _ArrowReader(_TableReader):
    name, storage = "ReAgent Arrow", ArrowReader()

    def names(self, file: SourceFile) -> Collection[str]:
        with file.open() as source:
            opened = pa.ipc.open_file if source.read_at(5, 0) == b"ARROW" else pa.ipc.open_stream
            source.seek(0)
            return opened(source).schema.names


def _is_reagent(names: Collection[str]) -> bool:
    # A log that has end flags of its own is a plain table that borrows the names.
    return _MARKS.issubset(names) and _OWN_END_FLAGS.isdisjoint(names)


def _declared(table: pa.Table, file: SourceFile) -> Declared:
    filled = {name for name in table.column_names if table[name].null_count < len(table)}
    roles = {role: (name,) for role, names in _ROLES.items() for name in names if name in filled}
    if filled >= {"possible_actions", "possible_next_actions"} and _has_masks(table):
        roles |= {"mask": ("possible_actions",), "next_mask": ("possible_next_actions",)}
    elif MASKS["possible_actions"] in filled and reagent_columns.restricts(table):
        masks = zip(("mask", "next_mask"), MASKS.values(), strict=True)
        roles |= {role: (name,) for role, name in masks if name in filled}
    is_continuous = "action" in filled and pa.types.is_struct(table["action"].type)
    space: Literal["continuous"] | None = "continuous" if is_continuous else None
    if file.hints.rules == 1 or not filled:
        return Declared(roles, action_space=space, layout="ReAgent")

    # The timeline step copies a last row's empty list of actions to the row before it.
    options: dict[str, Any] = {"end_flags": "last"}
    notes = []
    if "next_state_features" not in table.column_names:
        options["episode_end"] = "terminated"
        notes.append("Each episode's last row is terminal, as ReAgent's timeline step takes it.")
    if _share_lacking_keys(table["state_features"]):
        options["on_missing"] = "fill"
        notes.append("Features that a row lacks are filled in, and marked as absent.")
    if "propensity" not in roles and set(_ROLES["propensity"]) & set(table.column_names):
        options["columns"] = {"propensity": ()}  # the column is required, and often left empty
    warnings = _parametric_warnings(table, file) if is_continuous else ()
    return Declared(roles, None, space, None, "ReAgent", options, tuple(notes), warnings)


def _parametric_warnings(table: pa.Table, file: SourceFile) -> tuple[str, ...]:
    possible = table["possible_actions"] if "possible_actions" in table.column_names else None
    are_listed = possible is not None and bool(len(reagent_columns.listed(possible)))
    if _share_lacking_keys(table["action"]) > (0 if are_listed else 0.5):
        raise InputError(
            f"{file.name}: the actions have different keys, and {_PARAMETRIC}. Log each action's "
            "name instead, or the same continuous values on every row."
        )
    if not are_listed:
        return ()
    return (
        f"{file.name}: {_PARAMETRIC}. The actions are taken as continuous, so a policy may choose "
        "one that possible_actions does not list. To avoid that, log each action's name, and pass "
        "--column action=NAME --action-space discrete.",
    )


def _share_lacking_keys(maps: pa.ChunkedArray) -> float:
    if not pa.types.is_struct(maps.type) or not maps.type.num_fields:
        return 0
    whole = pa.table(maps.flatten(), maps.type.names).drop_null()
    return 1 - len(whole) / given if (given := len(maps) - maps.null_count) else 0


def _has_masks(table: pa.Table) -> bool:
    """Whether `possible_actions` holds a 0 or 1 for each action, not the actions themselves."""
    actions, possible = table["action"], table["possible_actions"]
    if not all(pa.types.is_integer(c.type) for c in (actions, reagent_columns.listed(possible))):
        return False
    return all(
        action is None or (mask and set(mask) <= {0, 1} and mask[action : action + 1] == [1])
        for action, mask in zip(actions.to_pylist(), possible.to_pylist(), strict=True)
    )


TABLE_READERS = (_ParquetReader(), _ArrowReader())
