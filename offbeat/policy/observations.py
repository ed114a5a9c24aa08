"""Raw observations, in the forms that callers have them, as rows of numbers."""

import re
import unicodedata
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import Any

import numpy as np

from offbeat.core.preprocessing import is_missing, roots
from offbeat.core.spaces import MASK_KEY, Field, ObservationSpace, entry_names, field_offsets
from offbeat.core.spec import DataSpec
from offbeat.errors import InputError, listing, printable
from offbeat.policy.derived import Derived, can_derive, derived_for
from offbeat.policy.lookup import (
    ABSENT,
    check_spelling,
    is_blank,
    is_named,
    is_reset_pair,
    look_up,
    may_be_missing,
    names_any,
    stacked,
)

WHOLE_WITH_DECIMALS = r"^(-?[0-9]+)\.0+$"
_ROWS_AT_ONCE = 8192


@dataclass(frozen=True)
class Rows:
    """Flat observations. `axes` is the shape that they came in: () for one, (n,) for n.

    A missing number is NaN, unless the rows have already been filled and marked as in training.
    """

    numbers: np.ndarray
    pixels: np.ndarray
    axes: tuple[int, ...]
    is_filled: bool = False
    inputs: tuple[dict[str, Any], ...] = ()  # the raw cells that each row's columns were derived of
    unknown: tuple[
        tuple[int, int, str], ...
    ] = ()  # a row, a position, and its word in no vocabulary

    @classmethod
    def of_windows(cls, numbers: np.ndarray, pixels: np.ndarray, is_filled: bool = False) -> "Rows":
        """From arrays of (rows, history, width), in which the history may be 1."""
        count, history = numbers.shape[:2]
        return cls(
            numbers.reshape(count * history, -1).astype(np.float32, copy=False),
            pixels.reshape(count * history, pixels.shape[2]).astype(np.uint8, copy=False),
            (count, history) if history > 1 else (count,),
            is_filled,
        )


def observation_rows(space: ObservationSpace, obs: Any) -> Rows:
    if hasattr(obs, "to_dict") and not is_named(obs):  # a frame's row, or one of its columns
        row = {name: cell for name, cell in obs.to_dict().items() if isinstance(name, str)}
        is_by_name = names_any(space, row) if space.derivation else has_fields(space, row)
        obs = row if row and is_by_name else obs
    if is_reset_pair(space, obs):
        raise InputError(
            "This looks like the (obs, info) pair that env.reset() returns. "
            "Pass the observation alone: obs, info = env.reset()"
        )
    try:
        with np.errstate(over="ignore"):
            rows = _parsed(space, obs)
    except InputError:
        raise
    except (TypeError, ValueError) as error:
        cause = printable(str(error), 200)
        raise InputError(f"The observation cannot be read as numbers: {cause}") from None
    is_bad = np.isinf(rows.numbers) if space.filling else ~np.isfinite(rows.numbers)
    if is_bad.any():
        row, position = np.argwhere(is_bad)[0]
        value = "an infinite value" if space.filling else "a NaN or infinite value"
        name = printable(entry_names(space.fields)[position])
        raise InputError(f"Observation {row} holds {value}, in {name}.")
    return rows


def joined(several: list[Rows]) -> Rows:
    """The observations along a new first axis."""
    if len({rows.axes for rows in several}) > 1:
        raise InputError("The observations of a batch must all have one shape.")
    numbers, pixels = zip(*((rows.numbers, rows.pixels) for rows in several), strict=True)
    axes, inputs = (len(several), *several[0].axes), [row for r in several for row in r.inputs]
    unknown = tuple(
        (at * len(numbers[0]) + row, position, word)
        for at, rows in enumerate(several)
        for row, position, word in rows.unknown
    )
    return Rows(
        np.concatenate(numbers), np.concatenate(pixels), axes, False, tuple(inputs), unknown
    )


def uncarried(space: ObservationSpace, rows: Rows) -> list[str]:
    """The names of missing numbers whose last known value lies before what the rows show."""
    if not space.filling or not space.filling.carried or rows.is_filled:
        return []
    if space.history > 1 and rows.axes[-1] < space.history:  # the episode's start
        return []
    is_missing = np.isnan(rows.numbers[:: space.history]).any(axis=0)
    return [entry_names(space.fields)[at] for at in space.filling.carried if is_missing[at]]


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


def in_parts(
    numbers: Any, pixels: Any, mask: Any, is_filled: bool = False
) -> Iterator[tuple[slice, Rows, Any]]:
    """Arrays of (rows, history, width) and their masks, a bounded number of rows at a time."""
    for first in range(0, len(numbers), _ROWS_AT_ONCE):
        part = slice(first, first + _ROWS_AT_ONCE)
        rows = Rows.of_windows(numbers[part], pixels[part], is_filled)
        yield part, rows, None if mask is None else mask[part]


def has_fields(space: ObservationSpace, obs: Any) -> bool:
    """Whether `obs` names each of the space's fields."""
    return all(look_up(obs, field) is not ABSENT for field in space.fields + space.images)


def mask_in(spec: DataSpec, obs: Any) -> np.ndarray | None:
    """As `mask_inside`, but a mask that was derived is made from its raw columns, if given."""
    own = ObservationSpace(spec.mask_fields, (), spec.observations.history)
    own, first = replace(own, derivation=spec.observations.derivation), obs
    while isinstance(first, list) and first:
        first = first[0]
    if own.derived_columns and is_named(first) and can_derive(own, first):
        rows = observation_rows(own, obs)
        return rows.numbers.reshape(*rows.axes, -1) != 0
    return mask_inside(spec.mask_fields, obs)


def mask_inside(fields: tuple[Field, ...], obs: Any) -> np.ndarray | None:
    """The masks that the observations hold themselves, if they do, with their axes."""
    if isinstance(obs, list) and obs:
        inner = [mask_inside(fields, each) for each in obs]
        return None if any(mask is None for mask in inner) else np.array(inner)
    if not is_named(obs):
        return None
    for named in filter(None, (fields, (Field(MASK_KEY, (0,)),))):
        parts = [look_up(obs, field) for field in named]
        if (
            len(named) > 1
            and all(field.keys for field in named)
            and any(part is not ABSENT for part in parts)
        ):
            # It has a key for each action, and one that is left out allows nothing.
            flags = [np.asarray(None if part is ABSENT else part, float) for part in parts]
            return np.nan_to_num(np.stack(np.broadcast_arrays(*flags), -1)) != 0
        if not any(part is None or part is ABSENT for part in parts):
            arrays = [np.asarray(np.asarray(part).tolist(), bool) for part in parts]
            return arrays[0] if named[0].shape else np.stack(arrays, -1)
    return None


def _is_structured(space: ObservationSpace, obs: Any) -> bool:
    if isinstance(obs, tuple):
        return all(
            field.keys[:1] and field.keys[0].isdecimal() for field in space.fields + space.images
        ) and has_fields(space, obs)
    return is_named(obs)


def _parsed(space: ObservationSpace, obs: Any) -> Rows:
    if space.is_empty:
        axes = _empty_axes(obs)
        count = prod(axes)
        return Rows(np.zeros((count, 1), np.float32), np.zeros((count, 0), np.uint8), axes)
    first = obs
    while isinstance(first, list | tuple) and first and not _is_structured(space, first):
        first = first[0]
    if not _is_structured(space, first):
        return _assembled(space, *_by_position(space, obs))

    def each_record(batch: Any, act: Callable[[Any], Any], join: Callable[[Any], Any]) -> Any:
        if _is_structured(space, batch):
            return act(batch)
        if not isinstance(batch, list | tuple) or not batch:
            raise InputError("The observations of a batch must all be given by name, or none.")
        return join([each_record(each, act, join) for each in batch])

    records: list[Any] = []
    each_record(obs, records.append, list)
    derived = iter(derived_for(space, records))
    rows: Rows = each_record(obs, lambda record: _by_name(space, record, next(derived)), joined)
    return rows


def _empty_axes(obs: Any) -> tuple[int, ...]:
    """With no context, anything is one observation, but for a frame or a list of empty ones."""
    if hasattr(obs, "columns"):
        return (len(obs),)
    if isinstance(obs, np.ndarray) and obs.dtype != object:
        return obs.shape[:-1]
    if not isinstance(obs, list | tuple | np.ndarray) or not len(obs) or np.isscalar(obs[0]):
        return ()
    return (len(obs), *_empty_axes(obs[0]))


def _assembled(space: ObservationSpace, pieces: list[np.ndarray], axes: tuple[int, ...]) -> Rows:
    count, split, fills = prod(axes), len(space.fields), space.filling is not None
    numbers = [_numbers(*pair, fills) for pair in zip(space.fields, pieces, strict=False)]
    pixels = list(map(_pixels, space.images, pieces[split:])) or [np.zeros((count, 0), np.uint8)]
    unknown = tuple(
        (row, at, _word(piece.flat[row]))
        for field, at, piece, codes in zip(
            space.fields, field_offsets(space.fields), pieces, numbers, strict=False
        )
        if field.categories is not None
        for row in np.flatnonzero(codes < 0).tolist()
    )
    joined_numbers = np.hstack(numbers or [np.zeros((count, 1), np.float32)])
    return Rows(joined_numbers, np.hstack(pixels), axes, unknown=unknown)


def _by_position(space: ObservationSpace, obs: Any) -> tuple[list[np.ndarray], tuple[int, ...]]:
    values = np.asarray(obs, object if space.vocabularies else None)
    size, most_axes = space.raw_size + space.pixels, 1 + (space.history > 1)
    for form in (space.shape, (size,), *([()] if size == 1 else [])):
        count = values.ndim - len(form)
        if 0 <= count <= most_axes and values.shape[count:] == form:
            edges = field_offsets(space.fields + space.images)[1:]
            return np.split(values.reshape(-1, size), edges, axis=1), values.shape[:count]
    by_name = f" By name it takes {listing(space.raw_names)}." if space.derivation else ""
    raise InputError(
        f"The policy takes an observation of shape {space.shape}, or a batch of them, "
        f"not an array of shape {values.shape}.{by_name}"
    )


def _by_name(space: ObservationSpace, obs: Any, derived: Derived) -> Rows:
    fields, given, absent = space.fields + space.images, {}, list(derived.absent)
    for field in fields:
        is_made = any(root in derived.columns for root in roots(field.column))
        value = look_up(derived.columns if is_made else obs, field)
        if value is not ABSENT and value is not None:
            given[field] = stacked(field, value, space.history)
        elif may_be_missing(space, field):
            absent += [field.name] * (value is ABSENT)
        elif is_made:
            raise InputError(f"The derived {printable(field.name)} is NULL for this observation.")
        else:
            raise InputError(
                f"The observation lacks {printable(field.name.removeprefix('-'))}. "
                f"The policy takes {listing(space.raw_names)}."
            )
    if absent:
        check_spelling(space, obs, absent)
    # A blank may stand for a whole cell or batch, so its shape says least.
    axes = (len(obs),) if hasattr(obs, "columns") else derived.axes
    if telling := [f for f in given if not is_blank(given[f])] or (not axes and list(given)):
        first = given[telling[0]]
        axes = first.shape[: max(first.ndim - len(telling[0].shape), 0)]
    pieces = []
    for field in fields:
        piece = given.get(field, np.array(None))
        if field in space.fields and piece.shape in ((), axes) and is_blank(piece):
            piece = np.full(axes + field.shape, None)
        is_turned = len(field.shape) > 1 and piece.shape[len(axes) :] != field.shape
        if piece.size != field.size * prod(axes) or is_turned:
            raise InputError(
                f"{printable(field.name)} should have shape {field.shape}, not {piece.shape}."
            )
        pieces.append(piece)
    rows = _assembled(space, pieces, axes)
    if not space.derivation:
        return rows
    cells = derived.inputs if derived.axes == axes else {}
    inputs = ({name: each[row] for name, each in cells.items()} for row in range(prod(axes)))
    return replace(rows, inputs=tuple(inputs))


def _pixels(image: Field, values: np.ndarray) -> np.ndarray:
    pixels = values.astype(np.uint8, copy=False)
    if pixels is not values and (pixels != values).any():
        raise InputError(f"{printable(image.name)} must hold whole numbers from 0 to 255.")
    return pixels.reshape(-1, image.size)


def _numbers(field: Field, values: np.ndarray, fills: bool) -> np.ndarray:
    if field.categories is not None:
        return category_codes(field, values.ravel()).reshape(-1, 1)
    if fills and values.dtype.kind in "OU":
        values = np.array([np.nan if is_missing(each) else each for each in values.flat], object)
    return values.astype(np.float32).reshape(-1, field.size)


def category_codes(field: Field, values: Iterable[object]) -> np.ndarray:
    """None and NaN are the empty category."""
    words, known = list(map(_word, values)), field.categories or ()
    if unknown := sorted(set(words) - set(known)):
        warnings.warn(
            f"{printable(field.name)} was never {listing(unknown, 3)} in the log; "
            "the policy treats that as none of its categories.",
            stacklevel=2,
        )
    return positions(words, known).astype(np.float32)


def _word(value: object) -> str:
    return "" if is_missing(value, in_words=False) else category_text(value)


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
