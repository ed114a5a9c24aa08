"""Finding a log's prepared store, or making it so that no one ever sees half of one."""

import hashlib
import os
import uuid
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path

from filelock import FileLock

from offbeat import __version__
from offbeat.datasets.manifest import MANIFEST_FILE, MANIFEST_FORMAT
from offbeat.datasets.options import DataOptions
from offbeat.datasets.places import Place, public_uri
from offbeat.datasets.preparation import Preparation
from offbeat.datasets.sources import Listing, list_files
from offbeat.datasets.store import PreparedStore, is_store
from offbeat.errors import InputError


def cache_root() -> Place:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "offbeat"
    return Place.parse(os.environ.get("OFFBEAT_CACHE") or default)


def prepare(
    sources: tuple[str, ...], options: DataOptions, out: Place | None = None
) -> PreparedStore:
    """The store of the log in these files: in `out` if given, else in the cache."""
    files = list_files(sources)
    return prepare_files(files, files.identity(), tuple(map(public_uri, sources)), options, out)


def prepare_files(
    files: Listing,
    identity: object,
    names: tuple[str, ...],
    options: DataOptions,
    out: Place | None,
) -> PreparedStore:
    """`identity` is anything whose `repr` changes when the files' rows do."""
    key = (MANIFEST_FORMAT.version, __version__, identity, files.partitions, options.model_dump())
    fingerprint = hashlib.sha256(repr(key).encode()).hexdigest()
    target = out or cache_root() / fingerprint[:32]
    if store := _finished(target, fingerprint):
        return store
    if out and (out.info().is_file or out.children()):
        raise InputError(f"{out.name}: it already exists. Choose a new folder, or remove this one.")
    preparation = Preparation(files, names, options)
    try:
        with _one_writer(target):
            if store := _finished(target, fingerprint):
                return store
            with _workspace(target) as (shards, scratch):
                manifest = preparation.run(shards, scratch, fingerprint)
                (shards / MANIFEST_FILE).write(MANIFEST_FORMAT.dumps(manifest))
                if target.is_local and not out:
                    target.remove_folder()  # a damaged entry of the cache
                _publish(shards, target)
    except OSError as error:
        where = out.name if out else f"{cache_root().name} (OFFBEAT_CACHE)"
        raise InputError(f"Cannot write the prepared store in {where}: {error}") from error
    return PreparedStore(target, manifest)


def _finished(place: Place, fingerprint: str) -> PreparedStore | None:
    with suppress(InputError, OSError):
        if (
            is_store(place)
            and (store := PreparedStore.open(place)).manifest.fingerprint == fingerprint
        ):
            return store
    return None


def _one_writer(target: Place) -> AbstractContextManager[object]:
    # Object stores have no locks. Writers there publish identical files, so a race is harmless.
    if not target.is_local:
        return nullcontext()
    return FileLock(target.sibling(f".{target.basename}.lock").path)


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
    # The manifest goes last: a store counts only once it has one.
    for name in sorted((info.base_name for info in shards.children()), key=MANIFEST_FILE.__eq__):
        target.filesystem.move((shards / name).path, (target / name).path)
