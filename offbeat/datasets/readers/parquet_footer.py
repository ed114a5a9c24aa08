"""Opening Parquet files so that their columns mean the same whether or not Ray is imported.

Importing `ray.data` registers Arrow extension types that unpickle a file's cells and, on request,
the tensor shapes that Ray 2.49 to 2.54 wrote. Renaming those types in the footer, as it is read,
leaves plain columns with the type's name and shape in their field metadata.
"""

import base64
import re

import pyarrow as pa
import pyarrow.parquet as pq

_MAGIC = b"PAR1"
_TAIL_BYTES = 8  # the footer's length, then the magic number
# In Thrift: the key, the value's field header, its length as a varint, and the value.
_ARROW_SCHEMA = re.compile(rb"(ARROW:schema\x18[\x80-\xff]*[\x00-\x7f])([A-Za-z0-9+/=]+)")


def open_parquet(source: pa.NativeFile, buffer_size: int = 1 << 20) -> pq.ParquetFile:
    footer = _ARROW_SCHEMA.sub(_without_ray_types, _footer(source))
    return pq.ParquetFile(
        source,
        metadata=pq.read_metadata(pa.BufferReader(_MAGIC + footer)),
        buffer_size=buffer_size,
        pre_buffer=False,
        page_checksum_verification=True,
    )


def _footer(source: pa.NativeFile) -> bytes:
    size = source.size()
    tail = source.read_at(_TAIL_BYTES, max(size - _TAIL_BYTES, 0))
    length = int.from_bytes(tail[:4], "little") + _TAIL_BYTES
    if not tail.endswith(_MAGIC) or length > size - len(_MAGIC):
        raise ValueError("it has no footer, so it was cut short or never closed")
    return source.read_at(length, size - length)


def _without_ray_types(found: re.Match[bytes]) -> bytes:
    # The new name is as long as the old, so no offset moves.
    schema = base64.b64decode(found[2]).replace(b"ray.data.arrow_", b"ray.file.arrow_")
    return found[1] + base64.b64encode(schema)
