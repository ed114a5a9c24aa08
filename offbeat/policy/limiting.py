"""What a policy's actions are held to: their logged range, and the job's limits."""

from typing import Any

import numpy as np

from offbeat.core.spaces import Continuous, Discrete, Field, Mixed, field_offsets
from offbeat.core.spec import DataSpec
from offbeat.errors import InputError, printable
from offbeat.policy.lookup import ABSENT, in_latest

PREVIOUS = "previous_action"  # the entry of the state that `max_change` is measured from
ROUNDING = 2.0**-22  # a change stays this much of its terms short, which float32 cannot make up


class Limiter:
    """First the logged range, then the largest change, and last `min` and `max`, which so hold
    even after a previous action that lay outside them. NaN stands for no previous action.
    """

    def __init__(self, spec: DataSpec) -> None:
        self._space, self._fields = spec.actions, spec.action_fields
        self.size = self._space.size if isinstance(self._space, Continuous) else 1
        ends = np.tile([[-np.inf], [np.inf], [np.inf]], self.size)
        for limit in spec.limits:
            for row, end in enumerate((limit.low, limit.high, limit.change)):
                ends[row, limit.entry] = ends[row, limit.entry] if end is None else end
        self._ends, self._is_limited = ends, bool(spec.limits)
        self.low, self.high = _rounded(ends[0], np.inf), _rounded(ends[1], -np.inf)
        self.change = ends[2].astype(np.float32)
        self.has_memory = bool(np.isfinite(self.change).any())

    @property
    def previous_fields(self) -> dict[str, tuple[int, Field]]:
        """The columns that may hold the previous action, with each one's place in it."""
        return {
            previous_name(field): (at, field)
            for at, field in zip(field_offsets(self._fields), self._fields, strict=True)
            if np.isfinite(self.change[at : at + field.size]).any()
        }

    def previous_in(self, obs: Any, history: int, rows: int) -> np.ndarray:
        """What the observations say of the previous action."""
        previous = np.full((rows, self.size), np.nan, np.float32)
        for name, (at, field) in self.previous_fields.items():
            if (given := in_latest(obs, name, history)) is not ABSENT and given is not None:
                try:
                    cells = given.tolist() if hasattr(given, "tolist") else given
                    values = np.array(cells, np.float32).reshape(-1, field.size)
                    if history > 1 and len(values) > rows:  # a window of them for each row
                        values = values.reshape(rows, -1, field.size)[:, -1]
                    previous[:, at : at + field.size] = np.where(np.isinf(values), np.nan, values)
                except (TypeError, ValueError):
                    raise InputError(
                        f"{printable(name)} should hold numbers of shape {field.shape} in each row."
                    ) from None
        return previous

    def bounds(self, raw: np.ndarray, previous: np.ndarray | None) -> np.ndarray:
        """(2, rows, size): the least and the most, given the choices in the actions `raw`."""
        space = self._space
        assert isinstance(space, Continuous)
        ends = np.tile(np.array([[space.low], [space.high]], np.float32), (1, len(raw), 1))
        for choice in space.choices if isinstance(space, Mixed) else ():
            codes = raw[:, choice.entry].round().clip(0, len(choice.labels) - 1).astype(int)
            own = np.array([choice.low, choice.high], np.float32)[:, codes]
            ends = np.array([np.maximum(ends[0], own[0]), np.minimum(ends[1], own[1])])
        ends[1] = ends.max(axis=0)
        if previous is not None:
            is_limited = np.isfinite(self.change) & ~np.isnan(previous)
            change, centre = np.where(is_limited, self.change, 0), np.nan_to_num(previous)
            reach = (change - np.float32(ROUNDING) * (np.abs(centre) + change)).clip(0)
            ends = np.where(is_limited, ends.clip(centre - reach, centre + reach), ends)
        return ends.clip(self.low, self.high)

    def within(self, space: Discrete) -> np.ndarray:
        """The labels from `min` to `max`."""
        labels = np.array(space.labels, np.float64)
        return np.asarray((labels >= self._ends[0]) & (labels <= self._ends[1]))

    def check_mask(self, mask: Any) -> None:
        if isinstance(self._space, Discrete) and self._is_limited and mask is not None:
            has_room = (np.asarray(mask) & self.within(self._space)).any(axis=-1)
            if not has_room.all():
                raise InputError("The mask allows no action that lies within the policy's limits.")

    def lacking(self, previous: np.ndarray) -> list[str]:
        """The columns that would tell what some row's `max_change` is measured from."""
        fields = self.previous_fields.items()
        return [name for name, (at, f) in fields if np.isnan(previous[:, at : at + f.size]).any()]


def previous_name(field: Field) -> str:
    return "previous_" + "_".join((field.column, *field.keys)).replace(".", "_")


def _rounded(ends: np.ndarray, towards: float) -> np.ndarray:
    narrow = ends.astype(np.float32)
    is_outside = narrow < ends if towards > 0 else narrow > ends
    return np.where(is_outside, np.nextafter(narrow, np.float32(towards)), narrow)
