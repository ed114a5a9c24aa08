"""Image observations stored as one JPEG or PNG a frame."""

import io
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from offbeat.datasets.readers.tensors import ArrayLike, checked_width

FORMATS = ["JPEG", "PNG"]


@dataclass(frozen=True)
class JpegFrames:
    """Stored JPEGs that slice like the array of their pixels."""

    encoded: ArrayLike
    frame_shape: tuple[int, ...]
    dtype = np.dtype(np.uint8)

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.encoded.shape[0], *self.frame_shape)

    def __getitem__(self, rows: slice) -> np.ndarray:
        return decode_frames(map(bytes, self.encoded[rows]), self.frame_shape)


def decode_frames(frames: Iterable[bytes], shape: Sequence[int]) -> np.ndarray:
    from PIL import Image

    checked_width(shape)
    pixels = []
    for frame in frames:
        with Image.open(io.BytesIO(frame), formats=FORMATS) as image:
            if [image.height, image.width] != list(shape[:2]):  # before any pixel is decoded
                raise ValueError(f"a frame is {image.height}x{image.width}, not {tuple(shape)}")
            pixels.append(np.asarray(image).reshape(shape))
    return np.stack(pixels)
