"""Any result as one column of bytes, from which Ray Data hands its arrays over without a copy.

A box only ever holds a pickle that this job made itself.
"""

import pickle
from typing import Any

import numpy as np

_ALIGNMENT = 64


def boxed(value: Any) -> np.ndarray:
    """The count of parts, their sizes, and then the pickle and each of its arrays."""
    arrays: list[pickle.PickleBuffer] = []
    text = pickle.dumps(value, protocol=5, buffer_callback=arrays.append)
    parts = [memoryview(text), *(each.raw() for each in arrays)]
    header = np.array([len(parts), *map(len, parts)], np.int64)
    starts = _starts(header)
    box = np.zeros(starts[-1], np.uint8)
    for start, part in zip([0, *starts], [header.data.cast("B"), *parts], strict=False):
        box.data[start : start + len(part)] = part
    return box


def unboxed(box: np.ndarray) -> Any:
    """Its arrays are views of the box."""
    [count] = box[:8].view(np.int64)
    header = box[: 8 * (1 + count)].view(np.int64)
    spans = zip(_starts(header), header[1:], strict=False)
    text, *arrays = (box[start : start + size].data for start, size in spans)
    return pickle.loads(text, buffers=arrays)


def _starts(header: np.ndarray) -> np.ndarray:
    sizes = np.append(header.nbytes, header[1:])
    return np.cumsum(-(-sizes // _ALIGNMENT) * _ALIGNMENT)
