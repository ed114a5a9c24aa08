"""From recorded kernels to a list of calls on fixed buffers: what a CUDA graph is to a GPU.

Nothing is allocated and no view is made in a replay. Its results have the bits of the eager ones.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tag, Tensor
from torch.utils._pytree import tree_leaves

from offbeat.kernels.chain import BACKWARD, BINDERS
from offbeat.learners.recording import Kernel, memories

Call = Callable[[], object]

_aten = torch.ops.aten
_FILLS = {"ones_like", "zeros_like", "full_like", "new_zeros", "new_ones", "lift_fresh_copy"}
_ARITHMETIC = {_aten.add, _aten.sub, _aten.mul, _aten.div}
# `torch.mul` and its like take half as long to call as `torch.ops.aten.mul.out`.
_QUICK = {
    *("add", "sub", "mul", "div", "neg", "exp", "log", "tanh", "pow", "clamp", "where", "amin"),
    *("mm", "bmm", "cat", "stack", "gt", "lt", "ge", "le", "eq", "abs", "logical_and", "gather"),
}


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
        self.calls = [_call_for(kernel) for kernel in _without_joins(kernels, used)]

    def __call__(self, inputs: Mapping[str, Tensor]) -> Sequence[Tensor]:
        for name, buffer in self._inputs.items():
            buffer.copy_(inputs[name])
        for call in self.calls:
            call()
        return self._results


def _without_constants(kernels: Sequence[Kernel], results: set[int]) -> list[Kernel]:
    """A backward pass begins with several kernels whose results never change."""
    changing = results.union(*(kernel.overwrites() for kernel in kernels))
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
    """Let the C kernels write gradients straight into the flat tensor that they are copied to."""
    sources = {
        memory: (kernel.result, index)
        for kernel in kernels
        if kernel.operator is BACKWARD
        for index, memory in enumerate(memories(kernel.result))
        if index and used[memory] == 1
    }

    def copies(pieces: list[Tensor], joined: Tensor) -> Iterator[Kernel]:
        places = joined.split([piece.shape[-1] for piece in pieces], -1)
        for piece, place, memory in zip(pieces, places, memories(pieces), strict=True):
            results, index = sources.get(memory, (None, 0))
            if results and piece.is_contiguous() and piece.numel() == results[index].numel():
                results[index] = place.view(results[index].shape)
            else:
                yield Kernel(_aten.copy_.default, (place, piece), {}, place)

    kept: list[Kernel] = []
    for kernel in kernels:
        is_join = kernel.operator is _aten.cat.default and kernel.arguments[1:] == (-1,)
        if is_join and not sources.keys().isdisjoint(kernel.reads()):
            kept += copies(kernel.arguments[0], kernel.result)
        else:
            kept.append(kernel)
    return kept


def _call_for(kernel: Kernel) -> Call:
    operator, arguments, options, result = kernel
    if operator in BINDERS:
        return BINDERS[operator](result, *arguments)
    if operator is _aten.copy_.default:
        return partial(Tensor.copy_, *arguments, **options)
    if operator._schema.is_mutable and set(memories(result)) <= set(kernel.reads()):
        return partial(operator._op, *arguments, **options)
    if operator.overloadpacket in _ARITHMETIC and not options:
        first, second = arguments[:2]
        if isinstance(second, int | float) and first.dtype == result.dtype == torch.float32:
            # torch would otherwise make this tensor anew in each call.
            arguments = (first, torch.tensor(second, dtype=torch.float64).float(), *arguments[2:])
    if isinstance(result, Tensor) and (form := _form_with_output(operator)):
        if operator._opname in _QUICK:
            return partial(getattr(torch, operator._opname), *arguments, **options, out=result)
        return partial(form._op, *arguments, **options, **{form._schema.arguments[-1].name: result})

    def run_and_copy() -> None:
        found = tree_leaves(operator(*arguments, **options))
        for buffer, values in zip(tree_leaves(result), found, strict=True):
            if isinstance(buffer, Tensor):
                buffer.copy_(values)

    return run_and_copy


@cache
def _form_with_output(operator: Any) -> Any:
    """The overload that takes the same arguments, and then a tensor to write into."""

    def signature(arguments: Sequence[Any]) -> list[tuple[str, str]]:
        return [(each.name, str(each.type)) for each in arguments]

    packet, wanted = operator.overloadpacket, signature(operator._schema.arguments)
    for form in (getattr(packet, name) for name in packet.overloads()):
        arguments = form._schema.arguments
        if arguments and arguments[-1].is_out and signature(arguments[:-1]) == wanted:
            return form
    return None
