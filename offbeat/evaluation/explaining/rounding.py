"""Numbers as a person would write them."""

import math
from collections.abc import Iterator


def round_numbers(near: float, size: float) -> Iterator[list[float]]:
    """The two neighbours of `near` on ever finer grids, from one as coarse as `size`."""
    top = math.ceil(math.log10(max(abs(size), abs(near)) or 1))
    for power in range(top, top - 17, -1):
        for digit, exponent in ((1, power), (5, power - 1)):
            steps = near / float(f"{digit}e{exponent}")
            both = (float(f"{digit * side(steps)}e{exponent}") for side in (math.floor, math.ceil))
            yield sorted(both, key=lambda each: abs(each - near))


def roundest(near: float, low: float, high: float) -> float:
    fitting = (n for pair in round_numbers(near, high - low) for n in pair if low <= n <= high)
    return next(fitting, float(near))
