"""A table that is written in parts, and appears whole as a Parquet file or a folder of them."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from offbeat.datasets.storage.places import Place
from offbeat.errors import InputError


def new_table(out: str) -> Place:
    target = Place.parse(out)
    if target.info().is_file or target.children():
        raise InputError(f"{target.name}: it already exists, and is never overwritten.")
    if Path(target.path).suffix.lower() in (".csv", ".tsv", ".json", ".jsonl"):
        raise InputError(f"{target.name}: the output is Parquet. Name a .parquet file or a folder.")
    return target


@contextmanager
def parts_of(target: Place) -> Iterator[Place]:
    """A folder for the parts, in the order of their names."""
    draft = target.sibling(f".{target.basename}.{uuid.uuid4().hex}")
    try:
        draft.make_folder()
        yield draft
        _publish(draft, target, Path(target.path).suffix.lower() in (".parquet", ".pq"))
    except OSError as error:
        raise InputError(f"{target.name}: cannot be written: {error}") from error
    finally:
        with suppress(OSError):
            draft.remove_folder()


def _publish(draft: Place, target: Place, is_one_file: bool) -> None:
    """Tables whose column types differ, as those of text files may, are widened to one schema."""
    parts = [draft / name for name in sorted(info.base_name for info in draft.children())]
    schemas = [pq.read_schema(part.path, filesystem=part.filesystem) for part in parts]
    schema = common_schema(schemas)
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


def common_schema(schemas: list[pa.Schema]) -> pa.Schema:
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
            writer.write(conformed(table, schema))
    out.filesystem.move(draft.path, out.path)


def conformed(table: pa.Table, schema: pa.Schema) -> pa.Table:
    columns = [
        table[field.name] if field.name in table.column_names else pa.nulls(len(table))
        for field in schema
    ]
    try:
        return pa.table(columns, schema.names).cast(schema)
    except pa.ArrowException as error:
        raise InputError(f"The files disagree on a column's type: {error}") from None
