"""Raw observations, in the forms that callers have them, as rows of numbers."""

import re
import unicodedata
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np

from offbeat.errors import InputError, listing, printable
from offbeat.spaces import Field, ObservationSpace, field_offsets

WHOLE_WITH_DECIMALS = r"^(-?[0-9]+)\.0+$"


def observation_rows(space: ObservationSpace, obs: Any) -> tuple[np.ndarray, bool]:
    """A (rows, size) float32 array, and whether `obs` was a single observation."""
    try:
        with np.errstate(over="ignore"):
            by_name = isinstance(obs, Mapping) or hasattr(obs, "columns")
            rows, single = _from_columns(space, obs) if by_name else _from_array(space, obs)
    except InputError:
        raise
    except (TypeError, ValueError) as error:
        raise InputError(f"The observation cannot be read as numbers: {error}") from None
    if not np.isfinite(rows).all():
        row = int(np.isfinite(rows).all(axis=1).argmin())
        raise InputError(f"Observation {row} holds a NaN or infinite value.")
    return rows, single


def _from_array(space: ObservationSpace, obs: Any) -> tuple[np.ndarray, bool]:
    if isinstance(obs, list | tuple) and obs and isinstance(obs[0], Mapping):
        return np.concatenate([_from_columns(space, each)[0] for each in obs]), False
    values = np.asarray(obs, object if space.vocabularies else np.float32)
    forms = {space.shape, (space.size,)} | ({()} if space.size == 1 else set())
    single = values.shape in forms
    if not single and (not values.ndim or values.shape[1:] not in forms):
        raise InputError(
            f"The policy takes an observation of shape {space.shape}, or a batch of them, "
            f"not an array of shape {values.shape}."
        )
    values = values.reshape(-1, space.size)
    if not space.vocabularies:
        return values, single
    pieces = np.split(values, field_offsets(space.fields)[1:], axis=1)
    return np.hstack([_numbers(*pair) for pair in zip(space.fields, pieces, strict=True)]), single


def _from_columns(space: ObservationSpace, obs: Any) -> tuple[np.ndarray, bool]:
    pieces = [np.asarray(_look_up(obs, field, space)) for field in space.fields]
    single = pieces[0].ndim <= len(space.fields[0].shape)
    for field, piece in zip(space.fields, pieces, strict=True):
        if piece.size != field.size * (1 if single else len(pieces[0])):
            raise InputError(
                f"{printable(field.name)} should have shape {field.shape}, not {piece.shape}."
            )
    return np.hstack([_numbers(*pair) for pair in zip(space.fields, pieces, strict=True)]), single


def _look_up(obs: Any, field: Field, space: ObservationSpace) -> Any:
    # A log's one column of maps is given either under its name or as the map itself.
    for path in ((field.column, *field.keys), field.keys, (field.name,)):
        value = obs
        try:
            for key in path:
                value = value[int(key)] if isinstance(value, tuple) else _by_text(value, key)
        except (KeyError, IndexError, TypeError):
            continue
        if path:
            return value
    names = listing(each.name for each in space.fields)
    raise InputError(f"The observation lacks {printable(field.name)}. The policy takes {names}.")


def _by_text(mapping: Any, key: str) -> Any:
    return mapping[key if key in mapping or not key.isdecimal() else int(key)]


def _numbers(field: Field, values: np.ndarray) -> np.ndarray:
    if field.categories is None:
        return values.astype(np.float32).reshape(-1, field.size)
    codes = {word: code for code, word in enumerate(field.categories)}
    words = [category_text(value) for value in values.ravel()]
    if unknown := sorted(set(words) - codes.keys()):
        warnings.warn(
            f"{printable(field.name)} was never {listing(unknown, 3)} in the log; "
            "the policy treats that as none of its categories.",
            stacklevel=2,
        )
    return np.array([codes.get(word, -1) for word in words], np.float32).reshape(-1, 1)


def category_text(value: object) -> str:
    """A category's one spelling, both when a log is prepared and when a policy acts."""
    if isinstance(value, bool | np.bool_):
        return str(value).lower()
    if isinstance(value, float | np.floating) and float(value).is_integer():
        return str(int(value))
    text = value.decode(errors="replace") if isinstance(value, bytes) else str(value)
    return re.sub(WHOLE_WITH_DECIMALS, r"\1", unicodedata.normalize("NFC", text.strip()))
