"""One log, as a user names it, and the way to its prepared store."""

import hashlib
import os
import sys
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import pyarrow as pa

from offbeat.core.environments import EnvFacts
from offbeat.core.spaces import ActionSpace
from offbeat.datasets.cache import (
    cache_root,
    one_writer,
    prepare,
    prepare_files,
    workspace,
    writing_to,
)
from offbeat.datasets.options import KEEP_ALL, KEEP_TIME, DataOptions, as_flags, merged
from offbeat.datasets.readers.base import Declared, Hints, SourceFile, decoding, table_spans
from offbeat.datasets.readers.binary.arrays import declared_by_arrays, tables_from_arrays
from offbeat.datasets.readers.binary.arrow import WrittenFile
from offbeat.datasets.readers.dialects.minari import local_dataset
from offbeat.datasets.readers.tensors import cells_to_arrow
from offbeat.datasets.roles import loosely_matching
from offbeat.datasets.storage.leases import Lease
from offbeat.datasets.storage.places import Place
from offbeat.datasets.storage.sources import Listing
from offbeat.datasets.storage.store import PreparedStore, is_store
from offbeat.errors import InputError, MissingColumn, OffbeatError, TrainingError, printable
from offbeat.runtime.engines import AUTO, Placement
from offbeat.runtime.startup import start_ray

_FREE_ONCE_PREPARED = ("normalized_actions", "raw_actions", "on_bad_rows", "rules", "keep")
_SIZING_ROWS = 100


@dataclass(frozen=True, init=False)
class Log:
    """A log to mix with others: its share of the training, and data options of its own."""

    source: Any
    weight: float
    options: dict[str, Any]

    def __init__(self, source: Any, weight: float = 1.0, **options: Any) -> None:
        if not 0 < weight < float("inf"):
            raise InputError(f"A log's weight must be a positive number, not {weight}.")
        vars(self).update(source=source, weight=weight, options=options)


def open_log(
    source: Any,
    options: DataOptions,
    env: EnvFacts | None = None,
    out: Place | None = None,
    placement: Placement = AUTO,
    increments: Sequence[int] | None = None,
) -> PreparedStore:
    """The store of a log, prepared if need be: in `out` if given, else in the cache.

    `source` is a path, glob, URI or Minari id, a list of those, a prepared store, or an Arrow
    table, pandas frame, dict of arrays or `ray.data.Dataset`.
    """
    if out:  # so that the store can be judged like its log
        options = options.model_copy(
            update={"keep": tuple(dict.fromkeys((KEEP_ALL, *options.keep)))}
        )
    elif options.holdout_after is not None and KEEP_ALL not in options.keep:
        options = options.model_copy(update={"keep": (*options.keep, KEEP_TIME)})
    options = options.model_copy(update={"holdout_after": None})  # one store serves every split
    paths = [source] if isinstance(source, str | os.PathLike) else source
    if not isinstance(paths, list | tuple):
        return prepare_in_memory(source, _with_env(options, env), out, placement)
    if not paths or not all(isinstance(path, str | os.PathLike) and path for path in paths):
        raise InputError("A log needs at least one path, and a list may hold only paths or `Log`s.")
    names = tuple(_located(os.fspath(path)) for path in paths)
    if len(names) == 1 and is_store(place := Place.parse(names[0])):
        if out:
            raise InputError(f"{place.name}: this is a prepared store already.")
        if place.is_local:  # it may be an entry of the cache
            place = replace(place, lease=Lease(place))
        return _reopened(PreparedStore.open(place), options)
    return prepare(names, _with_env(options, env), out, placement, increments)


def _located(name: str) -> str:
    """A Minari id stands for its folder, unless a path of that name exists."""
    folder = local_dataset(name)
    return str(folder) if folder and not Path(name).exists() else name


def _with_env(options: DataOptions, env: EnvFacts | None) -> DataOptions:
    if env is None:
        return options
    time_limit = options.time_limit or env.time_limit
    action_space = options.action_space or _option(env.actions)
    return options.model_copy(update={"time_limit": time_limit, "action_space": action_space})


def _option(space: ActionSpace) -> str | None:
    kind = space.kind.removeprefix("multi-")
    return kind if kind in ("discrete", "continuous") else None


def _reopened(store: PreparedStore, options: DataOptions) -> PreparedStore:
    manifest = store.manifest
    applied = manifest.options.model_dump(mode="json")
    applied["action_space"] = _option(manifest.actions)
    applied.setdefault("episode_end", manifest.options.episode_end)
    roles = {role: list(names) for role, names in manifest.columns.items()}
    _check_kept(store, options.keep)
    for name, value in options.given.items():
        forms = [applied[name], *([roles | applied[name]] if name == "columns" else [])]
        fits = any(merged({name: form}, {name: value}) == {name: form} for form in forms)
        if not fits and name not in _FREE_ONCE_PREPARED:
            raise InputError(
                f"{store.place.name}: this store was prepared with {name} = "
                f"{getattr(manifest.options, name)!r}. "
                "To change that, convert the original log again."
            )
    return store


def _check_kept(store: PreparedStore, names: Iterable[str]) -> None:
    kept = list(store.manifest.kept)
    for name in names:
        if name not in (
            KEEP_ALL,
            KEEP_TIME,
            *store.manifest.options.keep,
            *kept,
        ) and not loosely_matching(name, kept):
            raise MissingColumn(
                f"{store.place.name}: this store was prepared without the column "
                f"{printable(name)}. Convert the original log again with "
                f"{printable(as_flags({'keep': name}))}."
            )


def prepare_in_memory(
    source: Any, options: DataOptions, out: Place | None, placement: Placement = AUTO
) -> PreparedStore:
    """The store of a table, frame, dict of arrays or Ray dataset, cached by its content.

    It is written out as Arrow files, and prepared like any other log.
    """
    name = f"<{type(source).__name__} in memory>"
    if placement.engine == "local" and _is_a(source, "ray.data", "Dataset"):
        raise InputError("Only Ray can read a ray.data.Dataset, so engine cannot be local.")
    hints = Hints(options.names, options.encoding, options.axes, options.rules)
    declared = (
        declared_by_arrays(source, name, hints) if isinstance(source, Mapping) else Declared()
    )
    tables = _tables(source, name, hints)
    # In the cache, because that is where every worker can read.
    incoming = cache_root() / uuid.uuid4().hex
    with writing_to(None), one_writer(incoming), workspace(incoming) as (folder, _):
        files, digest = _written(tables, declared, folder, name)
        return prepare_files(Listing(files), digest, (name,), options, out, placement)


def _tables(source: Any, name: str, hints: Hints) -> Iterator[pa.Table]:
    if isinstance(source, pa.Table | pa.RecordBatch):
        return _slices(pa.table(source))
    if isinstance(source, Mapping):
        return tables_from_arrays(source, name, hints=hints)
    if _is_a(source, "pandas", "DataFrame"):
        return _frame_tables(source, name)
    if _is_a(source, "ray.data", "Dataset"):
        return _dataset_tables(source, name)
    raise InputError(
        "Data must be a path, a list of paths, an Arrow table, a pandas frame, a dict of arrays "
        f"or a ray.data.Dataset, not {type(source).__name__}."
    )


def _is_a(source: Any, module: str, class_name: str) -> bool:
    """`isinstance`, without importing a library that the caller has not."""
    return module in sys.modules and isinstance(source, getattr(sys.modules[module], class_name))


def _slices(table: pa.Table) -> Iterator[pa.Table]:
    for span in table_spans(range(len(table)), table.nbytes // max(len(table), 1)):
        yield table[span.start : span.stop].combine_chunks()


def _frame_tables(frame: Any, name: str) -> Iterator[pa.Table]:
    with decoding(name, "a table"):
        row_bytes = _frame_table(frame.iloc[:_SIZING_ROWS]).nbytes // _SIZING_ROWS
        for span in table_spans(range(len(frame)), row_bytes):
            yield _frame_table(frame.iloc[span.start : span.stop])


def _frame_table(frame: Any) -> pa.Table:
    """Named index levels are columns. An unnamed index only numbers the rows."""
    levels = [level for level in frame.index.names if level is not None and level not in frame]
    frame = frame.reset_index(levels) if levels else frame
    return pa.table([_cells(series) for _, series in frame.items()], list(map(str, frame.columns)))


def _cells(series: Any) -> pa.Array:
    try:
        return pa.array(series, from_pandas=True)
    except (pa.ArrowException, OverflowError):  # matrices, or cells of several kinds
        return cells_to_arrow(series.where(series.notna(), None).tolist())


def _dataset_tables(dataset: Any, name: str) -> Iterator[pa.Table]:
    start_ray()
    ordered = type(dataset).copy(dataset, _deep_copy=True)  # the caller's settings stay as they are
    ordered.context.execution_options.preserve_order = True
    try:
        for block in ordered.iter_batches(batch_size=None, batch_format=None):
            yield from _tables(block, name, Hints(axes="step"))
    except OffbeatError:
        raise
    except Exception as error:  # the dataset runs the caller's own functions
        raise TrainingError(f"{name}: the dataset failed while running: {error}") from error


def _written(
    tables: Iterable[pa.Table], declared: Declared, folder: Place, name: str
) -> tuple[list[SourceFile], str]:
    """A file a table, and the digest of them all. Sharing one name, they share a row count."""
    files: list[SourceFile] = []
    digest = hashlib.sha256(repr(declared).encode())
    for table in filter(len, tables):
        content = pa.BufferOutputStream()
        with pa.ipc.new_stream(content, table.schema) as writer:
            writer.write(table)
        buffer, place = content.getvalue(), folder / f"{len(files)}.arrows"
        digest.update(buffer)
        with place.writer() as file:
            file.write(buffer)
        files.append(
            WrittenFile(place.filesystem, place.path, name, buffer.size, 0, declared=declared)
        )
    return files, digest.hexdigest()
