"""A policy's action for every row of a table, written beside the table's own columns."""

import logging
import os
import uuid
import warnings
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from offbeat.core import plugins
from offbeat.core.spaces import Field
from offbeat.datasets.columns import cells
from offbeat.datasets.columns.layout import find_column
from offbeat.datasets.columns.rows import CheckedTable
from offbeat.datasets.prepare.staging import Piece, group_pieces, pieces_of
from offbeat.datasets.readers.base import decoding
from offbeat.datasets.readers.tensors import to_arrow
from offbeat.datasets.storage.places import Place
from offbeat.datasets.storage.sources import list_files
from offbeat.errors import InputError, listing, printable, suggestion
from offbeat.policy.observations import category_codes, in_parts
from offbeat.policy.policy import Policy
from offbeat.runtime.engines import IN_PROCESS_BYTES
from offbeat.runtime.pipelines import map_items
from offbeat.runtime.startup import ray_session

logger = logging.getLogger(__name__)

ACTION_COLUMN = "predicted_action"


@dataclass(frozen=True)
class _Scored:
    files: list[tuple[str, int]]  # the rows of each piece, up to any bad one
    warnings: set[str]
    fault: tuple[str, str] | None = None  # its column and cause


def predict(policy: Policy, sources: Sequence[str], out: str) -> dict[str, Any]:
    """Write the new folder `out` of Parquet files or, given that suffix, one file."""
    if policy.initial_state:
        raise InputError(
            "The policy carries a state from step to step, and predict takes each row alone. "
            "Use policy.episode(), offbeat serve or offbeat export."
        )
    target = Place.parse(out)
    if target.info().is_file or target.children():
        raise InputError(f"{target.name}: it already exists, and is never overwritten.")
    is_one_file = (suffix := Path(target.path).suffix.lower()) in (".parquet", ".pq")
    if suffix in (".csv", ".tsv", ".json", ".jsonl"):
        raise InputError(
            f"{target.name}: predictions are Parquet. Name a .parquet file or a folder."
        )
    files = list_files(sources)
    pieces = [
        p for file in files.files for p in pieces_of(file, files.partitions.get(file.path, {}))
    ]
    draft = target.sibling(f".{target.basename}.{uuid.uuid4().hex}")
    on_ray = sum(piece.part.size for piece in pieces) > IN_PROCESS_BYTES
    try:
        draft.make_folder()
        with ray_session():
            if on_ray:
                plugins.send_with_tasks(*policy.parts)
            tasks = list(enumerate(group_pieces(pieces)))
            rows = _counted(map_items(_Scorer(policy, draft), tasks, on_ray=on_ray))
        if not rows:
            raise InputError(f"{listing(sources, 3, 300)}: the table is empty: it has zero rows.")
        _publish(draft, target, is_one_file)
    except OSError as error:
        raise InputError(f"{target.name}: cannot be written: {error}") from error
    finally:
        with suppress(OSError):
            draft.remove_folder()
    return {"out": target.name, "rows": rows, "column": ACTION_COLUMN}


def _counted(results: Iterable[_Scored]) -> int:
    rows, said = Counter[str](), set[str]()
    for result in results:
        for name, count in result.files:
            rows[name] += count
        if result.fault:
            name, (column, cause) = result.files[-1][0], result.fault
            raise InputError(
                f"{name}, row {rows[name]}, column {printable(column)}: {cause}. "
                "Data rows count from 0."
            )
        for warning in sorted(result.warnings - said):
            logger.warning("%s", warning)
        said |= result.warnings
    return rows.total()


def _publish(draft: Place, target: Place, is_one_file: bool) -> None:
    """Tables whose column types differ, as those of text files may, are widened to one schema."""
    parts = [draft / name for name in sorted(info.base_name for info in draft.children())]
    schemas = [pq.read_schema(part.path, filesystem=part.filesystem) for part in parts]
    schema = _common_schema(schemas)
    if is_one_file:
        _rewrite(parts, target, schema)
        return
    for part in (part for part, own in zip(parts, schemas, strict=True) if own != schema):
        _rewrite([part], part, schema)
    if target.is_local:
        os.replace(draft.path, target.path)  # noqa: PTH105
        return
    for part in parts:
        target.filesystem.move(part.path, (target / part.basename).path)


def _common_schema(schemas: list[pa.Schema]) -> pa.Schema:
    fields = []
    for name in dict.fromkeys(name for schema in schemas for name in schema.names):
        found = [each.field(name) for each in schemas if name in each.names]
        own = [pa.schema([field.with_nullable(True)]) for field in found]
        try:
            fields.append(pa.unify_schemas(own, promote_options="permissive").field(0))
        except pa.ArrowException:
            fields.append(pa.field(name, pa.string()))
    return pa.schema(fields)


def _rewrite(parts: list[Place], out: Place, schema: pa.Schema) -> None:
    draft = parts[0].sibling("whole")
    with draft.writer() as file, pq.ParquetWriter(file, schema) as writer:
        for part in parts:
            table = pq.ParquetFile(pa.BufferReader(part.read())).read()
            columns = [
                table[field.name] if field.name in table.column_names else pa.nulls(len(table))
                for field in schema
            ]
            try:
                writer.write(pa.table(columns, schema.names).cast(schema))
            except pa.ArrowException as error:
                raise InputError(f"The files disagree on a column's type: {error}") from None
    out.filesystem.move(draft.path, out.path)


@dataclass(frozen=True)
class _Scorer:
    policy: Policy
    folder: Place

    def __call__(self, task: tuple[int, list[Piece]]) -> _Scored:
        number, pieces = task
        files: list[tuple[str, int]] = []
        with warnings.catch_warnings(record=True, action="always") as caught:
            for piece in pieces:
                name = piece.part.file.name
                for table in piece.tables():
                    with decoding(name, piece.reader.name):
                        source, observed = self._read(table, name)
                    if source.faults:
                        row, column, cause = min(source.faults)
                        return _Scored([*files, (name, row)], set(), (column, cause))
                    scored = table.append_column(ACTION_COLUMN, self._act(*observed))
                    part = self.folder / f"part-{number:05d}-{len(files):05d}.parquet"
                    with part.writer() as file:
                        pq.write_table(scored, file)
                    files.append((name, len(table)))
        said = {str(each.message) for each in caught if each.category is UserWarning}
        return _Scored(files, said)

    def _read(self, table: pa.Table, file: str) -> tuple[CheckedTable, tuple[Any, Any, Any]]:
        spec, space = self.policy.spec, self.policy.spec.observations
        fields = space.fields + space.images + spec.mask_fields
        for name in dict.fromkeys(field.column for field in fields):
            if find_column(table, name) is None:
                raise InputError(
                    f"{file}: it lacks the column {printable(name)}, which the policy was trained "
                    f"on. {suggestion(name, table.column_names)}"
                )
        if ACTION_COLUMN in table.column_names:
            raise InputError(f"{file}: it already has a column {ACTION_COLUMN}.")
        source = CheckedTable(table, file, fields)
        numbers = _values(source, space.fields, space.history)
        pixels = _values(source, space.images, space.history)
        if space.images:
            is_bad = (pixels != pixels.clip(0, 255).round()).any((1, 2))
            source.reject(is_bad, space.images[0].name, "a pixel is no whole number from 0 to 255")
        mask = None
        if spec.mask_fields:
            mask = _values(source, spec.mask_fields, 1, are_flags=True)[:, 0] != 0
            source.reject(~mask.any(1), spec.mask_fields[0].name, "the mask allows no action")
        numbers = numbers if space.fields else np.zeros((*numbers.shape[:2], 1))
        return source, (numbers, pixels, mask)

    def _act(self, numbers: np.ndarray, pixels: np.ndarray, mask: np.ndarray | None) -> pa.Array:
        parts = in_parts(numbers, pixels, mask)
        actions = np.concatenate([self.policy.act(rows, allowed) for _, rows, allowed in parts])
        if actions.dtype.kind in "OU":
            return pa.array(actions.astype(str).tolist())
        return to_arrow(actions)


def _values(
    source: CheckedTable, fields: tuple[Field, ...], history: int, are_flags: bool = False
) -> np.ndarray:
    """(rows, history, numbers). With a history, each cell holds the whole window."""
    rows = len(source.table)
    parts = [np.zeros((rows, history, 0), np.float32)]
    for field, array in zip(fields, source.leaves(fields), strict=True):
        if history > 1 and np.prod(cells.cell_shape(array)) != history * field.size:
            raise InputError(
                f"{source.file}: the policy sees the last {history} observations, so each cell of "
                f"{printable(field.name)} has to list that many, oldest first."
            )
        if field.categories is None:
            flags = cells.truths_as_numbers(array) if field.boolean or are_flags else array
            values = cells.numbers(flags, history * field.size, np.float32)
        else:
            values = _codes(field, array, history)
        checked = source.finite(values, field.name, array, excused=np.zeros(rows, bool))
        parts.append(checked.reshape(rows, history, -1))
    return np.concatenate(parts, axis=2)


def _codes(field: Field, array: pa.Array, history: int) -> np.ndarray:
    if history > 1:
        array = pc.if_else(pc.equal(pc.list_value_length(array), history), array, None)
        frames = [_codes(field, pc.list_element(array, index), 1) for index in range(history)]
        return np.hstack(frames)
    encoded = cells.texts(cells.unwrapped(array)).dictionary_encode()
    codes = category_codes(field, encoded.dictionary.to_pylist())
    return cells.numbers(pa.array(codes).take(encoded.indices), 1, np.float32)
