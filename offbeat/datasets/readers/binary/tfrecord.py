"""TFRecord files of `tf.Example`s, read without TensorFlow: a step or an RLDS episode a record."""

import io
import json
import math
import posixpath
import re
import zlib
from collections.abc import Container, Generator, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import cache
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa

from offbeat.datasets import limits
from offbeat.datasets.readers import base
from offbeat.datasets.readers.base import Declared, Part, Reader, SourceFile, decoding
from offbeat.datasets.readers.binary import jpeg
from offbeat.datasets.readers.binary.bundles import plain_head
from offbeat.datasets.readers.episodes import episode_id
from offbeat.datasets.readers.tensors import cells_to_arrow, read_rows, row_bytes, struct
from offbeat.datasets.readers.textual.compression import contents
from offbeat.datasets.readers.trees.array_layout import left_out_notes
from offbeat.datasets.readers.trees.views import View
from offbeat.errors import listing, require_extra

RECORD_BYTES = 1 << 30
FEATURES = "features.json"
_FEATURES_BYTES = 16 << 20
_STEPS = "steps/"
# A length under 4 GiB, its checksum, and an Example's first field.
_START = re.compile(rb"(?!\0{4}).{4}\0{4}.{4}\n", re.DOTALL)
_Record = dict[str, Sequence[Any]]


@dataclass(frozen=True)
class _Feature:
    """How one step's value is stored."""

    shape: tuple[int, ...]
    dtype: np.dtype
    encoding: str = "none"  # or bytes, zlib or image

    @property
    def stored_count(self) -> int:
        return math.prod(self.shape) if self.encoding == "none" else 1

    def array(self, values: Sequence[Any]) -> View:
        def read(start: int, stop: int) -> np.ndarray:
            some = values[start * self.stored_count : stop * self.stored_count]
            if self.encoding == "image":
                return jpeg.decode_frames(some, self.shape)
            if self.encoding == "none":
                return np.array(some, self.dtype).reshape(-1, *self.shape)
            size = math.prod(self.shape) * self.dtype.itemsize
            if self.encoding == "zlib":
                some = [zlib.decompressobj().decompress(cell, size + 1) for cell in some]
            return np.stack([np.frombuffer(c, self.dtype).reshape(self.shape) for c in some])

        return View((len(values) // self.stored_count, *self.shape), self.dtype, read)


class TfRecordReader(Reader):
    name = "TFRecord"

    def recognises(self, file: SourceFile, head: bytes) -> bool:
        return bool(_START.match(head) or _START.match(plain_head(file, head)))

    def read(self, part: Part, columns: Container[str] | None = None) -> Iterator[pa.Table]:
        file = part.file
        with decoding(file.name, self.name):
            is_rlds, features, _ = _plan(file)
            wanted = {
                key: feature
                for key, feature in features.items()
                if columns is None or _path(key, is_rlds)[0] in columns
            } or features
            if is_rlds:
                yield from base.merged(_episode_tables(file, wanted))
            else:
                yield from _step_tables(file, wanted)

    def declared(self, file: SourceFile) -> Declared:
        with decoding(file.name, self.name):
            is_rlds, features, keys = _plan(file)
        left_out = [key for key in keys if key not in features]
        of_episodes = [key for key in left_out if is_rlds and not key.startswith(_STEPS)]
        unread = [key for key in left_out if key not in of_episodes]
        warning = (
            f"Left out {listing(unread)}. A feature is read if it holds numbers of a fixed shape, "
            f"text, or 8-bit JPEG or PNG images of at most {limits.ROW_WIDTH:,} values."
        )
        return Declared(
            {"episode": ("episode",)} if is_rlds else {},
            notes=left_out_notes(of_episodes),
            warnings=(warning,) if unread else (),
        )

    def sidecars(self, files: Sequence[SourceFile]) -> list[SourceFile]:
        places = [posixpath.split(file.path) for file in files]
        folders = {folder for folder, name in places if ".tfrecord" in name}
        return [
            file
            for file, (folder, name) in zip(files, places, strict=True)
            if folder in folders and name.endswith((".json", ".txt"))
        ]


def _episode_tables(file: SourceFile, features: Mapping[str, _Feature]) -> Iterator[pa.Table]:
    for number, record in enumerate(_records(file)):
        counts = {key: len(record.get(key, ())) / f.stored_count for key, f in features.items()}
        if len(set(counts.values())) > 1 or any(count % 1 for count in counts.values()):
            found = listing(f"{key} has {count:g}" for key, count in counts.items())
            raise ValueError(f"the steps of record {number} differ in number: {found}")
        arrays = {key: feature.array(record.get(key, ())) for key, feature in features.items()}
        tree = _nested({tuple(_path(key, True)): array for key, array in arrays.items()})
        for span in base.table_spans(range(int(max(counts.values()))), row_bytes(tree)):
            table = {
                name: read_rows(column, span.start, span.stop) for name, column in tree.items()
            }
            ids = pa.repeat(episode_id(file.label, number), len(span))
            yield pa.table(table | {"episode": ids})


def _step_tables(file: SourceFile, features: Mapping[str, _Feature]) -> Iterator[pa.Table]:
    size = sum(64 + math.prod(f.shape) * f.dtype.itemsize for f in features.values())

    def cells(records: Sequence[Mapping[str, Sequence[Any]]], key: str) -> pa.Array:
        feature, values = features[key], [record.get(key, ()) for record in records]
        if all(len(cell) == feature.stored_count for cell in values):
            return read_rows(feature.array([v for cell in values for v in cell]), 0, None)
        # An absent or odd cell is kept for the checks to name.
        is_plain = feature.encoding == "none" and feature.shape
        return cells_to_arrow(
            [(list(c) if is_plain else feature.array(c)[:][0]) if c else None for c in values]
        )

    kept = ({key: list(r[key]) for key in features if key in r} for r in _records(file))
    for records in base.runs(kept, lambda _: size, base.TABLE_BYTES // 4):
        tree = _nested({tuple(_path(key, False)): cells(records, key) for key in features})
        yield pa.table({name: _struct(column) for name, column in tree.items()})


def _path(key: str, is_rlds: bool) -> list[str]:
    return (key.removeprefix(_STEPS) if is_rlds else key).split("/", limits.NESTING)


def _nested(leaves: Mapping[tuple[str, ...], Any]) -> dict[str, Any]:
    tree: dict[str, Any] = {}
    for (*folders, name), leaf in leaves.items():
        at = tree
        for folder in folders:
            at = at.setdefault(folder, {})
        at[name] = leaf
    return tree


def _struct(column: Any) -> pa.Array:
    if not isinstance(column, dict):
        return column
    return struct({name: _struct(field) for name, field in column.items()})


def _plan(file: SourceFile) -> tuple[bool, dict[str, _Feature], list[str]]:
    """Whether a record is an episode, the features that can be read, and the keys of all."""
    with closing(_records(file)) as records:
        first = next(records)
        is_rlds = any(key.startswith(_STEPS) for key in first)
        for later in islice(records, 0 if is_rlds else 200):  # a step may lack a feature
            first = {key: values for key, values in later.items() if values} | first
    stated = _stated(file)
    steps = min((len(v) for key, v in first.items() if key.startswith(_STEPS) and v), default=1)
    features = {}
    for key, values in sorted(first.items()):
        if is_rlds and not key.startswith(_STEPS):
            continue
        feature = _feature(stated.get(key, {}), values, steps)
        is_whole = feature and len(values) == steps * feature.stored_count
        if feature and is_whole and 0 < math.prod(feature.shape) <= limits.ROW_WIDTH:
            features[key] = feature
    if not features:
        raise ValueError("its first record has no feature that can be read")
    return is_rlds, features, sorted(first)


def _feature(stated: Mapping[str, Any], values: Sequence[Any], steps: int) -> _Feature | None:
    """From what TensorFlow Datasets states of it, or else from its first values."""
    if not values:
        return None
    tensor = stated.get("tensor", {})
    shape = tuple(map(int, tensor.get("shape", {}).get("dimensions", ())))
    encoding = tensor.get("encoding") or "none"
    is_bytes = isinstance(values[0], bytes)
    if re.fullmatch(r"bool|u?int(8|16|32|64)|float(16|32|64)", tensor.get("dtype", "")):
        if -1 not in shape and encoding in (("bytes", "zlib") if is_bytes else ("none",)):
            return _Feature(shape, np.dtype(tensor["dtype"]), encoding)
        if is_bytes:
            return None
    shape = () if len(values) == steps else (len(values) // steps,)
    if not is_bytes:
        return _Feature(shape, np.dtype(np.float32 if isinstance(values[0], float) else np.int64))
    from PIL import Image

    with suppress(OSError), Image.open(io.BytesIO(values[0]), formats=jpeg.FORMATS) as image:
        pixels = (image.height, image.width, len(image.getbands()))
        is_plain = image.mode in ("L", "RGB", "RGBA") and "float" not in str(stated.get("image"))
        return _Feature(pixels, np.dtype(np.uint8), "image") if is_plain else None
    with suppress(UnicodeDecodeError):
        if not re.search(r"[\0-\10]", values[0].decode()):
            return _Feature(shape, np.dtype(object))
    return None


def _stated(file: SourceFile) -> dict[str, Mapping[str, Any]]:
    """The leaves of the features.json beside the file, by their keys in a record."""

    def leaves(feature: Mapping[str, Any], key: str) -> Iterator[tuple[str, Mapping[str, Any]]]:
        fields = feature.get("featuresDict", feature.get("content", {})).get("features", {})
        for name, field in fields.items():
            yield from leaves(field, f"{key}/{name}" if key else name)
        if "sequence" in feature:
            yield from leaves(feature["sequence"]["feature"], key)
        elif not fields:
            yield key, feature

    path = posixpath.join(posixpath.dirname(file.path), FEATURES)
    try:
        with file.filesystem.open_input_file(path) as source:
            return dict(leaves(json.loads(source.read(min(source.size(), _FEATURES_BYTES))), ""))
    except FileNotFoundError:
        return {}
    except (ValueError, AttributeError, KeyError) as error:
        raise ValueError(f"the {FEATURES} beside it is damaged: {error}") from error


def _records(file: SourceFile) -> Generator[_Record]:
    require_extra("tfrecord", "google_crc32c")
    import google_crc32c

    def checked(stream: io.BufferedReader, size: int) -> bytes:
        data, mark = stream.read(size), stream.read(4)
        if len(mark) < 4:
            raise ValueError(f"record {number} is cut short")
        crc = google_crc32c.value(data)
        if ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF != int.from_bytes(mark, "little"):
            raise ValueError(f"record {number} fails its checksum")
        return data

    number = 0
    with closing(contents(file)) as members:
        for _, stream in members:
            while stream.peek(1):
                if (size := int.from_bytes(checked(stream, 8), "little")) > RECORD_BYTES:
                    raise ValueError(f"record {number} is over {RECORD_BYTES >> 30} GiB")
                example = _example_class().FromString(checked(stream, size))
                if example.sequences:
                    raise ValueError("it holds SequenceExamples, and only Examples are read")
                yield {
                    entry.key: next((kind.value for _, kind in entry.feature.ListFields()), ())
                    for entry in example.features.entries
                }
                number += 1


@cache
def _example_class() -> Any:
    """`tf.train.Example`, described to protobuf. On the wire, a map is a list of entries."""
    from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

    kinds = descriptor_pb2.FieldDescriptorProto
    messages: dict[str, dict[str, Any]] = {  # fields count from 1, and `*` marks a repeated one
        "Bytes": {"*value": kinds.TYPE_BYTES},
        "Floats": {"*value": kinds.TYPE_FLOAT},
        "Integers": {"*value": kinds.TYPE_INT64},
        "Feature": {"bytes": "Bytes", "floats": "Floats", "integers": "Integers"},
        "Entry": {"key": kinds.TYPE_STRING, "feature": "Feature"},
        "Features": {"*entries": "Entry"},
        "Example": {"features": "Features", "sequences": kinds.TYPE_BYTES},
    }
    schema = descriptor_pb2.FileDescriptorProto(name="example.proto", syntax="proto3")
    for name, fields in messages.items():
        message = schema.message_type.add(name=name)
        for number, (field, kind) in enumerate(fields.items(), 1):
            label = kinds.LABEL_REPEATED if field[0] == "*" else kinds.LABEL_OPTIONAL
            typed = {"type_name": f".{kind}"} if isinstance(kind, str) else {"type": kind}
            message.field.add(name=field.lstrip("*"), number=number, label=label, **typed)
    pool = descriptor_pool.DescriptorPool()
    pool.Add(schema)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Example"))
