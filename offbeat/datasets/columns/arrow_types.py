"""What Ray's and Arrow's extension types say about a column. Nothing here is ever unpickled."""

import json
import pickletools
from contextlib import suppress
from math import prod
from typing import Any

import pyarrow as pa

_UNUSABLE = {
    "pickled_object": "it holds pickled Python objects, which offbeat never loads",
    "variable_shape": "its cells differ in shape",
}


def refuse_unusable(field: pa.Field) -> None:
    """Raises `ValueError` for a type whose storage could be mistaken for its values."""
    stored = (field.metadata or {}).get(b"ARROW:extension:name", b"").decode(errors="replace")
    name = getattr(field.type, "extension_name", stored)
    for mark, cause in _UNUSABLE.items():
        if mark in name:
            raise ValueError(cause)


def tensor_shape(field: pa.Field, flat: tuple[int, ...]) -> tuple[int, ...]:
    """A tensor is stored as a flat list, with its shape beside the type."""
    stated: Any = getattr(field.type, "shape", None)
    with suppress(KeyError, TypeError, ValueError):
        stated = stated or _stored_shape(field.metadata[b"ARROW:extension:metadata"])
        if prod(stated) == prod(flat):
            return tuple(map(int, stated))
    return flat


def _stored_shape(text: bytes) -> Any:
    if text.startswith(b"\x80"):  # Ray 2.49 to 2.54 pickled the tuple; listing opcodes runs none
        return [value for code, value, _ in pickletools.genops(text) if "INT" in code.name]
    return json.loads(text)
