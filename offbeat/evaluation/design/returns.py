"""The return that policies are judged by, and how far ahead a log shows it."""

from collections import Counter
from dataclasses import dataclass

import numpy as np

from offbeat.errors import InputError

_FEW_CUT, _MOST_CUT = 0.1, 0.25  # shares of the episodes
_WELL_FOLLOWED, _BARELY_FOLLOWED = 0.25, 0.1  # chances of not having been cut off yet


@dataclass(frozen=True)
class ReturnDefinition:
    """The return over an episode's first `horizon` steps, discounted by `gamma`.

    Every estimate, the logged baseline and a checking rollout all measure this.
    """

    gamma: float
    horizon: int

    def __post_init__(self) -> None:
        if not 0 <= self.gamma <= 1 or self.horizon < 1:
            raise InputError("gamma must be from 0 to 1, and horizon at least 1.")

    @property
    def span(self) -> float:
        """The return of a reward of 1 at every step."""
        return float(self.remaining(np.zeros(1))[0])

    def remaining(self, step: np.ndarray) -> np.ndarray:
        left = np.maximum(self.horizon - step, 0).astype(np.float64)
        return left if self.gamma == 1 else (1 - self.gamma**left) / (1 - self.gamma)

    def clock(self, step: np.ndarray) -> np.ndarray:
        """The share of the return still to come, the time, and the nearness of the end."""
        left = np.maximum(self.horizon - step, 1)
        parts = self.remaining(step) / self.span, 2 * step / self.horizon - 1, 1 / left
        return np.stack(parts, axis=1, dtype=np.float32)

    def __str__(self) -> str:
        discount = "" if self.gamma == 1 else f", discounted by {self.gamma:g}"
        return "reward" if self.horizon == 1 else f"return over {self.horizon:,} steps{discount}"


def settle_horizon(
    wanted: int | None, limit: int | None, terminated: Counter[int], cut: Counter[int]
) -> int:
    """By default, as many steps as the log follows enough of its episodes for. Keys are lengths."""
    total, longest = terminated.total() + cut.total(), max([*terminated, *cut], default=1)

    def shown(most_cut: float, least_followed: float) -> float:
        """The length beyond which many were cut off, and few that went on were followed."""
        allowed, followed, going = max(int(most_cut * total), total > 2), 1.0, total
        for length in sorted({*terminated, *cut}):
            going -= terminated[length] + cut[length]
            followed *= going / (going + cut[length]) if cut[length] else 1
            if (allowed := allowed - cut[length]) < 0 and followed < least_followed:
                return length
        return np.inf

    if wanted is None:
        return max(int(min(longest, limit or longest, shown(_FEW_CUT, _WELL_FOLLOWED))), 1)
    if wanted > (most := shown(_MOST_CUT, _BARELY_FOLLOWED)):
        short = sum(count for length, count in cut.items() if length < wanted)
        raise InputError(
            f"--horizon {wanted}: {short:,} of the {total:,} episodes were cut off sooner, so the "
            f"log does not show that return. Use {most:.0f} or less."
        )
    return wanted


def share_lasting(steps: int, terminated: Counter[int], cut: Counter[int]) -> float:
    """The Kaplan-Meier estimate of the share of episodes that do not terminate within `steps`."""
    going, share = terminated.total() + cut.total(), 1.0
    for length in sorted(each for each in {*terminated, *cut} if each <= steps):
        share *= 1 - terminated[length] / going
        going -= terminated[length] + cut[length]
    return share
