"""What observations and actions look like."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import Literal, Self

Label = bool | int | float | str


@dataclass(frozen=True)
class Field:
    """One logged column, or one key inside a column of maps."""

    column: str
    shape: tuple[int, ...] = ()
    keys: tuple[str, ...] = ()
    categories: tuple[str, ...] | None = None  # text is carried as its position in this list
    boolean: bool = False

    @property
    def name(self) -> str:
        return ".".join((self.column, *self.keys))

    @property
    def size(self) -> int:
        return prod(self.shape)


def entry_names(fields: tuple[Field, ...]) -> list[str]:
    """A name for each number of the fields laid end to end."""
    return [
        f"{field.name}[{index}]" if field.shape else field.name
        for field in fields
        for index in range(field.size)
    ]


def field_offsets(fields: tuple[Field, ...]) -> list[int]:
    """Where each field begins when they are laid end to end."""
    offsets, position = [], 0
    for field in fields:
        offsets.append(position)
        position += field.size
    return offsets


@dataclass(frozen=True)
class ObservationSpace:
    """An observation is its fields, flattened and laid end to end as float32."""

    fields: tuple[Field, ...]

    @classmethod
    def vector(cls, size: int) -> Self:
        return cls((Field("obs", (size,)),))

    @property
    def size(self) -> int:
        return sum(field.size for field in self.fields)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of one raw observation."""
        return (len(self.fields) == 1 and self.fields[0].shape) or (self.size,)

    @property
    def vocabularies(self) -> dict[int, tuple[str, ...]]:
        """The categories of each position that holds a category code."""
        return {
            offset: field.categories
            for offset, field in zip(field_offsets(self.fields), self.fields, strict=True)
            if field.categories is not None
        }

    def __str__(self) -> str:
        text = len(self.vocabularies)
        return f"shape {self.shape}" + (f", {text} of them categories" if text else "")


@dataclass(frozen=True)
class Discrete:
    """A choice among labels. Training sees a label's position; users see the label."""

    labels: tuple[Label, ...]
    kind: Literal["discrete"] = "discrete"

    @property
    def size(self) -> int:
        return len(self.labels)

    def __str__(self) -> str:
        return f"discrete, {self.size} choices"


@dataclass(frozen=True)
class Continuous:
    """Numbers within bounds. `low` and `high` are flat, in the units the policy acts in."""

    shape: tuple[int, ...]
    low: tuple[float, ...]
    high: tuple[float, ...]
    logged_normalized: bool = False  # the log holds actions already mapped to [-1, 1]
    kind: Literal["continuous"] = "continuous"

    @classmethod
    def unit(cls, size: int) -> Self:
        return cls((size,), (-1.0,) * size, (1.0,) * size)

    @property
    def size(self) -> int:
        return len(self.low)

    def with_bounds(self, low: Sequence[float], high: Sequence[float]) -> Self:
        """This space with the given bounds, keeping its own wherever those are infinite."""

        def chosen(given: float, own: float) -> float:
            return given if abs(given) < 1e30 else own  # float32's largest stands in for infinity

        lows, highs = tuple(map(chosen, low, self.low)), tuple(map(chosen, high, self.high))
        return replace(self, low=lows, high=tuple(map(max, lows, highs)))

    def __str__(self) -> str:
        return f"continuous, shape {self.shape}, from {min(self.low):g} to {max(self.high):g}"


ActionSpace = Discrete | Continuous
