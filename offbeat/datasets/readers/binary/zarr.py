"""Zarr stores of either version, as a folder or zipped."""

import math
import posixpath
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np

from offbeat.datasets.readers.base import SourceFile
from offbeat.datasets.readers.binary.arrays import TreeReader, counters
from offbeat.datasets.readers.binary.bundles import Bundle, zip_names
from offbeat.datasets.readers.trees.nodes import Group
from offbeat.datasets.readers.trees.views import BLOCK_BYTES, View
from offbeat.errors import listing, require_extra

MARKS = (".zgroup", ".zarray", "zarr.json")  # the top folder of a store has one of them
# Any other codec may be a plug-in, and `pickle` would run what a chunk names.
_CODECS = re.compile(
    r"(numcodecs\.)?(blosc|zstd|gzip|zlib|bz2|lzma|lz4|bytes|transpose|sharding_indexed|vlen-utf8"
    r"|vlen-bytes|delta|shuffle|fixedscaleoffset|quantize|bitround|packbits|astype|crc32c?|adler32"
    r"|fletcher32)"
)


class ZarrReader(TreeReader):
    name = "zarr"

    def recognises(self, file: SourceFile, head: bytes) -> bool:
        if isinstance(file, Bundle):
            return posixpath.basename(file.members[0].path) in MARKS
        return _top(zip_names(file, head)) is not None

    @contextmanager
    def tree(self, file: SourceFile) -> Iterator[Any]:
        require_extra("zarr", "zarr")
        import zarr
        from fsspec.implementations.arrow import ArrowFSWrapper
        from fsspec.implementations.asyn_wrapper import AsyncFileSystemWrapper
        from fsspec.implementations.zip import ZipFileSystem

        blosc_arrays: set[str] = set()

        class Folders(ArrowFSWrapper):
            fsid = None  # it would ask for the host of an HDFS cluster

            def cat_file(self, path: str, start: Any = None, end: Any = None) -> bytes:
                data = super().cat_file(path, start, end, seekable=True)
                # Blosc takes the length in a chunk's header on trust, and reads on past its end.
                key = posixpath.relpath(path, file.path)
                is_chunk = posixpath.basename(key).lstrip("c.")[:1].isdigit()
                is_blosc = is_chunk and key.startswith(tuple(blosc_arrays))
                if is_blosc and int.from_bytes(data[12:16], "little") != len(data):
                    raise ValueError(f"the chunk {key} is cut short or damaged")
                return data

        with ExitStack() as stack:
            if isinstance(file, Bundle):
                files, path = Folders(file.filesystem, skip_instance_cache=True), file.path
            else:
                files = ZipFileSystem(stack.enter_context(file.open()))
                stack.callback(files.close)
                path = _top(files.zip.namelist()) or ""
            files = AsyncFileSystemWrapper(files, asynchronous=True)
            store = zarr.storage.FsspecStore(files, read_only=True, path=path)
            root = zarr.open(store, mode="r", use_consolidated=False)  # which may be out of date
            tree = _node(root, blosc_arrays)
            if isinstance(tree, Group) and (stated := counters(root.attrs, tree)):
                tree = {**tree, **stated}
            yield tree


def _top(names: list[str]) -> str | None:
    folders = [posixpath.dirname(name) for name in names if posixpath.basename(name) in MARKS]
    return min(folders, key=len, default=None)


def _node(node: Any, blosc_arrays: set[str]) -> Any:
    if not hasattr(node, "shape"):
        members = dict(sorted(node.members()))
        return Group(members, lambda name: _node(members[name], blosc_arrays))
    stated = node.metadata.to_dict()
    codecs = list(_codec_names([stated.get(key) for key in ("filters", "compressor", "codecs")]))
    if odd := [name for name in codecs if not _CODECS.fullmatch(name)]:
        raise ValueError(f"{node.path!r} uses the codec {listing(odd)}, which is not allowed")
    if math.prod(node.shards or node.chunks) * node.dtype.itemsize > BLOCK_BYTES:
        raise ValueError(f"a chunk of {node.path!r} is over {BLOCK_BYTES >> 30} GiB")
    if codecs[-1:] == ["blosc"] and not node.shards:
        blosc_arrays.add(posixpath.join(node.path, ""))
    if not node.shape:
        return np.asarray(node[()])
    return View(node.shape, node.dtype, lambda start, stop: node[start:stop])


def _codec_names(stated: Any) -> Iterator[str]:
    if isinstance(stated, dict):
        yield from (str(stated[key]) for key in ("id", "name") if key in stated)
        stated = list(stated.values())
    for inner in stated if isinstance(stated, list | tuple) else ():
        yield from _codec_names(inner)
