"""Pickles of arrays and plain containers, and the files of `torch.save`, read without torch."""

import hashlib
import io
import math
import re
import zipfile
from collections.abc import Container, Iterator
from contextlib import ExitStack, closing, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import IO, Any

import numpy as np
import pyarrow as pa

from offbeat.datasets.readers.base import Part, SourceFile
from offbeat.datasets.readers.binary.arrays import TreeReader
from offbeat.datasets.readers.binary.bundles import first_zip_name, plain_head
from offbeat.datasets.readers.binary.npz import stored
from offbeat.datasets.readers.textual.compression import contents
from offbeat.datasets.readers.unpickling import Budget, Unpickler

# From protocol 2 on there is a mark. Before, a container or a name is made and then remembered.
_PICKLE = re.compile(
    rb"\x80[\2-\5]|\(*(\([dl]|c[\w.]+\n\w+\n)p[01]\n|\(*([}\]]|c[\w.]+\n\w+\n)q[\0\1]"
)
_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C  # the first of the pickles in torch's older format
_LEGACY_START = re.compile(rb"\x80[\2-\5](\x95.{8})?\x8a\nl\xfc\x9cF\xf9 j\xa8P\x19", re.DOTALL)
_STREAMED_BYTES = 16 << 20  # a larger tensor stays in its zip archive until its rows are read
_STORAGES = {
    "Float": "<f4",
    "Double": "<f8",
    "Half": "<f2",
    "BFloat16": "<u2",  # the upper half of a float32
    "Long": "<i8",
    "Int": "<i4",
    "Short": "<i2",
    "Char": "i1",
    "Byte": "u1",
    "Bool": "?",
}

# A pickle of many small objects is slow to load, and is wanted three times: for its first rows,
# for its layout, and for all its rows. It is kept, by its digest, until those have been read.
_KEPT_BYTES = 64 << 20  # a larger file is read by another process, which would leave it here
_kept: dict[bytes, Any] = {}


class PickleReader(TreeReader):
    name = "pickle"
    seekable = False

    def recognises(self, file: SourceFile, head: bytes) -> bool:
        return bool(_PICKLE.match(plain_head(file, head)))

    def read(self, part: Part, columns: Container[str] | None = None) -> Iterator[pa.Table]:
        yield from super().read(part, columns)
        if columns is not None:
            _kept.clear()

    @contextmanager
    def tree(self, file: SourceFile) -> Iterator[Any]:
        with file.open() as source:
            digest = hashlib.sha256(source.read()).digest() if file.size <= _KEPT_BYTES else b""
        if (held := _kept.get(digest)) is None:
            _kept.clear()
            budget = Budget()
            held = _loaded(file, budget)
            if digest and budget.read <= _KEPT_BYTES:
                _kept[digest] = held
        yield held


def _loaded(file: SourceFile, budget: Budget) -> Any:
    names = _TORCH_NAMES | {"torch.storage._load_from_bytes": partial(_nested_storage, budget)}
    found = []
    with closing(contents(file)) as members:
        for _, stream in members:
            while stream.peek(1):  # a script may have added one pickle after another
                found.append(Unpickler(stream, budget, names).checked())
    return found[0] if len(found) == 1 else found


class TorchReader(TreeReader):
    name = "torch.save"
    seekable = False

    def recognises(self, file: SourceFile, head: bytes) -> bool:
        is_zip = first_zip_name(head).endswith(b"/data.pkl")
        return is_zip or bool(_LEGACY_START.match(plain_head(file, head)))

    @contextmanager
    def tree(self, file: SourceFile) -> Iterator[Any]:
        with file.open() as source, ExitStack() as stack:
            if first_zip_name(source.read_at(1024, 0)).endswith(b"/data.pkl"):
                yield _from_zip(stack.enter_context(zipfile.ZipFile(source)), stack)
            else:
                _, stream = next(stack.enter_context(closing(contents(file))))
                yield _from_legacy(stream, Budget())


@dataclass
class _Storage:
    """The numbers that tensors are views of."""

    stored_as: np.dtype
    count: int
    budget: Budget
    source: Any = None  # opens the stream that holds them, in a zip archive
    _values: np.ndarray | None = None

    @property
    def values(self) -> np.ndarray:
        if self._values is None:
            self.budget.spend(read=self.count * self.stored_as.itemsize)
            self._values = np.zeros(self.count, "f4" if self.stored_as == "<u2" else self.stored_as)
            if self.source:
                with self.source() as stream:
                    self.fill(stream)
        return self._values

    def fill(self, stream: IO[bytes]) -> None:
        for start in range(0, self.count, 1 << 20):
            target = self.values[start : start + (1 << 20)]
            data = stream.read(len(target) * self.stored_as.itemsize)
            block = np.frombuffer(data, self.stored_as, len(target))
            target[:] = (block.astype("u4") << 16).view("f4") if block.dtype == "<u2" else block


def _tensor(storage: _Storage, offset: int, shape: Any, strides: Any, *_: Any) -> Any:
    if not isinstance(storage, _Storage) or not all(
        type(number) is int and number >= 0 for number in (offset, *shape, *strides)
    ):
        raise ValueError("a tensor's description is damaged")
    last = offset + sum((side - 1) * step for side, step in zip(shape, strides, strict=True))
    if 0 not in shape and last >= storage.count:
        raise ValueError("a tensor reaches beyond its storage")
    dtype = storage.stored_as
    is_large = math.prod(shape) * dtype.itemsize > _STREAMED_BYTES
    in_rows = all(s == math.prod(shape[i + 1 :]) or shape[i] == 1 for i, s in enumerate(strides))
    if storage.source and is_large and in_rows and dtype != "<u2":
        return stored(storage.source(keep=True), offset * dtype.itemsize, shape, dtype)
    values = storage.values[offset:]
    steps = [step * values.itemsize for step in strides]
    return np.lib.stride_tricks.as_strided(values, shape, steps, writeable=False)


_TORCH_NAMES: dict[str, Any] = {
    "torch._utils._rebuild_tensor": _tensor,
    "torch._utils._rebuild_tensor_v2": _tensor,
    "torch._utils._rebuild_parameter": lambda tensor, *_: tensor,
    "torch.Size": lambda sides: sides,
    **{
        f"torch.{at}{kind}Storage": code for kind, code in _STORAGES.items() for at in ("", "cuda.")
    },
}


class _TorchUnpickler(Unpickler):
    def __init__(self, stream: IO[bytes], budget: Budget, source: Any = None) -> None:
        super().__init__(stream, budget, _TORCH_NAMES)
        self.storages: dict[str, _Storage] = {}
        self._source = source

    def persistent_load(self, pid: Any) -> _Storage:
        kind, code, key, _device, count, *view = pid
        if (
            (type(kind), type(code), type(key), type(count)) != (str, str, str, int)
            or (kind != "storage" or code not in _STORAGES.values())
            or (count < 0 or any(view))
        ):
            raise ValueError("it refers to something other than the storage of a tensor")
        source = self._source and partial(self._source, key, count * np.dtype(code).itemsize)
        return self.storages.setdefault(key, _Storage(np.dtype(code), count, self._budget, source))


def _from_zip(archive: zipfile.ZipFile, stack: ExitStack) -> Any:
    folder = archive.namelist()[0].removesuffix("data.pkl")
    if f"{folder}byteorder" in archive.namelist():
        with archive.open(f"{folder}byteorder") as order:
            if order.read(6) != b"little":
                raise ValueError("it was saved on a big-endian machine")

    def source(key: str, size: int, keep: bool = False) -> Any:
        member = archive.getinfo(f"{folder}data/{key}")
        if member.file_size != size:
            raise ValueError("a storage's size does not match its description")
        stream = archive.open(member)
        return partial(nullcontext, stack.enter_context(stream)) if keep else stream

    with archive.open(f"{folder}data.pkl") as stream:
        return _TorchUnpickler(io.BufferedReader(stream), Budget(), source).checked()  # type: ignore[type-var]


def _from_legacy(stream: IO[bytes], budget: Budget) -> Any:
    """Three pickles of heading, the content, the storages' keys, and then each storage."""
    magic, _version, machine = (Unpickler(stream, budget).checked() for _ in range(3))
    if magic != _LEGACY_MAGIC or not machine["little_endian"]:
        raise ValueError("it was not written by torch.save on a little-endian machine")
    content = _TorchUnpickler(stream, budget)
    value = content.load()
    keys = Unpickler(stream, budget).checked()
    if sorted(keys) != sorted(content.storages):
        raise ValueError("its storages are not those that its tensors use")
    for storage in map(content.storages.__getitem__, keys):
        if int.from_bytes(stream.read(8), "little") != storage.count:
            raise ValueError("a storage is cut short, or does not match its description")
        storage.fill(stream)
    return content.check(value)


def _nested_storage(budget: Budget, data: bytes) -> Any:
    """In a plain pickle, each tensor's storage is a whole file in the older format."""
    inner = Budget(instructions=1000)
    storage = _from_legacy(io.BytesIO(data), inner)
    budget.instructions -= 1000 - inner.instructions
    budget.spend(built=inner.read)
    return storage
