"""Who gets the cores in an update: torch's threads, or the kernels' own, which share them better.

Torch's threads all meet after each kernel, so one that has lost its core holds up the rest. They
are therefore left asleep unless a loss has a kernel of torch's that is large enough to need them.
"""

from collections.abc import Iterable

from offbeat.learners.fast.kernels.calls import in_use, thread_count, threads_at_hand
from offbeat.learners.fast.recording import Kernel, tensors_in

_GRAIN = 32_768  # numbers: torch shares out no elementwise kernel or sum that is smaller
_JOINS = ("cat", "copy_")
# These are small beside the dense layers that they follow, unless many threads share those.
_BY_ROW, _MOST_BY_ROW = ("relu", "threshold_backward", "native_layer_norm"), 1 << 19
_NORM_GRADIENT = "native_layer_norm_backward"


class TorchThreads:
    """Within the block, torch has one thread or all. The kernels keep all."""

    def __init__(self, are_wanted: bool) -> None:
        self._are_wanted = are_wanted

    def __enter__(self) -> None:
        threads, self._library = threads_at_hand(), in_use.get()
        if self._library:
            self._token = thread_count.set(threads)
            self._before = self._library.swap_torch_threads(threads if self._are_wanted else 1)

    def __exit__(self, *error: object) -> None:
        if self._library:
            self._library.swap_torch_threads(self._before)
            thread_count.reset(self._token)


def need_torch_threads(kernels: Iterable[Kernel]) -> bool:
    """By sizes alone. If not, the count of threads changes no result either."""
    for kernel in (each for each in kernels if each.operator.namespace != "offbeat"):
        tensors, name = tensors_in((kernel.arguments, kernel.result)), kernel.operator._opname
        # With a learned scale, a layer norm's gradient adds up over the rows.
        is_by_row = name in _BY_ROW or (
            name == _NORM_GRADIENT and not any(kernel.arguments[-1][1:])
        )
        most = _MOST_BY_ROW // threads_at_hand() if is_by_row else _GRAIN
        if name not in _JOINS and any(each.numel() > max(most, _GRAIN) for each in tensors):
            return True
    return False
