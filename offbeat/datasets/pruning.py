"""What the cache holds, and removing what no job uses."""

import re
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import pyarrow.fs as pafs
from filelock import Timeout

from offbeat.datasets.cache import SPLITS_FOLDER, cache_root, one_writer, writing_to
from offbeat.datasets.storage.leases import unleased
from offbeat.datasets.storage.places import Place
from offbeat.datasets.storage.store import MANIFEST_FILE, MANIFEST_FORMAT
from offbeat.errors import InputError

# Whatever else is in the folder is the user's.
_STORE = re.compile(r"[0-9a-f]{32}")
_WORKSPACE = re.compile(r"\.([0-9a-f]{32})\.(partial|[0-9a-f]{32})")
_SPLIT = re.compile(r"[0-9a-f]{32}\.json")
_OF_A_STORE = re.compile(r"shard-.*|_used|_(keys|ledger|increments)-.*|_manifest\.json")
_ABANDONED_SECONDS = 86_400  # in an object store, where no lock tells


@dataclass(frozen=True)
class Entry:
    place: Place
    kind: Literal["store", "unfinished", "split"]
    used_at: float
    files: dict[object, int]  # their sizes. A growing log's stores share most of theirs

    @property
    def size(self) -> int:
        return sum(self.files.values())

    def facts(self) -> dict[str, object]:
        found: dict[str, object] = {"sources": [], "files": None, "rows": None}
        with suppress(InputError, OSError):
            file = self.place / MANIFEST_FILE
            manifest = MANIFEST_FORMAT.loads(file.read(), file.name)
            found = {"sources": manifest.sources, "files": manifest.files}
            found["rows"] = manifest.accounting.rows
        own = {"name": self.place.basename, "kind": self.kind, "bytes": self.size}
        return own | {"used_at": self.used_at, "in_use": not self.remove(pretend=True)} | found

    def remove(self, pretend: bool = False) -> bool:
        """Unless a job is using it, or making it."""
        place = self.place
        if self.kind == "split":  # a job reads it whole, or counts again
            if not pretend:
                with suppress(FileNotFoundError):
                    place.filesystem.delete_file(place.path)
            return True
        name = found[1] if (found := _WORKSPACE.fullmatch(place.basename)) else place.basename
        is_recent = time.time() - self.used_at <= _ABANDONED_SECONDS
        if self.kind == "unfinished" and is_recent and not place.is_local:
            return False
        only_looks = pretend and self.kind == "store"  # which needs no right to write
        alone = nullcontext() if only_looks else one_writer(place.sibling(name), blocking=False)
        with suppress(Timeout), alone, unleased(place) as is_free:
            if is_free and not pretend:
                _remove_store(place)
            return is_free
        return False


def entries() -> list[Entry]:
    """The least recently used comes first."""
    return sorted(_entries(cache_root()), key=lambda entry: entry.used_at)


def total_size(found: list[Entry]) -> int:
    return sum({file: size for entry in found for file, size in entry.files.items()}.values())


def prune(
    older_than: float | None = None, most_bytes: int | None = None, pretend: bool = False
) -> tuple[list[Entry], list[Entry]]:
    """The entries that are removed, and those that are left. What killed jobs left always goes."""
    found, now = entries(), time.time()
    found.sort(key=lambda entry: entry.kind != "unfinished")
    holders, size = Counter(file for entry in found for file in entry.files), total_size(found)
    removed, left = list[Entry](), list[Entry]()
    with writing_to(None):
        for entry in found:
            is_old = older_than is not None and now - entry.used_at >= older_than
            is_over = most_bytes is not None and size > most_bytes
            if (entry.kind == "unfinished" or is_old or is_over) and entry.remove(pretend):
                holders.subtract(entry.files.keys())
                size -= sum(own for file, own in entry.files.items() if not holders[file])
                removed.append(entry)
            else:
                left.append(entry)
    return removed, left


def _entries(root: Place) -> Iterator[Entry]:
    for info in (root / SPLITS_FOLDER).children():
        if _SPLIT.fullmatch(info.base_name):
            yield _entry(root / SPLITS_FOLDER / info.base_name, "split", [info])
    for info in root.children():
        place, is_store = root / info.base_name, _STORE.fullmatch(info.base_name)
        if not info.is_file and (is_store or _WORKSPACE.fullmatch(info.base_name)):
            with suppress(InputError):  # its job has just removed it
                inside = [each for each in place.children(recursive=True) if each.is_file]
                names = [each.base_name for each in inside]
                if not is_store or (names and all(map(_OF_A_STORE.fullmatch, names))):
                    is_whole = is_store and MANIFEST_FILE in names
                    yield _entry(place, "store" if is_whole else "unfinished", inside or [info])


def _entry(
    place: Place, kind: Literal["store", "unfinished", "split"], files: list[pafs.FileInfo]
) -> Entry:
    sizes: dict[object, int] = {}
    for info in files:
        with suppress(FileNotFoundError):
            sizes[Path(info.path).stat().st_ino if place.is_local else info.path] = info.size or 0
    return Entry(place, kind, max(info.mtime_ns or 0 for info in files) / 1e9, sizes)


def _remove_store(place: Place) -> None:
    """The manifest goes first, so that a kill leaves no store with shards missing."""
    with suppress(FileNotFoundError):
        place.filesystem.delete_file((place / MANIFEST_FILE).path)
    place.remove_folder()
