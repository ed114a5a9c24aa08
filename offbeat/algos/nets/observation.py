"""A batch of observations, as networks take it."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from torch import Tensor

from offbeat.core.spaces import parts_of


class Observation(NamedTuple):
    """With a history, each row holds its observations end to end, oldest first."""

    numbers: Tensor
    pixels: Tensor | None = None  # uint8
    mask: Tensor | None = None  # true for each action that is allowed

    def allowed(self, scores: Tensor) -> Tensor:
        """A score for each action, with minus infinity for the forbidden ones."""
        return scores if self.mask is None else scores.masked_fill(~self.mask, -math.inf)

    def mapped(self, change: Callable[[Tensor], Tensor]) -> "Observation":
        """With each part changed alike, such as cut down to some rows."""
        pixels, mask = (None if part is None else change(part) for part in self[1:])
        return Observation(change(self.numbers), pixels, mask)


class Offer(Observation):
    """An observation with each row's candidates. Its mask marks the places that hold one."""

    candidates: Tensor  # (rows, places, features), in the log's units


def observation(
    numbers: Tensor, pixels: Tensor | None, mask: Tensor | None, candidates: Tensor | None = None
) -> Observation:
    if candidates is None:
        return Observation(numbers, pixels, mask)
    offer = Offer(numbers, pixels, mask)
    offer.candidates = candidates
    return offer


def with_observations(columns: Mapping[str, Tensor]) -> dict[str, Any]:
    """The columns, with the parts of `obs`, `next_obs` and `final_obs` put together."""
    batch: dict[str, Any] = dict(columns)
    for name in ("obs", "next_obs", "final_obs"):
        if name in batch:
            batch[name] = observation(*(batch.pop(part, None) for part in parts_of(name)))
    return batch
