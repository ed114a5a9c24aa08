"""Who gets the cores in an update: torch's threads, or the kernels' own, which share them better.

Torch's threads all meet after each kernel, so one that has lost its core holds up the rest. They
are therefore left asleep unless a loss has a kernel of torch's that is large enough to need them.
"""

import math
from collections.abc import Iterable

from torch import Tag

from offbeat.learners.fast.kernels.calls import in_use, thread_count, threads_at_hand
from offbeat.learners.fast.recording import Kernel, tensors_in

_GRAIN = 32_768  # numbers: torch shares out no elementwise kernel or sum that is smaller
_JOINS = {"cat", "copy_"}
# While they are small, these and the elementwise ones give the same bits on any count of threads.
# A batch norm, for one, does not.
_STEADY = {
    *("sum", "mean", "amin", "amax", "argmax", "min", "max", "stack", "gather", "index_select"),
    *("_softmax", "_softmax_backward_data", "_log_softmax", "_log_softmax_backward_data"),
    *("logsumexp", "_to_copy", "arange", "scalar_tensor", "lift_fresh_copy", "ones_like"),
    *("zeros", "zeros_like", "new_zeros", "select_backward", "slice_backward", "scatter_add"),
    *("full_like", "softplus_backward"),
}
# These are small beside the dense layers that they follow, unless many threads share those.
_BY_ROW, _MOST_BY_ROW = {"relu", "threshold_backward", "native_layer_norm"}, 1 << 19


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
    """By kinds and sizes alone. If not, the count of threads changes no result either."""
    return any(
        each.numel() > _most_for_one_thread(kernel)
        for kernel in kernels
        for each in tensors_in((kernel.arguments, kernel.result))
    )


def _most_for_one_thread(kernel: Kernel) -> float:
    operator, name = kernel.operator, kernel.operator._opname
    if operator.namespace == "offbeat" or name in _JOINS:
        return math.inf
    # With a learned scale, a layer norm's gradient adds up over the rows.
    is_plain_norm = name == "native_layer_norm_backward" and not any(kernel.arguments[-1][1:])
    if name in _BY_ROW or is_plain_norm:
        return max(_MOST_BY_ROW // threads_at_hand(), _GRAIN)
    return _GRAIN if name in _STEADY or Tag.pointwise in operator.tags else 0
