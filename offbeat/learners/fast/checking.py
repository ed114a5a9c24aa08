"""When a replay is compared with eager torch, and the way back from such a trial."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from offbeat.learners.backend import current_call
from offbeat.learners.randomness import default_generator

CHECK_PERIOD = 256  # replays; a check costs little more than one update


class Checks:
    """A replay does not see a change in Python state, such as a callback makes between calls."""

    def __init__(self) -> None:
        self._call: object = None
        self._replays = 0

    def is_due(self) -> bool:
        """At a call's first replay, at the 2nd, 4th, 8th and so on, and then once in a period."""
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            return False
        self._replays += 1
        earlier, self._call = self._call, current_call.get()
        is_new_call = self._call is None or self._call is not earlier
        return is_new_call or self._replays.bit_count() == 1 or self._replays % CHECK_PERIOD == 0


def bookmark(state: Sequence[Tensor]) -> Callable[[], None]:
    """What puts `state` back as it is now, and the generator that dropout draws from."""
    generator = default_generator(state[0].device if state else torch.device("cpu"))
    saved, drawn = [each.clone() for each in state], generator.get_state()

    def rewind() -> None:
        generator.set_state(drawn)
        for tensor, before in zip(state, saved, strict=True):
            if not tensor.equal(before):
                tensor.copy_(before)

    return rewind


def relative_gap(found: Tensor, expected: Tensor) -> float:
    found, expected = (each.detach().double().nan_to_num(0, 0, 0) for each in (found, expected))
    return float((found - expected).norm() / expected.norm().clamp(min=1e-300))
