"""From paths, folders and globs to the ordered files of a log."""

import os
import posixpath
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath
from urllib.parse import unquote

import pyarrow.fs as pafs

from offbeat.datasets.readers import READERS
from offbeat.datasets.readers.base import SourceFile
from offbeat.datasets.roles import natural
from offbeat.datasets.storage.places import Place
from offbeat.errors import InputError, listing, printable

_LONGEST_NAME = 1000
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
        return [
            (file.filesystem.type_name, file.path, file.size, file.modified_ns, _revision(file))
            for file in self.files + self.sidecars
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
    if len(found.files) > 1:
        # Only the path below the folder that all files share belongs to the log, wherever it is.
        shared = posixpath.commonpath([posixpath.join("/", file.path) for file in found.files])
        for index, file in enumerate(found.files):
            label = PurePosixPath("/", file.path).relative_to(shared)
            found.files[index] = replace(file, label=str(label))
            if keys := _hive_keys(label):
                found.partitions[file.path] = keys | found.partitions.get(file.path, {})
    return found


def _hive_keys(file: PurePosixPath) -> dict[str, str | None]:
    pairs = (folder.split("=", 1) for folder in file.parts[:-1] if "=" in folder)
    return {
        unquote(key): None if value == "__HIVE_DEFAULT_PARTITION__" else unquote(value)
        for key, value in pairs
    }


def _add_folder(found: Listing, root: Place, pattern: tuple[str, ...]) -> None:
    files, skipped = [], []
    for info in sorted(_candidates(root, pattern), key=lambda info: natural(info.path)):
        relative = PurePosixPath(info.path).relative_to(root.path)
        if not _selected(relative.parts, pattern) or _hidden(relative.parts, pattern):
            continue
        if _NOT_DATA.fullmatch(relative.name):
            skipped.append(str(relative))
            continue
        files.append(_source_file(root / str(relative), info))
        if keys := _hive_keys(relative):
            found.partitions[info.path] = keys
    sidecars = {file.path: file for reader in READERS for file in reader.sidecars(files)}
    files = [file for file in files if file.path not in sidecars]
    if not files and pattern:
        raise InputError(f"{(root / '/'.join(pattern)).name}: no file matches.")
    if not files:
        others = f", only {listing(skipped)}" if skipped else ""
        raise InputError(f"{root.name}: the folder is empty: it holds no data files{others}.")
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
        with file.open() as source:
            return repr(source.metadata().get("ETag"))
    except OSError as error:
        raise InputError(f"{file.name}: cannot be opened: {error}") from error
