"""One log, as a user names it, and the way to its prepared store."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from offbeat.core.environments import EnvFacts
from offbeat.core.spaces import ActionSpace
from offbeat.datasets.cache import prepare
from offbeat.datasets.memory import prepare_in_memory
from offbeat.datasets.options import DataOptions
from offbeat.datasets.readers.dialects.minari import local_dataset
from offbeat.datasets.storage.places import Place
from offbeat.datasets.storage.store import PreparedStore, is_store
from offbeat.errors import InputError
from offbeat.runtime.engines import AUTO, Placement

_FREE_ONCE_PREPARED = ("normalized_actions", "on_bad_rows")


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
) -> PreparedStore:
    """The store of a log, prepared if need be: in `out` if given, else in the cache.

    `source` is a path, glob, URI or Minari id, a list of those, a prepared store, or an Arrow
    table, pandas frame, dict of arrays or `ray.data.Dataset`.
    """
    paths = [source] if isinstance(source, str | os.PathLike) else source
    if not isinstance(paths, list | tuple):
        return prepare_in_memory(source, _with_env(options, env), out, placement)
    if not paths or not all(isinstance(path, str | os.PathLike) and path for path in paths):
        raise InputError("A log needs at least one path, and a list may hold only paths or `Log`s.")
    names = tuple(_located(os.fspath(path)) for path in paths)
    if len(names) == 1 and is_store(place := Place.parse(names[0])):
        if out:
            raise InputError(f"{place.name}: this is a prepared store already.")
        return _reopened(PreparedStore.open(place), options)
    return prepare(names, _with_env(options, env), out, placement)


def _located(name: str) -> str:
    """A Minari id stands for its folder, unless a path of that name exists."""
    folder = local_dataset(name)
    return str(folder) if folder and not Path(name).exists() else name


def _with_env(options: DataOptions, env: EnvFacts | None) -> DataOptions:
    if env is None:
        return options
    return options.model_copy(
        update={
            "time_limit": options.time_limit or env.time_limit,
            "action_space": options.action_space or _option(env.actions),
        }
    )


def _option(space: ActionSpace) -> str:
    return space.kind.removeprefix("multi-")


def _reopened(store: PreparedStore, options: DataOptions) -> PreparedStore:
    manifest, defaults = store.manifest, DataOptions()
    applied = manifest.options.model_copy(update={"action_space": _option(manifest.actions)})
    for name in (each for each in DataOptions.model_fields if each not in _FREE_ONCE_PREPARED):
        if getattr(options, name) not in (getattr(defaults, name), getattr(applied, name)):
            raise InputError(
                f"{store.place.name}: this store was prepared with {name} = "
                f"{getattr(applied, name)!r}. To change that, convert the original log again."
            )
    return store
