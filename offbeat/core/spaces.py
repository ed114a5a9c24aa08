"""What observations and actions look like."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate
from math import prod
from typing import Any, Literal, Self

from offbeat.core.preprocessing import Derivation, Filling, roots

Label = bool | int | float | str

MASK_KEY = "action_mask"  # where environments put a mask, in an observation or its info
_SMALLEST_IMAGE = 8  # pixels a side

# An observation's numbers, images, allowed actions and candidates are columns that travel together.
OBSERVATION_PARTS = ("obs", "pixels", "mask", "candidates")


def parts_of(column: str) -> tuple[str, ...]:
    """For "next_obs", itself, "next_pixels", "next_mask" and so on. Any other is just itself."""
    if column not in ("obs", "next_obs", "final_obs"):
        return (column,)
    return tuple(column.removesuffix("obs") + part for part in OBSERVATION_PARTS)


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


def image_axes(field: Field) -> tuple[int, int, int] | None:
    """Its channels, height and width, if it has an image's shape. Channels are the shorter end."""
    if len(field.shape) not in (2, 3):
        return None
    first, middle, last = (*field.shape, 1)[:3]
    is_first = first < last and first != middle  # 8 x 8 x 12 is a board with 12 planes
    channels, *sides = (first, middle, last) if is_first else (last, first, middle)
    return (channels, sides[0], sides[1]) if min(sides) >= _SMALLEST_IMAGE else None


def entry_names(fields: tuple[Field, ...]) -> list[str]:
    """A name for each number of the fields laid end to end."""
    return [
        f"{field.name}[{index}]" if field.shape else field.name
        for field in fields
        for index in range(field.size)
    ]


def field_offsets(fields: tuple[Field, ...]) -> list[int]:
    """Where each field begins when they are laid end to end."""
    return [0, *accumulate(field.size for field in fields)][:-1]


@dataclass(frozen=True)
class ObservationSpace:
    """Its `fields` are flattened and laid end to end as float32, and its `images` as uint8."""

    fields: tuple[Field, ...]
    images: tuple[Field, ...] = ()
    history: int = 1  # the observations that a network sees at once, oldest first
    embedding: int | None = None  # the numbers that a frozen module makes of each, if one does
    filling: Filling | None = None
    derivation: Derivation | None = None

    @classmethod
    def vector(cls, size: int) -> Self:
        return cls((Field("obs", (size,)),))

    @property
    def size(self) -> int:
        """The numbers that a network sees: the fields', and a mark for each that has gaps."""
        return self.raw_size + (len(self.filling.marked) if self.filling else 0)

    @property
    def raw_size(self) -> int:
        return sum(field.size for field in self.fields)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of one raw observation, given as an array."""
        parts = self.fields + self.images
        return (len(parts) == 1 and parts[0].shape) or (self.raw_size + self.pixels,)

    @property
    def pixels(self) -> int:
        return sum(image.size for image in self.images)

    @property
    def is_empty(self) -> bool:
        """For a log with no context. Its rows hold a single 0, as do those with only images."""
        return not self.fields and not self.images

    @cached_property
    def derived_columns(self) -> tuple[str, ...]:
        """Those that fields are read from, without the ones that only lead up to them."""
        made = dict(self.derivation.columns if self.derivation else ())
        read = {root for field in self.fields + self.images for root in roots(field.column)}
        return tuple(name for name in made if name in read)

    def is_derived(self, field: Field) -> bool:
        return any(root in self.derived_columns for root in roots(field.column))

    @property
    def raw_names(self) -> list[str]:
        """What a caller gives by name."""
        stored = [f.name for f in self.fields + self.images if not self.is_derived(f)]
        inputs = [name for name, _ in self.derivation.inputs] if self.derivation else []
        return list(dict.fromkeys([name.removeprefix("-") for name in stored] + inputs))

    def is_laid_out_like(self, other: "ObservationSpace") -> bool:
        mine, theirs = (
            (each.raw_size, each.vocabularies.keys(), [image.shape for image in each.images])
            for each in (self, other)
        )
        return mine == theirs

    def split_images(self, pixels: Any) -> list[Any]:
        """Each image in its own shape, from an array or tensor whose last axis has them all."""
        return [
            pixels[..., offset : offset + image.size].reshape(*pixels.shape[:-1], *image.shape)
            for offset, image in zip(field_offsets(self.images), self.images, strict=True)
        ]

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
        shape = (self.raw_size,) if self.images else self.shape
        numbers = f"shape {shape}" + (f", {text} of them categories" if text else "")
        images = [f"an image of shape {image.shape}" for image in self.images]
        return "; ".join(([numbers] if self.size else []) + images) or "no context"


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
class MultiDiscrete:
    """Several choices, made at once."""

    parts: tuple[Discrete, ...]
    kind: Literal["multi-discrete"] = "multi-discrete"

    @property
    def size(self) -> int:
        return len(self.parts)

    @property
    def sizes(self) -> tuple[int, ...]:
        return tuple(part.size for part in self.parts)

    def __str__(self) -> str:
        return f"multi-discrete, {' x '.join(map(str, self.sizes))} choices"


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


@dataclass(frozen=True)
class Choice:
    """One entry of a mixed action. For each label, the range of every entry that went with it."""

    entry: int
    labels: tuple[Label, ...]
    low: tuple[tuple[float, ...], ...]
    high: tuple[tuple[float, ...], ...]


@dataclass(frozen=True)
class Mixed(Continuous):
    """Choices with amounts. A choice's entry is its label's position, scaled like the rest."""

    kind: Literal["mixed"] = "mixed"  # type: ignore[assignment]
    choices: tuple[Choice, ...] = ()

    @property
    def amounts(self) -> list[int]:
        """The entries that are no choices."""
        return sorted(set(range(self.size)) - {choice.entry for choice in self.choices})

    def __str__(self) -> str:
        sizes, count = " x ".join(str(len(c.labels)) for c in self.choices), len(self.amounts)
        return f"mixed, {sizes} choices with {count} amount{'s' * (count != 1)}"


@dataclass(frozen=True)
class ItemTable:
    """Features by id. `values` are the items' rows of a candidate's features, laid end to end."""

    ids: tuple[int | str, ...]
    fields: tuple[str, ...]  # the names of those that it gives; the other values are unused
    values: tuple[float | None, ...]  # None for a missing number


@dataclass(frozen=True)
class CandidateSet:
    """A choice among the candidates that each row offers. Training sees the chosen one's position.

    A field is named as in a candidate's struct or in the table. The id is a field only if there is
    no other. A missing number is NaN, and an unknown category -1.
    """

    fields: tuple[Field, ...]
    column: str | None  # that lists them; without one, every row offers all of the table
    id_name: str | None  # without one, an action is a position in the list
    size: int  # the most that training sees of one row
    mean_count: float = 1.0
    shift: tuple[float, ...] = ()  # for each number of the fields: 0 and 1 for a category
    scale: tuple[float, ...] = ()
    gaps: tuple[int, ...] = ()  # the numbers that some logged candidates lack
    has_whole_ids: bool = False  # integers, and not text
    first_position: int = 0  # as the log counts
    table: ItemTable | None = None
    kind: Literal["candidates"] = "candidates"

    @property
    def features(self) -> ObservationSpace:
        return ObservationSpace(self.fields)

    def __str__(self) -> str:
        return f"candidates, {self.mean_count:.3g} a row on average"


ActionSpace = Discrete | MultiDiscrete | Continuous | Mixed | CandidateSet


def labelled_choices(space: ActionSpace) -> Sequence[Discrete | Choice]:
    """As `choices_of`, and also those that come with amounts."""
    if isinstance(space, CandidateSet):
        return ()
    return space.choices if isinstance(space, Mixed) else choices_of(space)


def choices_of(space: ActionSpace) -> tuple[Discrete, ...]:
    """The choices of an action that has no amounts. Those among candidates are positions."""
    if isinstance(space, Continuous):
        return ()
    if isinstance(space, CandidateSet):
        return (Discrete(tuple(range(space.size))),)
    return (space,) if isinstance(space, Discrete) else space.parts


def space_of_choices(choices: Sequence[Discrete]) -> Discrete | MultiDiscrete:
    return choices[0] if len(choices) == 1 else MultiDiscrete(tuple(choices))
