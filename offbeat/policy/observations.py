"""Raw observations, in the forms that callers have them, as rows of numbers."""

import re
import unicodedata
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np

from offbeat.core.spaces import MASK_KEY, Field, ObservationSpace, field_offsets
from offbeat.errors import InputError, listing, printable

WHOLE_WITH_DECIMALS = r"^(-?[0-9]+)\.0+$"
_ROWS_AT_ONCE = 8192


@dataclass(frozen=True)
class Rows:
    """Flat observations. `axes` is the shape that they came in: () for one, (n,) for n."""

    numbers: np.ndarray
    pixels: np.ndarray
    axes: tuple[int, ...]

    @classmethod
    def of_windows(cls, numbers: np.ndarray, pixels: np.ndarray) -> "Rows":
        """From arrays of (rows, history, width), in which the history may be 1."""
        count, history = numbers.shape[:2]
        return cls(
            numbers.reshape(count * history, -1).astype(np.float32, copy=False),
            pixels.reshape(count * history, pixels.shape[2]).astype(np.uint8, copy=False),
            (count, history) if history > 1 else (count,),
        )


def observation_rows(space: ObservationSpace, obs: Any) -> Rows:
    try:
        with np.errstate(over="ignore"):
            rows = _parsed(space, obs)
    except InputError:
        raise
    except (TypeError, ValueError) as error:
        raise InputError(f"The observation cannot be read as numbers: {error}") from None
    if not np.isfinite(rows.numbers).all():
        row = int(np.isfinite(rows.numbers).all(axis=1).argmin())
        raise InputError(f"Observation {row} holds a NaN or infinite value.")
    return rows


def joined(several: list[Rows]) -> Rows:
    """The observations along a new first axis."""
    if len({rows.axes for rows in several}) > 1:
        raise InputError("The observations of a batch must all have one shape.")
    numbers, pixels = zip(*((rows.numbers, rows.pixels) for rows in several), strict=True)
    return Rows(np.concatenate(numbers), np.concatenate(pixels), (len(several), *several[0].axes))


def windows(values: np.ndarray, axes: tuple[int, ...], history: int) -> np.ndarray:
    """A row for each window. A short one is an episode's start, and repeats its first entry."""
    if len(axes) not in (1, 2) or not 0 < axes[-1] <= history:
        raise InputError(
            f"The policy takes a window of the last {history} observations, oldest first, or a "
            "batch of windows. policy.episode() keeps the window for you."
        )
    frames = np.arange(axes[-1] - history, axes[-1]).clip(0)
    count, width = len(values) // axes[-1], values.shape[1]
    return values.reshape(count, axes[-1], width)[:, frames].reshape(count, history * width)


def in_parts(numbers: Any, pixels: Any, mask: Any) -> Iterator[tuple[slice, Rows, Any]]:
    """Arrays of (rows, history, width) and their masks, a bounded number of rows at a time."""
    for first in range(0, len(numbers), _ROWS_AT_ONCE):
        part = slice(first, first + _ROWS_AT_ONCE)
        rows = Rows.of_windows(numbers[part], pixels[part])
        yield part, rows, None if mask is None else mask[part]


def has_fields(space: ObservationSpace, obs: Any) -> bool:
    """Whether `obs` names each of the space's fields."""
    return all(_look_up(obs, field) is not None for field in space.fields + space.images)


def mask_inside(fields: tuple[Field, ...], obs: Any) -> np.ndarray | None:
    """The masks that the observations hold themselves, if they do, with their axes."""
    if isinstance(obs, list) and obs:
        inner = [mask_inside(fields, each) for each in obs]
        return None if any(mask is None for mask in inner) else np.array(inner)
    if not (isinstance(obs, Mapping) or hasattr(obs, "columns")):
        return None
    for named in filter(None, (fields, (Field(MASK_KEY, (0,)),))):
        parts = [_look_up(obs, field) for field in named]
        if not any(part is None for part in parts):
            arrays = [np.asarray(np.asarray(part).tolist(), bool) for part in parts]
            return arrays[0] if named[0].shape else np.stack(arrays, -1)
    return None


def _is_structured(space: ObservationSpace, obs: Any) -> bool:
    if isinstance(obs, tuple):
        return all(
            field.keys[:1] and field.keys[0].isdecimal() for field in space.fields + space.images
        ) and has_fields(space, obs)
    return isinstance(obs, Mapping) or hasattr(obs, "columns")


def _parsed(space: ObservationSpace, obs: Any) -> Rows:
    first = obs
    while isinstance(first, list | tuple) and first and not _is_structured(space, first):
        first = first[0]
    if _is_structured(space, obs):
        pieces, axes = _by_name(space, obs)
    elif _is_structured(space, first):
        return joined([_parsed(space, each) for each in obs])
    else:
        pieces, axes = _by_position(space, obs)
    count, split = prod(axes), len(space.fields)
    numbers = list(map(_numbers, space.fields, pieces)) or [np.zeros((count, 1), np.float32)]
    pixels = list(map(_pixels, space.images, pieces[split:])) or [np.zeros((count, 0), np.uint8)]
    return Rows(np.hstack(numbers), np.hstack(pixels), axes)


def _by_position(space: ObservationSpace, obs: Any) -> tuple[list[np.ndarray], tuple[int, ...]]:
    values = np.asarray(obs, object if space.vocabularies else None)
    size, most_axes = space.size + space.pixels, 1 + (space.history > 1)
    for form in (space.shape, (size,), *([()] if size == 1 else [])):
        count = values.ndim - len(form)
        if 0 <= count <= most_axes and values.shape[count:] == form:
            edges = field_offsets(space.fields + space.images)[1:]
            return np.split(values.reshape(-1, size), edges, axis=1), values.shape[:count]
    raise InputError(
        f"The policy takes an observation of shape {space.shape}, or a batch of them, "
        f"not an array of shape {values.shape}."
    )


def _by_name(space: ObservationSpace, obs: Any) -> tuple[list[np.ndarray], tuple[int, ...]]:
    fields, pieces = space.fields + space.images, []
    for field in fields:
        if (value := _look_up(obs, field)) is None:
            names = listing(each.name for each in fields)
            raise InputError(
                f"The observation lacks {printable(field.name)}. The policy takes {names}."
            )
        piece = np.asarray(value)
        is_list_column = piece.dtype == object and piece.ndim == 1 and field.shape  # of a frame
        pieces.append(np.stack(piece.tolist()) if is_list_column else piece)
    axes = pieces[0].shape[: max(pieces[0].ndim - len(fields[0].shape), 0)]
    for field, piece in zip(fields, pieces, strict=True):
        is_turned = len(field.shape) > 1 and piece.shape[len(axes) :] != field.shape
        if piece.size != field.size * prod(axes) or is_turned:
            raise InputError(
                f"{printable(field.name)} should have shape {field.shape}, not {piece.shape}."
            )
    return pieces, axes


def _look_up(obs: Any, field: Field) -> Any:
    # A log's one column of maps is given either under its name or as the map itself.
    for path in filter(None, ((field.column, *field.keys), field.keys, (field.name,))):
        value = obs
        try:
            for key in path:
                value = value[int(key)] if isinstance(value, tuple) else _by_text(value, key)
        except (KeyError, IndexError, TypeError, ValueError):
            continue
        return value
    return None


def _by_text(mapping: Any, key: str) -> Any:
    if isinstance(mapping, np.ndarray | list):
        raise KeyError(key)
    return mapping[key if key in mapping or not key.isdecimal() else int(key)]


def _pixels(image: Field, values: np.ndarray) -> np.ndarray:
    pixels = values.astype(np.uint8, copy=False)
    if pixels is not values and (pixels != values).any():
        raise InputError(f"{printable(image.name)} must hold whole numbers from 0 to 255.")
    return pixels.reshape(-1, image.size)


def _numbers(field: Field, values: np.ndarray) -> np.ndarray:
    if field.categories is None:
        return values.astype(np.float32).reshape(-1, field.size)
    return category_codes(field, values.ravel()).reshape(-1, 1)


def category_codes(field: Field, values: Iterable[object]) -> np.ndarray:
    words, known = list(map(category_text, values)), field.categories or ()
    if unknown := sorted(set(words) - set(known)):
        warnings.warn(
            f"{printable(field.name)} was never {listing(unknown, 3)} in the log; "
            "the policy treats that as none of its categories.",
            stacklevel=2,
        )
    return positions(words, known).astype(np.float32)


def positions(labels: Iterable[object], among: Sequence[object]) -> np.ndarray:
    """-1 for a label that is not among them."""
    position = {label: index for index, label in enumerate(among)}
    return np.array([position.get(label, -1) for label in labels], np.int64)


def category_text(value: object) -> str:
    """A category's one spelling, both when a log is prepared and when a policy acts."""
    if isinstance(value, bool | np.bool_):
        return str(value).lower()
    if isinstance(value, float | np.floating) and float(value).is_integer():
        return str(int(value))
    text = value.decode(errors="replace") if isinstance(value, bytes) else str(value)
    return re.sub(WHOLE_WITH_DECIMALS, r"\1", unicodedata.normalize("NFC", text.strip()))
