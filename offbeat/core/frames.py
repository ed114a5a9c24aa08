"""Rows whose images are kept once, in a table of frames, and are gathered for each batch.

A frame would otherwise be held for its own row, as the row before's next observation, and in both
once more for each step of a history. With `FRAMES` among the columns, each of `PIXEL_COLUMNS` has a
row's frames as positions in that table.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

FRAMES = "/frames"
PIXEL_COLUMNS = ("pixels", "next_pixels", "final_pixels")


def tabled(pixels: np.ndarray, next_pixels: np.ndarray) -> dict[str, np.ndarray]:
    """A next observation that is its own row's or the following row's adds no frame."""
    own = np.arange(len(pixels))
    later = np.minimum(own + 1, len(own) - 1)
    odd = np.flatnonzero([*(~_are_equal(next_pixels[:-1], pixels[1:])), True][: len(own)])
    later[odd] = odd
    new = odd[~_are_equal(next_pixels[odd], pixels[odd])]
    later[new] = len(own) + np.arange(len(new))
    frames = np.concatenate([pixels, next_pixels[new]]) if len(new) else pixels
    return {FRAMES: frames, "pixels": own[:, None], "next_pixels": later[:, None]}


def rows_of(columns: Mapping[str, Any], index: Any) -> dict[str, Any]:
    """Those rows with their images in full, as arrays or as tensors."""
    rows = {name: values[index] for name, values in columns.items() if name != FRAMES}
    for name in filter(rows.__contains__, PIXEL_COLUMNS if FRAMES in columns else ()):
        frames = columns[FRAMES][rows[name]]
        rows[name] = frames.reshape(len(frames), frames.shape[1] * frames.shape[2])
    return rows


def cut(columns: Mapping[str, np.ndarray], rows: slice) -> dict[str, np.ndarray]:
    """Those rows, with only the frames that they need."""
    part = {name: values[rows] for name, values in columns.items() if name != FRAMES}
    if FRAMES not in columns:
        return part
    names = [name for name in PIXEL_COLUMNS if name in part]
    used = np.unique(np.concatenate([part[name].ravel() for name in names]))
    if len(used) == len(columns[FRAMES]):
        return part | {FRAMES: columns[FRAMES]}
    positions = {name: np.searchsorted(used, part[name]) for name in names}
    return part | positions | {FRAMES: columns[FRAMES][used]}


def _are_equal(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return np.asarray((first == second).all(axis=1))
