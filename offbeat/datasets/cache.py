"""Finding a log's prepared store, or making it so that no one ever sees half of one."""

import hashlib
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from offbeat import __version__
from offbeat.datasets.options import DataOptions
from offbeat.datasets.prepare.preparation import Preparation
from offbeat.datasets.readers.filesystems import files_at
from offbeat.datasets.storage.places import Place, absolute_name
from offbeat.datasets.storage.retrying import patiently, side_by_side
from offbeat.datasets.storage.sources import Listing, list_files
from offbeat.datasets.storage.store import MANIFEST_FILE, MANIFEST_FORMAT, PreparedStore, is_store
from offbeat.errors import InputError
from offbeat.runtime.engines import AUTO, Placement


def cache_root() -> Place:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "offbeat"
    return Place.parse(os.environ.get("OFFBEAT_CACHE") or default)


def prepare(
    sources: tuple[str, ...],
    options: DataOptions,
    out: Place | None = None,
    placement: Placement = AUTO,
) -> PreparedStore:
    """The store of the log in these files: in `out` if given, else in the cache."""
    files, names = list_files(sources), tuple(map(absolute_name, sources))
    return prepare_files(files, files.identity(), names, options, out, placement)


def prepare_files(
    files: Listing,
    identity: object,
    names: tuple[str, ...],
    options: DataOptions,
    out: Place | None,
    placement: Placement = AUTO,
) -> PreparedStore:
    """`identity` is anything whose `repr` changes when the files' rows do."""
    if out is None:
        # It changes no row. Only a store that the user keeps has to remember it.
        options = options.model_copy(update={"normalized_actions": False, "raw_actions": False})
    settings = options.model_dump(exclude={"on_bad_rows"})
    if options.action_features:
        identity = identity, Listing(files_at(options.action_features)[1]).identity()
    key = (MANIFEST_FORMAT.version, __version__, identity, files.partitions, settings)
    fingerprint = hashlib.sha256(repr(key).encode()).hexdigest()
    target = out or cache_root() / fingerprint[:32]
    if store := _finished(target, fingerprint, options):
        return store
    preparation = Preparation(files, names, options, placement)
    with writing_to(out), _one_writer(target):
        if store := _finished(target, fingerprint, options):
            return store
        if out and (out.info().is_file or out.children()):
            raise InputError(
                f"{out.name}: it already exists. Choose a new folder, or remove this one."
            )
        with _workspace(target) as (shards, scratch):
            manifest = preparation.run(shards, scratch, fingerprint)
            (shards / MANIFEST_FILE).write(MANIFEST_FORMAT.dumps(manifest))
            if target.is_local and not out:
                target.remove_folder()  # a damaged entry of the cache
            _publish(shards, target)
    return PreparedStore(target, manifest)


@contextmanager
def writing_to(out: Place | None) -> Iterator[None]:
    """Reports a failure to write in `out`, or else in the cache, as the user's to mend."""
    try:
        yield
    except OSError as error:
        where = out.name if out else f"{cache_root().name} (OFFBEAT_CACHE)"
        raise InputError(f"Cannot write the prepared store in {where}: {error}") from error


def _finished(place: Place, fingerprint: str, options: DataOptions) -> PreparedStore | None:
    with suppress(InputError, OSError):
        if is_store(place):
            store = PreparedStore.open(place)
            # A job that must stop at bad rows reads the log again, so as to name them.
            dropped = store.manifest.accounting.dropped
            acceptable = options.on_bad_rows != "error" or "bad row" not in dropped
            if acceptable and store.manifest.fingerprint == fingerprint:
                return store
    return None


@contextmanager
def _one_writer(target: Place) -> Iterator[None]:
    # Object stores have no locks. Writers there publish identical files, so a race is harmless.
    if not target.is_local:
        yield
        return
    path = Path(target.sibling(f".{target.basename}.lock").path)
    with FileLock(path):
        try:
            yield
        finally:
            # Removed while still held: filelock makes a waiter that had opened it try again.
            with suppress(OSError):
                path.unlink()


@contextmanager
def _workspace(target: Place) -> Iterator[tuple[Place, Place]]:
    """Hidden folders beside the target, where every worker can reach them."""
    # Under the lock the name can be fixed, which lets a job clear up after one that was killed.
    suffix = "partial" if target.is_local else uuid.uuid4().hex
    work = target.sibling(f".{target.basename}.{suffix}")
    work.remove_folder()
    attempt = work / uuid.uuid4().hex  # a killed job's workers may outlive it by a moment
    folders = attempt / "shards", attempt / "scratch"
    try:
        for folder in folders:
            folder.make_folder()
        yield folders
    finally:
        with suppress(OSError):
            work.remove_folder()


def _publish(shards: Place, target: Place) -> None:
    if target.is_local:
        Path(shards.path).rename(target.path)
        return

    # Shards are not written in place, since a rival's first reading of the log may be another.
    @patiently
    def copy(name: str) -> None:
        target.filesystem.copy_file((shards / name).path, (target / name).path)

    side_by_side(copy, {info.base_name for info in shards.children()} - {MANIFEST_FILE})
    copy(MANIFEST_FILE)  # last: a store counts only once it has one
