"""Finding a log's prepared store, or making it so that no one ever sees half of one."""

import hashlib
import logging
import os
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import accumulate
from pathlib import Path

from filelock import FileLock
from pyarrow import ArrowInvalid

from offbeat import __version__
from offbeat.datasets.options import DataOptions
from offbeat.datasets.prepare.extension import Extension, NeedsWholeLog
from offbeat.datasets.prepare.preparation import Preparation
from offbeat.datasets.readers.filesystems import files_at
from offbeat.datasets.storage.leases import leased
from offbeat.datasets.storage.places import Place, absolute_name
from offbeat.datasets.storage.retrying import patiently, side_by_side
from offbeat.datasets.storage.sources import Listing, list_files
from offbeat.datasets.storage.store import (
    MANIFEST_FILE,
    MANIFEST_FORMAT,
    Manifest,
    PreparedStore,
    is_store,
)
from offbeat.errors import InputError
from offbeat.runtime.engines import AUTO, Placement

logger = logging.getLogger(__name__)

SPLITS_FOLDER = "splits"  # in the cache, for what holdouts leave of each shard
MOST_INCREMENTS = 64  # then the log is prepared afresh, which mixes its days and joins small shards


def cache_root() -> Place:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "offbeat"
    return Place.parse(os.environ.get("OFFBEAT_CACHE") or default)


def prepare(
    sources: tuple[str, ...],
    options: DataOptions,
    out: Place | None = None,
    placement: Placement = AUTO,
    increments: Sequence[int] | None = None,
) -> PreparedStore:
    """The store of the log in these files: in `out` if given, else in the cache.

    There, a log that has gained files is made from its earlier store, which gives its rows another
    order. `increments` ask for that of `PreparedStore.increments`, or if empty for a fresh one's.
    """
    files, names = list_files(sources), tuple(map(absolute_name, sources))
    is_one_file = [file.name for file in files.files] == list(sources[:1])
    if out or is_one_file or files.sidecars:
        return prepare_files(files, files.identity(), names, options, out, placement)
    log, count = _GrowingLog(files, names, _for_the_cache(options), placement), len(files.files)
    if increments is None or sum(increments) not in (0, count):
        return log.as_it_comes()
    return log.in_steps(tuple(increments) or (count,))


def prepare_files(
    files: Listing,
    identity: object,
    names: tuple[str, ...],
    options: DataOptions,
    out: Place | None,
    placement: Placement = AUTO,
) -> PreparedStore:
    """`identity` is anything whose `repr` changes when the files' rows do."""
    options = options if out else _for_the_cache(options)
    fingerprint = _fingerprint(identity, files.partitions, options)
    target = out or cache_root() / fingerprint[:32]
    if store := _finished(target, fingerprint, options, not out):
        return store
    preparation = Preparation(files, names, options, placement)
    return _made(target, fingerprint, options, preparation.run, out)


def _for_the_cache(options: DataOptions) -> DataOptions:
    """These change no row. Only a store that the user keeps has to remember them."""
    return options.model_copy(update={"normalized_actions": False, "raw_actions": False})


def _fingerprint(identity: object, partitions: object, options: DataOptions) -> str:
    settings = options.model_dump(exclude={"on_bad_rows"})
    if options.action_features:
        identity = identity, Listing(files_at(options.action_features)[1]).identity()
    return _hashed((MANIFEST_FORMAT.version, __version__, identity, partitions, settings))


def _hashed(thing: object) -> str:
    return hashlib.sha256(repr(thing).encode()).hexdigest()


class _GrowingLog:
    """Its first files have the same fingerprint whatever follows them."""

    def __init__(
        self, files: Listing, names: tuple[str, ...], options: DataOptions, placement: Placement
    ) -> None:
        self._files, self._names, self._options, self._placement = files, names, options, placement
        marks = zip(
            files.identity(), (files.partitions.get(f.path) for f in files.files), strict=True
        )
        start = _fingerprint(None, None, options)
        self._fingerprints = list(accumulate(marks, lambda *both: _hashed(both), initial=start))

    def as_it_comes(self) -> PreparedStore:
        count = len(self._files.files)
        if store := self._found(count):
            return store
        present = {info.base_name for info in cache_root().children()}
        counts = (n for n in range(count - 1, 0, -1) if self._place(n).basename in present)
        base = next(filter(None, map(self._found, counts)), None)
        return self._extended(base, count, self._place(count))

    def in_steps(self, increments: tuple[int, ...]) -> PreparedStore:
        count = sum(increments)
        own = cache_root() / _hashed((self._fingerprints[count], increments))[:32]
        usual = self._found(count)
        if store := usual if usual and usual.increments == increments else self._found(count, own):
            return store
        base = self.in_steps(increments[:-1]) if increments[1:] else None
        usual = usual or self._extended(base, count, self._place(count))  # or a rival's, meanwhile
        return usual if usual.increments == increments else self._extended(base, count, own)

    def _place(self, count: int) -> Place:
        return cache_root() / self._fingerprints[count][:32]

    def _found(self, count: int, place: Place | None = None) -> PreparedStore | None:
        place = place or self._place(count)
        return _finished(place, self._fingerprints[count], self._options, is_cached=True)

    def _extended(self, base: PreparedStore | None, count: int, target: Place) -> PreparedStore:
        files = replace(self._files, files=self._files.files[:count])
        log = files, self._names, self._options, self._placement

        def run(out: Place, scratch: Place, fingerprint: str) -> Manifest:
            try:
                if base:
                    increments = (*base.increments, count - base.manifest.files)
                    if len(increments) > MOST_INCREMENTS:
                        raise NeedsWholeLog(f"it has grown {MOST_INCREMENTS} times")
                    batch = _hashed((fingerprint, increments))[:12]
                    manifest = Extension(base, *log, batch).run(out, scratch, fingerprint)
                    steps = " ".join(map(str, increments)).encode()
                    PreparedStore(out, manifest).beside("increments").write(steps)
                    return manifest
            # Such as on a disk without hard links, or with a damaged file of the base's.
            except (NeedsWholeLog, OSError, ArrowInvalid) as reason:
                logger.info("The log has grown, and is read whole, since %s.", reason)
                for folder in (out, scratch):
                    folder.remove_folder()
                    folder.make_folder()
            return Preparation(*log, fingerprint[:12]).run(out, scratch, fingerprint)

        return _made(target, self._fingerprints[count], self._options, run)


def _made(
    target: Place,
    fingerprint: str,
    options: DataOptions,
    run: Callable[[Place, Place, str], Manifest],
    out: Place | None = None,
) -> PreparedStore:
    with writing_to(out), one_writer(target):
        if store := _finished(target, fingerprint, options, not out):
            return store
        if out and (out.info().is_file or out.children()):
            raise InputError(
                f"{out.name}: it already exists. Choose a new folder, or remove this one."
            )
        with workspace(target) as (shards, scratch):
            manifest = run(shards, scratch, fingerprint)
            (shards / MANIFEST_FILE).write(MANIFEST_FORMAT.dumps(manifest))
            if target.is_local and not out:
                target.remove_folder()  # a damaged entry of the cache
            _publish(shards, target)
        return PreparedStore(out or leased(target), manifest)


@contextmanager
def writing_to(out: Place | None) -> Iterator[None]:
    """Reports a failure to write in `out`, or else in the cache, as the user's to mend."""
    try:
        yield
    except OSError as error:
        where = out.name if out else f"{cache_root().name} (OFFBEAT_CACHE)"
        raise InputError(f"Cannot write the prepared store in {where}: {error}") from error


def _finished(
    place: Place, fingerprint: str, options: DataOptions, is_cached: bool
) -> PreparedStore | None:
    with suppress(InputError, OSError):
        if is_store(place):
            store = PreparedStore.open(leased(place) if is_cached else place)
            # A job that must stop at bad rows reads the log again, so as to name them.
            dropped = store.manifest.accounting.dropped
            acceptable = options.on_bad_rows != "error" or "bad row" not in dropped
            if acceptable and store.manifest.fingerprint == fingerprint:
                return store
    return None


@contextmanager
def one_writer(target: Place, blocking: bool = True) -> Iterator[None]:
    # Object stores have no locks. Writers there publish identical files, so a race is harmless.
    if not target.is_local:
        yield
        return
    path = Path(target.sibling(f".{target.basename}.lock").path)
    with FileLock(path, blocking=blocking):
        try:
            yield
        finally:
            # Removed while still held: filelock makes a waiter that had opened it try again.
            with suppress(OSError):
                path.unlink()


@contextmanager
def workspace(target: Place) -> Iterator[tuple[Place, Place]]:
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
