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
        self._ends = ends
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

    def allowed(self, mask: np.ndarray | None, previous: np.ndarray | None, rows: int) -> Any:
        """For discrete actions, the mask without the labels that would break a limit."""
        assert isinstance(self._space, Discrete)
        labels, (low, high, change) = np.array(self._space.labels, np.float64), self._ends
        allowed = np.tile((labels >= low) & (labels <= high), (rows, 1))
        allowed &= True if mask is None else mask
        if not allowed.any(axis=1).all():
            raise InputError("The mask allows no action that lies within the policy's limits.")
        if previous is None:
            return allowed
        distance = np.where(allowed, np.nan_to_num(np.abs(labels - previous)), np.inf)
        slack = ROUNDING * np.abs(labels).max()  # the previous one was kept as a float32
        return distance <= np.maximum(change + slack, distance.min(axis=1, keepdims=True))


def previous_name(field: Field) -> str:
    return "previous_" + "_".join((field.column, *field.keys)).replace(".", "_")


def _rounded(ends: np.ndarray, towards: float) -> np.ndarray:
    narrow = ends.astype(np.float32)
    is_outside = narrow < ends if towards > 0 else narrow > ends
    return np.where(is_outside, np.nextafter(narrow, np.float32(towards)), narrow)
