"""NumPy's arrays, in NPZ archives or in .npy files, read a run of rows at a time."""

import io
import math
import posixpath
import re
import zipfile
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import cache, partial
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from offbeat.datasets.readers.base import Part, SourceFile, decoding
from offbeat.datasets.readers.binary.arrays import TreeReader
from offbeat.datasets.readers.binary.bundles import Bundle, first_zip_name, refuse_pointer
from offbeat.datasets.readers.trees.array_layout import holds_steps
from offbeat.datasets.readers.trees.nodes import Group
from offbeat.datasets.readers.trees.views import View
from offbeat.datasets.readers.unpickling import Budget, Unpickler

COLUMN_MAJOR_BYTES = 1 << 30  # such an array has no runs of rows, so it is read whole
_Opener = Callable[[], AbstractContextManager[IO[bytes]]]


class NpzReader(TreeReader):
    """An archive is one part: a member can be inflated and checksummed only from its start."""

    name = "NPZ"

    def recognises(self, file: SourceFile, head: bytes) -> bool:
        return first_zip_name(head).endswith(b".npy")

    def parts(self, file: SourceFile) -> list[Part]:
        with self._opened(file) as archive:
            return [Part(file, sum(member.file_size for member in archive.infolist()))]

    @contextmanager
    def tree(self, file: SourceFile) -> Iterator[Any]:
        with self._opened(file) as archive, ExitStack() as streams:
            arrays, budget = {}, Budget() if file.hints.rules > 1 else None
            for member in archive.infolist():
                # Opening compares the two copies of a member's name, so a damaged one shows.
                stream = streams.enter_context(archive.open(member))
                if (name := member.filename.removesuffix(".npy")) != member.filename:
                    opened: Any = partial(nullcontext, stream)
                    is_alone = len(archive.infolist()) == 1
                    read = partial(_array, name, opened, member.file_size, budget, is_alone)
                    arrays[name] = cache(read)
            is_flat = not budget or any(map(holds_steps, arrays))
            yield Group(arrays, lambda name: arrays[name]()) if is_flat else _by_folder(arrays)

    @contextmanager
    def _opened(self, file: SourceFile) -> Iterator[zipfile.ZipFile]:
        with decoding(file.name, self.name), file.open() as source, zipfile.ZipFile(source) as zip_:
            yield zip_


class NpyReader(TreeReader):
    """One file that holds a whole log, or a bundle with a file for each array."""

    name = "NPY"

    def recognises(self, file: SourceFile, head: bytes) -> bool:
        return head.startswith(npy.MAGIC_PREFIX)

    @contextmanager
    def tree(self, file: SourceFile) -> Iterator[Any]:
        budget = Budget()

        def array(member: SourceFile) -> Any:
            refuse_pointer(member)
            with decoding(member.name, self.name):
                name = posixpath.basename(member.path).removesuffix(".npy")
                return _array(name, partial(_buffered, member), member.size, budget, member is file)

        if not isinstance(file, Bundle):
            yield array(file)
            return
        paths = {posixpath.relpath(m.path, file.path)[: -len(".npy")]: m for m in file.members}
        names = _array_names(list(paths))
        yield _by_folder({names[path]: partial(array, member) for path, member in paths.items()})


def _buffered(file: SourceFile) -> IO[bytes]:
    return io.BufferedReader(file.open())


def _by_folder(arrays: Mapping[str, Callable[[], Any]]) -> Group:
    """Names such as `obs/x` as groups."""
    folders: dict[str, dict[str, Callable[[], Any]]] = defaultdict(dict)
    for path, fetch in arrays.items():
        top, slash, rest = path.partition("/")
        is_folder = slash and top not in arrays
        folders[top if is_folder else path][rest if is_folder else ""] = fetch
    return Group(folders, lambda n: arrays[n]() if n in arrays else _by_folder(folders[n]))


def _array_names(paths: list[str]) -> dict[str, str]:
    """`run_obs` and `run_act` are `obs` and `act`. `obs_1`, `act_1`, `obs_2`... are groups."""
    sets: dict[tuple[str, ...], list[str]] = defaultdict(list)
    for path in paths:
        folder, name = posixpath.split(path)
        sets[folder, *re.findall(r"\d+", name)].append(path)
    stems = {frozenset(re.sub(r"\d+", "", path) for path in some) for some in sets.values()}
    if len(stems) > 1 or len(next(iter(stems))) == 1:
        sets = defaultdict(list)
        for path in paths:
            sets[posixpath.dirname(path),].append(path)
    names = {}
    for (folder, *numbers), some in sets.items():
        group = "-".join(numbers) if len(sets) > 1 else ""
        for path, name in zip(some, _bare(list(map(posixpath.basename, some))), strict=True):
            names[path] = posixpath.join(folder, group, name)
    return names


def _bare(names: list[str]) -> list[str]:
    """Without the words that all begin or end with, if known names are what is left."""
    words = [re.findall(r"[^\W\d_]+|\d+|.", name, re.DOTALL) for name in names]
    for end in (0, -1):
        while len(names) > 1 and len({each[end] for each in words}) == 1 < min(map(len, words)):
            words = [each[1:] if end == 0 else each[:-1] for each in words]
    bare = list(map("".join, words))
    return bare if any(holds_steps(name) or name == "a" for name in bare) else names


def _array(name: str, opened: _Opener, size: int, budget: Budget | None, is_alone: bool) -> Any:
    """Without a budget, objects are not rebuilt."""
    with opened() as stream:
        is_first_version = npy.read_magic(stream) == (1, 0)
        read_header = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
        shape, is_column_major, dtype = read_header(stream)
        start, problem = stream.tell(), "they are never loaded"
        if dtype.hasobject and budget:
            try:
                return Unpickler(stream, budget).checked()
            except ValueError as error:
                problem = str(error)

    def refuse(*_rows: int) -> np.ndarray:
        raise ValueError(f"{name!r} holds pickled Python objects, and {problem}")

    if dtype.hasobject:  # harmless as long as it is only a note beside the steps
        return refuse() if holds_steps(name) or is_alone else View(shape, dtype, refuse)
    if start + math.prod(shape) * dtype.itemsize != size:
        raise ValueError(f"the size of {name!r} does not match its shape")
    flat = stored(opened, start, (math.prod(shape),), dtype)
    if not shape:
        return flat[:].reshape(())
    if not is_column_major:
        return stored(opened, start, shape, dtype)

    @cache
    def whole() -> np.ndarray:
        if size - start > COLUMN_MAJOR_BYTES:
            raise ValueError(
                f"{name!r} is in Fortran order and over {COLUMN_MAJOR_BYTES >> 30} GiB. "
                "Save it through numpy.ascontiguousarray."
            )
        return flat[:].reshape(shape, order="F")

    return View(shape, dtype, lambda first, stop: whole()[first:stop])


def stored(opened: _Opener, start: int, shape: tuple[int, ...], dtype: np.dtype) -> View:
    """An array that lies row by row in a stream. Reading is quick as long as it moves forwards."""
    width = math.prod(shape[1:])

    def read(first: int, stop: int) -> np.ndarray:
        count, position = (stop - first) * width, start + first * width * dtype.itemsize
        with opened() as stream:
            if position != stream.tell():
                stream.seek(position)
            values = np.frombuffer(stream.read(count * dtype.itemsize), dtype, count)
        return values.reshape(stop - first, *shape[1:])

    return View(shape, dtype, read)
