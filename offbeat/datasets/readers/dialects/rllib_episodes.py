"""RLlib's episode output: Parquet whose `item` cells are each an episode, or a chunk of one."""

import base64
import io
import zlib
from collections.abc import Container, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from offbeat.datasets.limits import NESTING, ROW_WIDTH
from offbeat.datasets.readers.base import Declared, Part, SourceFile, decoding, merged
from offbeat.datasets.readers.binary.parquet import ParquetReader, first_row
from offbeat.datasets.readers.episodes import (
    discrete_fields,
    end_flag,
    episode_table,
    finite_bounds,
    fitted,
    measured,
    with_fault,
)
from offbeat.datasets.readers.tensors import cells_to_arrow, read_rows

_BOUND_BYTES = 8 * ROW_WIDTH + 4096  # the widest bounds of a Box, and their header


class RllibEpisodeReader(ParquetReader):
    name = "RLlib episodes"

    def recognises(self, file: SourceFile, head: bytes) -> bool:
        item = _first_item(file) if super().recognises(file, head) else None
        return isinstance(item, bytes) and b"\xa3id_" in item[:8]  # an episode's first key

    def read(self, part: Part, columns: Container[str] | None = None) -> Iterator[pa.Table]:
        with decoding(part.file.name, self.name):
            items = (item for table in super().read(part, ["item"]) for item in table["item"])
            yield from merged(filter(len, (_table(_state(item.as_py())) for item in items)))

    def declared(self, file: SourceFile) -> Declared:
        with decoding(file.name, self.name):
            state = _state(_first_item(file))
            discrete = _discrete_observations(state) if file.hints.rules > 1 else ()
            declared = Declared(
                layout=self.name, options={"categorical": discrete} if discrete else {}
            )
            space = state.get("_action_space") or state["actions"].get("space") or {}
            if space.get("space") == "discrete":
                return replace(declared, action_space="discrete")
            if space.get("space") == "box" and np.dtype(space["dtype"]).kind == "f":
                bounds = finite_bounds(_bound(space["low"]), _bound(space["high"]))
                return replace(declared, action_space="continuous", action_bounds=bounds)
            return declared


def _discrete_observations(state: Mapping[str, Any]) -> tuple[str, ...]:
    """Those that are stored as the space says: a connector may have flattened them."""
    space = state.get("_observation_space") or state["observations"].get("space") or {}
    stored = pa.table({"obs": _series(state["observations"])})
    while any(map(pa.types.is_struct, stored.schema.types)):
        stored = stored.flatten()
    whole = {field.name for field in stored.schema if pa.types.is_integer(field.type)}
    return tuple(name for name in discrete_fields(space, "space", "spaces") if name in whole)


def _first_item(file: SourceFile) -> Any:
    return first_row(file, lambda schema: {"item"} & set(schema.names)).get("item")


def _state(item: bytes) -> dict[str, Any]:
    import msgpack

    # Arrays are built later and only where used, because `infos` may hold pickles.
    state = msgpack.unpackb(item, strict_map_key=False, use_list=False)
    if "agent_episodes" in state:
        raise ValueError("multi-agent episodes are not supported")
    return state


def _table(state: Mapping[str, Any]) -> pa.Table:
    """A chunk's steps. Each carries its next observation, so chunks need no stitching."""
    outputs = state.get("extra_model_outputs") or {}
    columns = {name: _series(series) for name, series in outputs.items() if series}
    columns["obs"] = _series(state["observations"])
    columns["action"] = _series(state["actions"])
    columns["reward"] = _series(state["rewards"])
    lengths = {name: len(column) for name, column in columns.items()}
    count, fault = measured(f"episode {state['id_']}", lengths, extra_observations=1)
    columns = {name: fitted(cells, count + (name == "obs")) for name, cells in columns.items()}
    steps = range(state["t_started"], state["t_started"] + count)
    columns["terminated"] = end_flag(bool(state["is_terminated"]), steps, steps.stop)
    columns["truncated"] = end_flag(bool(state["is_truncated"]), steps, steps.stop)
    return with_fault(episode_table(str(state["id_"]), steps, columns), fault)


def _series(series: Mapping[str, Any]) -> pa.Array:
    data = _with_arrays(series["data"])
    cells = read_rows(data, 0, None) if series["finalized"] else cells_to_arrow([*data.values()])
    return cells[series["lookback"] :]  # those repeat the end of the previous chunk


def _with_arrays(value: Any, depth: int = 0) -> Any:
    """Decoded msgpack with msgpack-numpy's maps as arrays and scalars, and tuples as maps."""
    if depth > NESTING:
        raise ValueError(f"values are nested more than {NESTING} deep")
    if isinstance(value, tuple):
        value = dict(enumerate(value))
    if not isinstance(value, dict):
        return value
    if b"nd" not in value:
        return {str(key): _with_arrays(item, depth + 1) for key, item in value.items()}
    if value.get(b"kind") in (b"O", b"V") or np.dtype(value[b"type"]).kind in "OV":
        raise ValueError("an array holds pickled objects or records instead of plain values")
    array = np.frombuffer(value[b"data"], np.dtype(value[b"type"]))
    return array.reshape(value[b"shape"]) if value[b"nd"] else array[0]


def _bound(text: str) -> np.ndarray:
    saved = zlib.decompressobj().decompress(base64.b64decode(text), _BOUND_BYTES)
    return np.load(io.BytesIO(saved), allow_pickle=False)
