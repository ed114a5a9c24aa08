"""What every estimate, the logged baseline and a checking rollout all measure."""

from collections import Counter
from dataclasses import dataclass

import numpy as np

from offbeat.errors import InputError

_FEW_CUT, _MOST_CUT = 0.1, 0.25  # shares of the episodes


@dataclass(frozen=True)
class Yardstick:
    """The return over an episode's first `horizon` steps, discounted by `gamma`."""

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
    """By default, as many steps as the log shows of nearly all its episodes. Keys are lengths."""
    total, longest = terminated.total() + cut.total(), max([*terminated, *cut], default=1)

    def reached_by_all_but(share: float) -> float:
        allowed = max(int(share * total), total > 2)
        for length in sorted(cut):
            if (allowed := allowed - cut[length]) < 0:
                return length
        return np.inf

    if wanted is None:
        return max(int(min(longest, limit or longest, reached_by_all_but(_FEW_CUT))), 1)
    if wanted > (most := reached_by_all_but(_MOST_CUT)):
        short = sum(count for length, count in cut.items() if length < wanted)
        raise InputError(
            f"--horizon {wanted}: {short:,} of the {total:,} episodes were cut off sooner, so the "
            f"log does not show that return. Use {most:.0f} or less."
        )
    return wanted
