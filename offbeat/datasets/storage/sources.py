"""From paths, folders and globs to the ordered files of a log."""

import hashlib
import os
import posixpath
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath
from urllib.parse import unquote

import pyarrow.fs as pafs

from offbeat.core.provenance import FileRows
from offbeat.datasets.readers import READERS
from offbeat.datasets.readers.base import SourceFile
from offbeat.datasets.readers.binary import zarr
from offbeat.datasets.readers.binary.bundles import Bundle
from offbeat.datasets.roles import natural
from offbeat.datasets.storage.places import Place, absolute_name
from offbeat.datasets.storage.retrying import patiently, side_by_side
from offbeat.errors import InputError, listing, printable

_LONGEST_NAME = 1000
_MARKED_BYTES = 1 << 16
_GLOB = re.compile(r"[*?\[]")
_NOT_DATA = re.compile(
    r"(readme|licen[cs]e|notice|changelog|notes?)(\.(txt|rst))?"
    r"|.*\.(md|rst|crc|ya?ml|toml|py|ipynb|sh|png|jpe?g|svg|pdf|html)|.*_\$folder\$",
    re.IGNORECASE,
)


@dataclass
class Listing:
    """A log's files, in the order that their rows count in."""

    files: list[SourceFile] = field(default_factory=list)
    sidecars: list[SourceFile] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)
    partitions: dict[str, dict[str, str | None]] = field(default_factory=dict)  # path -> Hive keys

    def identity(self) -> list[tuple[object, ...]]:
        """Values that change whenever a file does."""
        # A bundle's members are among the sidecars.
        files = [file for file in self.files + self.sidecars if not isinstance(file, Bundle)]
        is_local = all(isinstance(file.filesystem, pafs.LocalFileSystem) for file in files)
        revisions = map(_revision, files) if is_local else side_by_side(_revision, files)
        return [
            (file.filesystem.type_name, file.path, file.size, file.modified_ns, revision)
            for file, revision in zip(files, revisions, strict=True)
        ]


def list_files(sources: Sequence[str]) -> Listing:
    found = Listing()
    for source in sources:
        root, pattern = _split_glob(source)
        info = root.info()
        if info.is_file and not pattern:
            found.files.append(_source_file(root, info))
        elif info.type == pafs.FileType.NotFound and not pattern:
            raise InputError(f"{root.name}: no such file or folder.")
        else:
            _add_folder(found, root, pattern)
    # A file named twice, as overlapping globs do, still holds its rows once.
    found.files = list({file.path: file for file in found.files}.values())
    _bundle_arrays(found)
    if len(found.files) > 1:
        # Only the path below the folder that all files share belongs to the log, wherever it is.
        shared = posixpath.commonpath([posixpath.join("/", file.path) for file in found.files])
        for index, file in enumerate(found.files):
            label = PurePosixPath("/", file.path).relative_to(shared)
            found.files[index] = replace(file, label=str(label))
            if keys := _hive_keys(label):
                found.partitions[file.path] = keys | found.partitions.get(file.path, {})
    return found


def file_rows(file: SourceFile, rows: int, places: Sequence[int]) -> FileRows:
    mark = "" if isinstance(file, Bundle) else _mark(file.filesystem, file.path, file.size)
    return FileRows(absolute_name(file.name), rows, file.size, mark, *places)


def has_grown_from(file: FileRows, earlier: FileRows) -> bool:
    """Whether nothing but appending has changed it. A folder of arrays is judged by its size."""
    if not file.mark or file.size <= earlier.size:
        return (file.size, file.mark) == (earlier.size, earlier.mark)
    place = Place.parse(file.path)
    return _mark(place.filesystem, place.path, earlier.size) == earlier.mark


def _mark(filesystem: pafs.FileSystem, path: str, size: int) -> str:
    """Stands for the file's first `size` bytes, without reading them all."""
    count = min(size, _MARKED_BYTES)
    with suppress(OSError), filesystem.open_input_file(path) as source:
        ends = b"".join(source.read_at(count, at) for at in sorted({0, size - count}))
        return f"{size}:{hashlib.sha256(ends).hexdigest()[:20]}"
    return ""


def _bundle_arrays(found: Listing) -> None:
    """Files that hold an array each are one container, unless they are numbered pieces of a log."""
    arrays = [file for file in found.files if file.path.endswith(".npy")]
    if len({re.sub(r"\d+", "", file.path) for file in arrays}) < 2:
        return
    path = posixpath.commonpath([file.path for file in arrays])
    below = len(arrays[0].path) - len(path)
    bundle = _bundle(path, arrays[0].name[:-below] or ".", arrays)
    notes = [f for f in found.files if f.path.endswith((".json", ".txt")) and _is_in(f, path)]
    gone = {file.path for file in arrays + notes}
    found.files = [bundle, *(file for file in found.files if file.path not in gone)]
    found.sidecars += arrays
    found.skipped += [posixpath.relpath(file.path, path) for file in notes]


def _bundle(path: str, name: str, members: Sequence[SourceFile]) -> Bundle:
    size, modified = sum(m.size for m in members), max(m.modified_ns for m in members)
    return Bundle(members[0].filesystem, path, name, size, modified, members=tuple(members))


def _is_in(file: SourceFile, folder: str) -> bool:
    return file.path.startswith(f"{folder}/")


def _hive_keys(file: PurePosixPath) -> dict[str, str | None]:
    pairs = (folder.split("=", 1) for folder in file.parts[:-1] if "=" in folder)
    return {
        unquote(key): None if value == "__HIVE_DEFAULT_PARTITION__" else unquote(value)
        for key, value in pairs
    }


def _add_folder(found: Listing, root: Place, pattern: tuple[str, ...]) -> None:
    files: list[SourceFile] = []
    stores: dict[PurePosixPath, list[SourceFile]] = {}
    candidates = {
        relative: info
        for info in sorted(_candidates(root, pattern), key=lambda info: natural(info.path))
        if _selected((relative := PurePosixPath(info.path).relative_to(root.path)).parts, pattern)
    }
    marks = {relative.parent: relative for relative in candidates if relative.name in zarr.MARKS}
    for relative, info in candidates.items():
        # A zarr store is one container, with its dot files.
        top = (
            next((at for at in reversed(relative.parents) if at in marks), None) if marks else None
        )
        if _hidden((relative if top is None else top).parts, pattern):
            continue
        file = _source_file(root / str(relative), info)
        if top is not None:
            stores.setdefault(top, []).append(file)
            if relative != marks[top]:
                continue
            place = root / str(top) if top.parts else root
            file = _bundle(place.path, printable(place.name, most=_LONGEST_NAME), [file])
        files.append(file)
        if keys := _hive_keys(relative):
            found.partitions[file.path] = keys
    sidecars = {file.path: file for reader in READERS for file in reader.sidecars(files)}
    files = [file for file in files if file.path not in sidecars]
    others = {file.path for file in files if _NOT_DATA.fullmatch(posixpath.basename(file.path))}
    skipped = [posixpath.relpath(file.path, root.path) for file in files if file.path in others]
    files = [file for file in files if file.path not in others]
    found.sidecars += (member for members in stores.values() for member in members)
    if not files and pattern:
        raise InputError(f"{(root / '/'.join(pattern)).name}: no file matches.")
    if not files:
        only = f", only {listing(skipped)}" if skipped else ""
        raise InputError(f"{root.name}: the folder is empty: it holds no data files{only}.")
    found.files += files
    found.sidecars += sidecars.values()
    found.skipped += skipped


def _candidates(root: Place, pattern: tuple[str, ...]) -> list[pafs.FileInfo]:
    """The files under `root`, without walking folders that the pattern's first step rules out."""
    if not pattern or pattern[0] == "**":
        return [info for info in root.children(recursive=True) if info.is_file]
    files = []
    for info in root.children():
        if fnmatchcase(info.base_name, pattern[0]):
            is_folder = info.type == pafs.FileType.Directory
            files += _candidates(root / info.base_name, pattern[1:]) if is_folder else [info]
    return files


def _split_glob(source: str) -> tuple[Place, tuple[str, ...]]:
    """The folder before the first wildcard, and the path steps from there on."""
    path, question, query = source.partition("?") if "://" in source else (source, "", "")
    if not _GLOB.search(path) or Path(source).exists():
        return Place.parse(source), ()
    steps = path.split("/")
    first = next(index for index, step in enumerate(steps) if _GLOB.search(step))
    folder = "/".join(steps[:first]) or ("/" if first else ".")
    return Place.parse(folder + question + query), tuple(filter(None, steps[first:]))


def _selected(steps: tuple[str, ...], pattern: tuple[str, ...]) -> bool:
    """Whether the pattern matches this file or a folder above it."""
    if not pattern:
        return True
    if pattern[0] == "**":
        return any(_selected(steps[skip:], pattern[1:]) for skip in range(len(steps) + 1))
    return bool(steps) and fnmatchcase(steps[0], pattern[0]) and _selected(steps[1:], pattern[1:])


def _hidden(steps: tuple[str, ...], pattern: tuple[str, ...]) -> bool:
    """Spark's markers and dot files, unless the pattern spells out their first character."""
    asked = {step[0] for step in pattern}
    return any(step[0] in {".", "_"} - asked and "=" not in step for step in steps)


def _source_file(place: Place, info: pafs.FileInfo) -> SourceFile:
    name = printable(place.name, most=_LONGEST_NAME)
    return SourceFile(place.filesystem, info.path, name, info.size or 0, info.mtime_ns or 0)


def _revision(file: SourceFile) -> object:
    """Catches a rewrite that keeps the size and the modification time."""
    try:
        if isinstance(file.filesystem, pafs.LocalFileSystem):
            return os.stat(file.path).st_ctime_ns  # noqa: PTH116
        with patiently(file.open)() as source:
            return repr(source.metadata().get("ETag"))
    except OSError as error:
        raise InputError(f"{file.name}: cannot be opened: {error}") from error
