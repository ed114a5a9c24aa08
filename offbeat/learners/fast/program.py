"""From recorded kernels to a list of calls on fixed buffers: what a CUDA graph is to a GPU.

A replay makes no views and hardly allocates. Its results have the bits of the eager ones.
"""

from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tag, Tensor

from offbeat.learners.fast.kernels.chain import BACKWARD
from offbeat.learners.fast.quick_calls import calls_for
from offbeat.learners.fast.recording import Kernel, memories, overwritten

_aten = torch.ops.aten
_FILLS = {"ones_like", "zeros_like", "full_like", "new_zeros", "new_ones", "lift_fresh_copy"}


class Program:
    """Each call overwrites the results of the one before."""

    def __init__(
        self, kernels: Sequence[Kernel], inputs: Mapping[str, Tensor], results: Sequence[Tensor]
    ) -> None:
        used = Counter(memories(results))
        kernels = _without_constants(kernels, set(used))
        used.update(memory for kernel in kernels for memory in kernel.reads())
        self._inputs = {n: each.detach() for n, each in inputs.items() if used[memories(each)[0]]}
        self._results = results
        self.calls = calls_for(_without_joins(kernels, used))

    def __call__(self, inputs: Mapping[str, Tensor]) -> Sequence[Tensor]:
        for name, buffer in self._inputs.items():
            buffer.copy_(inputs[name])
        with np.errstate(all="ignore"):
            for call in self.calls:
                call()
        return self._results


def _without_constants(kernels: Sequence[Kernel], results: set[int]) -> list[Kernel]:
    """A backward pass begins with several kernels whose results never change."""
    changing = results | overwritten(kernels)
    constant, kept = set[int](), []
    for kernel in kernels:
        operator, made = kernel.operator, memories(kernel.result)
        if (
            operator.namespace == "aten"
            and (operator._opname in _FILLS or constant.issuperset(kernel.reads()))
            and not operator._schema.is_mutable
            and Tag.nondeterministic_seeded not in operator.tags
            and changing.isdisjoint(made)
        ):
            constant.update(made)
        else:
            kept.append(kernel)
    return kept


def _without_joins(kernels: Sequence[Kernel], used: Counter[int]) -> list[Kernel]:
    """Point the C kernels' gradients into the flat tensor that `Differentiated` joins them in."""
    sources = {
        memory: (kernel.result, index)
        for kernel in kernels
        if kernel.operator is BACKWARD
        for index, memory in enumerate(memories(kernel.result))
        if index and used[memory] == 1
    }
    kept: list[Kernel] = []
    for kernel in kernels:
        is_join = kernel.operator is _aten.cat.default and kernel.arguments[1:] == (-1,)
        if not is_join or sources.keys().isdisjoint(kernel.reads()):
            kept.append(kernel)
            continue
        pieces = kernel.arguments[0]
        places = kernel.result.split([piece.shape[-1] for piece in pieces], -1)
        for piece, place, memory in zip(pieces, places, memories(pieces), strict=True):
            results, index = sources.get(memory, ([], 0))
            is_whole = results and piece.is_contiguous() and piece.numel() == results[index].numel()
            if is_whole and place.dtype == piece.dtype:
                results[index] = place.view(results[index].shape)
            else:
                kept.append(Kernel(_aten.copy_.default, (place, piece), {}, place))
    return kept
