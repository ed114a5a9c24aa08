"""The cheapest way to call a recorded kernel again, with the same bits in the same buffers.

Most kernels of a loss work on a few hundred numbers, so calling them is nearly all their cost.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import cache, partial
from itertools import groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor

from offbeat.learners.fast.exact_steps import steps_for
from offbeat.learners.fast.kernels.calls import in_use
from offbeat.learners.fast.kernels.chain import BINDERS
from offbeat.learners.fast.kernels.pointwise import Step, Steps
from offbeat.learners.fast.recording import Kernel, memories, tensors_in

Call = Callable[[], object]

# Without the C kernels, NumPy is still several times as quick to call as torch.
_UFUNCS: dict[str, np.ufunc] = {
    "copy": np.positive,
    "neg": np.negative,
    "abs": np.abs,
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "gt": np.greater,
    "ge": np.greater_equal,
    "lt": np.less,
    "le": np.less_equal,
}
# `torch.sum` and its like take half as long to call as `torch.ops.aten.sum.IntList_out`.
_PUBLIC = {
    *("add", "sub", "mul", "div", "neg", "exp", "log", "tanh", "pow", "clamp", "where", "amin"),
    *("mm", "bmm", "cat", "stack", "eq", "logical_and", "gather"),
}
# Others, such as `mse_loss`, may use their output as scratch space of another size.
_KEEP_THEIR_OUTPUT = {
    *_PUBLIC,
    "sum",
    "mean",
    "amax",
    "addmm",
    "threshold_backward",
    "tanh_backward",
}


def calls_for(kernels: Iterable[Kernel]) -> list[Call]:
    calls: list[Call] = []
    planned = ((kernel, _quick_steps(kernel)) for kernel in kernels)
    for has_steps, run in groupby(planned, lambda pair: bool(pair[1])):
        if not has_steps:
            calls += (_call_for(kernel) for kernel, _ in run)
            continue
        steps = [step for _, own in run for step in own]
        calls += [Steps(steps)] if in_use.get() else map(_by_numpy, steps)
    return calls


def _quick_steps(kernel: Kernel) -> list[Step]:
    steps = steps_for(kernel)
    return steps if in_use.get() or all(map(_suits_numpy, steps)) else []


def _suits_numpy(step: Step) -> bool:
    compares = step.operation in ("gt", "ge", "lt", "le")
    numbers = step.operands if compares else (step.result, *step.operands)
    return step.operation in _UFUNCS and all(each.dtype == torch.float32 for each in numbers)


def _by_numpy(step: Step) -> Call:
    return partial(_UFUNCS[step.operation], *map(Tensor.numpy, (*step.operands, step.result)))


def _call_for(kernel: Kernel) -> Call:
    if kernel.operator in BINDERS:
        return BINDERS[kernel.operator](kernel.result, *kernel.arguments)
    return _by_torch(kernel) or partial(_run_and_copy, kernel)


def _by_torch(kernel: Kernel) -> Call | None:
    operator, arguments, options, result, _ = kernel
    if operator._schema.is_mutable and set(memories(result)) <= set(kernel.reads()):
        return partial(operator._op, *arguments, **options)
    if operator.namespace != "aten" or operator._opname not in _KEEP_THEIR_OUTPUT:
        return None
    if operator in (torch.ops.aten.sum.dim_IntList, torch.ops.aten.mean.dim):
        return partial(getattr(torch, operator._opname), *arguments, **options, out=result)
    if not isinstance(result, Tensor) or not (form := _form_with_output(operator)):
        return None
    if operator._opname in _PUBLIC:
        return partial(getattr(torch, operator._opname), *arguments, **options, out=result)
    return partial(form._op, *arguments, **options, **{form._schema.arguments[-1].name: result})


def _run_and_copy(kernel: Kernel) -> None:
    with torch.set_grad_enabled(kernel.grad_mode):
        found = kernel.operator(*kernel.arguments, **kernel.options)
    if isinstance(found, Tensor):
        kernel.result.copy_(found)
        return
    for buffer, values in zip(tensors_in(kernel.result), tensors_in(found), strict=True):
        buffer.copy_(values)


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
