"""ReAgent's columns as offbeat takes them, with the end flag and the masks that they imply."""

import json
from collections.abc import Container, Iterable, Iterator
from contextlib import suppress
from functools import reduce
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from offbeat.datasets.readers.base import WARNING_MARK
from offbeat.datasets.readers.tensors import is_list, struct
from offbeat.datasets.readers.textual.json_columns import column_of
from offbeat.datasets.roles import natural

MASKS = {"possible_actions": "allowed_actions", "possible_next_actions": "next_allowed_actions"}
_FEATURE_MAPS = ("state_features", "next_state_features", "action", "next_action")
_MOST_NAMES = 1000  # in a mask, which takes a column for each
_TEXT_TYPES = (pa.string(), pa.large_string())


def adapted(
    tables: Iterable[pa.Table], wanted: Container[str] | None, source: str, rules: int = 2
) -> Iterator[pa.Table]:
    has_next_action = False
    for stored in tables:
        cells = dict(zip(stored.column_names, stored.columns, strict=True))
        for name in cells.keys() & _FEATURE_MAPS:
            cells[name] = _as_struct(cells[name])
        has_next_action |= "next_action" in cells
        for name in ("action", "next_action") if has_next_action else ("action",):
            cells[name] = _null_if_empty(cells.get(name, pa.nulls(len(stored))))
        for name in cells.keys() & _FEATURE_MAPS:
            cells[name] = _keys_in_order(cells[name])
        table = pa.table(
            cells | {"done": _done(cells, rules)} | (_masks(cells) if rules > 1 else {})
        )
        is_masked = MASKS["possible_actions"] in table.column_names
        is_unused = is_masked and wanted is not None and MASKS["possible_actions"] not in wanted
        if is_unused and restricts(table):
            doubt = (
                f"{source}: possible_actions rules out some actions, but no mask is used, so a "
                f"policy may choose them. Pass --column mask={MASKS['possible_actions']}."
            )
            table = table.replace_schema_metadata({WARNING_MARK: doubt})
        yield table


def listed(lists: Any) -> Any:
    """What a column's lists hold, end to end. A column of anything else holds nothing."""
    return pc.list_flatten(lists) if is_list(lists) else pa.nulls(0)


def restricts(table: pa.Table) -> bool:
    """Whether the mask made from names forbids any action."""
    return not all(pc.all(flags).as_py() for flags in table[MASKS["possible_actions"]].flatten())


def _done(cells: dict[str, Any], rules: int) -> Any:
    """True where there is no action, or nothing can follow it."""
    ends = pc.is_null(cells["next_action"]) if "next_action" in cells else pa.scalar(False)
    signs = [pc.is_null(cells["action"])]
    if not pa.types.is_struct(cells["action"].type):  # continuous actions are not listed
        ends = pc.coalesce(_allows_nothing(cells, "possible_next_actions"), ends)
        if rules > 1:
            signs.append(_allows_nothing(cells, "possible_actions").fill_null(False))
    if rules > 1 and "not_terminal" in cells and cells["not_terminal"].type == pa.bool_():
        signs.append(pc.invert(cells["not_terminal"]).fill_null(False))
    return reduce(pc.or_, signs, ends)


def _allows_nothing(cells: dict[str, Any], name: str) -> pa.Array:
    """Null where the log does not say."""
    if name not in cells or not is_list(cells[name]):
        return pa.nulls(len(cells["action"]), pa.bool_())
    # Names of actions are never falsy, and a mask of zeros allows nothing.
    nothing = [None if cell is None else not any(cell) for cell in cells[name].to_pylist()]
    return pa.array(nothing, pa.bool_())


def _masks(cells: dict[str, Any]) -> dict[str, pa.Array]:
    """For each list of names, a flag for every name. A row that lists none forbids none."""
    lists = {name: cells[name].combine_chunks() for name in MASKS if name in cells}
    words = {name: listed(column) for name, column in lists.items()}
    named = [each.cast(pa.string()) for each in words.values() if each.type in _TEXT_TYPES]
    names = sorted(
        pc.unique(pa.chunked_array(named, pa.string())).drop_null().to_pylist(), key=natural
    )
    if not 1 < len(names) <= _MOST_NAMES:
        return {}
    masks = {}
    for name, column in lists.items():
        allowed = np.zeros((len(names), len(column)), bool)
        if words[name].type in _TEXT_TYPES:
            codes = pc.index_in(words[name], pa.array(names, words[name].type))
            rows = pc.list_parent_indices(column).filter(codes.is_valid())
            allowed[codes.drop_null().to_numpy(), rows.to_numpy()] = True
        allowed |= ~allowed.any(axis=0)
        masks[MASKS[name]] = struct(dict(zip(names, map(pa.array, allowed), strict=True)))
    return masks


def _as_struct(maps: Any) -> Any:
    """Spark's maps, as the objects that JSON gives."""
    if not pa.types.is_map(maps.type):
        return maps
    whole = maps.combine_chunks()
    if not (keys := list(pc.unique(whole.keys))):
        return pa.chunked_array([pa.nulls(len(whole))])
    fields = [pc.map_lookup(whole, key, "last") for key in keys]
    names = [str(key.as_py()) for key in keys]
    return pa.chunked_array([pa.StructArray.from_arrays(fields, names, mask=whole.is_null())])


def _null_if_empty(actions: Any) -> Any:
    if actions.type in _TEXT_TYPES:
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
