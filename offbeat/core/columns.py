"""Training columns that an algorithm declares, beyond the standard ones."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from offbeat.errors import InputError

# For an algorithm that samples for itself: a row's episode, and its position in that.
EPISODE_NUMBER, STEP_NUMBER = "episode_number", "step_number"
_DTYPES = ("bool", "uint8", "int8", "int16", "int32", "int64", "float16", "float32", "float64")


@dataclass(frozen=True)
class Column:
    """`shape` is that of one row. With a `source` it is a copy of that column, in raw units."""

    shape: tuple[int, ...] = ()
    dtype: str = "float32"
    source: str | None = None

    def __post_init__(self) -> None:
        if self.dtype not in _DTYPES:
            known = ", ".join(_DTYPES)
            raise InputError(f"A Column's dtype is one of {known}, not {self.dtype!r}.")

    def check_shape(self, name: str, values: Any) -> None:
        if (found := tuple(values.shape[1:])) != tuple(self.shape):
            raise InputError(
                f"The column {name} is declared with rows of shape {self.shape}, but has {found}."
            )

    def fitted(self, name: str, values: np.ndarray) -> np.ndarray:
        """In the declared dtype. Only floating-point numbers may be rounded."""
        self.check_shape(name, values)
        with np.errstate(invalid="ignore"):
            cast = values.astype(self.dtype, copy=False)
        if cast is not values and cast.dtype.kind != "f" and (changed := cast != values).any():
            raise InputError(
                f"The column {name} is declared as {self.dtype}, but holds {values[changed][0]}."
            )
        return cast
