"""Marking a store as in use, for as long as anything in this process can still read it."""

import os
import sys
import threading
import time
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from offbeat.datasets.storage.places import Place
from offbeat.datasets.storage.store import MANIFEST_FILE

if sys.platform != "win32":
    import fcntl

USED_FILE = "_used"
_RENEWAL_SECONDS, _LAPSE_SECONDS = 60, 600  # in an object store, which has no locks


class Lease:
    """On a disk it is a shared lock on the manifest, which the system lifts if the job dies."""

    def __init__(self, store: Place) -> None:
        if not store.is_local:
            ended = threading.Event()
            weakref.finalize(self, ended.set)
            threading.Thread(target=_renew, args=[store, ended], daemon=True).start()
            return
        path = (store / MANIFEST_FILE).path
        descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, descriptor)
        with suppress(OSError):  # where nothing can be locked, nothing is pruned either
            if sys.platform != "win32":
                fcntl.flock(descriptor, fcntl.LOCK_SH)
        if not os.path.samestat(os.fstat(descriptor), Path(path).stat()):
            raise FileNotFoundError(f"{store.name} has just been pruned")

    def __reduce__(self) -> Any:
        return tuple, ()  # a worker reads for the driver, whose lease covers it


def leased(entry: Place) -> Place:
    """An entry of the cache. Every place inside the result keeps the lease alive."""
    _note_use(entry)
    return replace(entry, lease=Lease(entry))


@contextmanager
def unleased(entry: Place) -> Iterator[bool]:
    """Whether no job has a lease. If so, none on this disk can take one until the block ends."""
    if not entry.is_local:
        used = (entry / USED_FILE).info()
        yield not used.is_file or time.time() - used.mtime_ns / 1e9 > _LAPSE_SECONDS
        return
    descriptor, is_free = None, False
    try:
        with suppress(OSError):
            descriptor = os.open((entry / MANIFEST_FILE).path, os.O_RDWR)  # as NFS needs it
            if sys.platform != "win32":  # which refuses to move a folder with an open file
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            is_free = True
        yield is_free or not (entry / MANIFEST_FILE).exists()
    finally:
        if descriptor is not None:
            os.close(descriptor)


def _renew(entry: Place, ended: threading.Event) -> None:
    while not ended.wait(_RENEWAL_SECONDS):
        _note_use(entry)


def _note_use(entry: Place) -> None:
    with suppress(OSError):  # a cache may be for reading only
        (entry / USED_FILE).write(b"")
