"""ReAgent's JSON logs, before its timeline step and after it."""

import json
from collections.abc import Container, Iterator
from contextlib import suppress
from functools import reduce
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from offbeat.datasets.readers.base import Declared, SourceFile
from offbeat.datasets.readers.textual.json import json_tables
from offbeat.datasets.readers.textual.json_columns import column_of
from offbeat.datasets.readers.textual.json_rows import first_row
from offbeat.datasets.readers.textual.text import Text, TextReader
from offbeat.datasets.roles import natural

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
_FEATURE_MAPS = ("state_features", "next_state_features", "action", "next_action")
_OWN_END_FLAGS = {"done", "dones", "terminal", "terminated", "truncated"}


class ReAgentReader(TextReader):
    name = "ReAgent JSON"
    sparse = True

    def recognises_text(self, text: Text) -> bool:
        keys = first_row(text).keys()
        # A log that has end flags of its own is plain JSON that borrows the names.
        return keys >= {"mdp_id", "sequence_number", "state_features"} and not keys & _OWN_END_FLAGS

    def read_text(self, text: Text, columns: Container[str] | None) -> Iterator[pa.Table]:
        has_next_action = False
        for table in json_tables(text):
            cells = dict(zip(table.column_names, table.columns, strict=True))
            has_next_action |= "next_action" in cells
            for name in ("action", "next_action") if has_next_action else ("action",):
                cells[name] = _null_if_empty(cells.get(name, pa.nulls(len(table))))
            for name in cells.keys() & _FEATURE_MAPS:
                cells[name] = _keys_in_order(cells[name])
            yield pa.table(cells | {"done": _done(cells)})

    def declared(self, file: SourceFile) -> Declared:
        table = self.first_table(file)
        filled = {name for name in table.column_names if table[name].null_count < len(table)}
        roles = {
            role: (name,) for role, names in _ROLES.items() for name in names if name in filled
        }
        if filled >= {"possible_actions", "possible_next_actions"} and _has_masks(table):
            roles |= {"mask": ("possible_actions",), "next_mask": ("possible_next_actions",)}
        is_continuous = "action" in filled and pa.types.is_struct(table["action"].type)
        return Declared(roles, action_space="continuous" if is_continuous else None)


def _done(cells: dict[str, Any]) -> Any:
    """True where there is no action, or nothing can follow it."""
    done = pc.is_null(cells["action"])
    ends = pc.is_null(cells["next_action"]) if "next_action" in cells else pa.scalar(False)
    possible = cells.get("possible_next_actions")
    is_continuous = pa.types.is_struct(cells["action"].type)  # these list no possible actions
    if possible is not None and pa.types.is_list(possible.type) and not is_continuous:
        # Names of actions are never falsy, and a mask of zeros allows nothing.
        nothing = [None if cell is None else not any(cell) for cell in possible.to_pylist()]
        ends = pc.coalesce(pa.array(nothing, pa.bool_()), ends)
    return pc.or_(done, ends)


def _has_masks(table: pa.Table) -> bool:
    """Whether `possible_actions` holds a 0 or 1 for each action, not the actions themselves."""
    possible = table["possible_actions"]
    if possible.type != pa.list_(pa.int64()) or table["action"].type != pa.int64():
        return False
    return all(
        action is None or (mask and set(mask) <= {0, 1} and mask[action : action + 1] == [1])
        for action, mask in zip(table["action"].to_pylist(), possible.to_pylist(), strict=True)
    )


def _null_if_empty(actions: Any) -> Any:
    if actions.type == pa.string():
        actions = _maps_restored(pc.if_else(pc.equal(actions, ""), None, actions))
    if not pa.types.is_struct(actions.type):
        return actions
    empty = reduce(pc.and_, map(pc.is_null, actions.flatten()), pa.repeat(True, len(actions)))
    return pc.if_else(empty, pa.scalar(None, actions.type), actions)


def _maps_restored(actions: Any) -> Any:
    """Action maps arrive as text when the final rows among them say `""`."""
    if pc.all(pc.starts_with(actions, "{")).as_py():
        with suppress(ValueError, RecursionError):  # then they are labels after all
            maps = [text and json.loads(text) for text in actions.to_pylist()]
            return pa.chunked_array([column_of(maps)])
    return actions


def _keys_in_order(maps: Any) -> Any:
    if not pa.types.is_struct(maps.type) or not maps.type.num_fields:
        return maps
    maps = maps.combine_chunks()
    keys = sorted(maps.type.names, key=natural)
    return pa.StructArray.from_arrays(list(map(maps.field, keys)), keys, mask=maps.is_null())
