"""The noise or the state that a caller gives a policy, checked against what it declares."""

from collections.abc import Mapping
from math import prod
from typing import Any

import numpy as np
import torch
from torch import Tensor

from offbeat.errors import InputError, listing, printable

Entries = Mapping[str, Any] | None


def checked_entries(
    kind: str, given: Entries, defaults: Mapping[str, Tensor], axes: tuple[int, ...]
) -> dict[str, Tensor]:
    """Every entry, for each row. One is given either once for all the rows, or for each."""
    given = {} if given is None else given
    if not isinstance(given, Mapping) or given.keys() - defaults.keys():
        takes = f"a mapping with any of {listing(defaults)}" if defaults else "none"
        raise InputError(f"The {kind} does not fit this policy, which takes {takes}.")
    entries = {}
    for name, default in defaults.items():
        values = default
        if name in given:
            values = _checked(f"The {kind} {printable(name)}", given[name], default.numpy(), axes)
        entries[name] = values.expand(prod(axes), *default.shape).clone()
    return entries


def _checked(what: str, given: Any, default: np.ndarray, axes: tuple[int, ...]) -> Tensor:
    try:
        with np.errstate(all="ignore"):
            exact = np.asarray(given, np.float64)
            values = np.asarray(given, default.dtype)
    except (TypeError, ValueError, OverflowError) as error:
        raise InputError(f"{what} cannot be read as numbers: {error}") from None
    if values.shape not in (default.shape, axes + default.shape):
        raise InputError(f"{what} should have shape {axes + default.shape}, not {values.shape}.")
    fits = np.isfinite(values) if default.dtype.kind == "f" else values == exact
    if not (fits | (exact == default) | (np.isnan(exact) & np.isnan(default))).all():
        raise InputError(f"{what} holds a value that is no finite {default.dtype}.")
    return torch.tensor(values)
