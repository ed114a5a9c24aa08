"""The cheapest way to call a recorded kernel again, with the same bits in the same buffers.

Most kernels of a loss work on a few hundred numbers, so calling them is nearly all their cost.
"""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from offbeat.kernels.chain import BINDERS
from offbeat.learners.recording import Kernel, memories, tensors_in

Call = Callable[[], object]

_SMALL = 1 << 15  # numbers, beyond which torch would use several threads
# NumPy is several times as quick to call, and IEEE 754 leaves these just one possible result.
_EXACT: dict[str, np.ufunc] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "neg": np.negative,
    "abs": np.abs,
    "copy_": np.positive,
    "gt": np.greater,
    "ge": np.greater_equal,
    "lt": np.less,
    "le": np.less_equal,
}
_POWERS: dict[float, np.ufunc] = {1: np.positive, 2: np.square}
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


def call_for(kernel: Kernel) -> Call:
    if kernel.operator in BINDERS:
        return BINDERS[kernel.operator](kernel.result, *kernel.arguments)
    return _by_numpy(kernel) or _by_torch(kernel) or partial(_run_and_copy, kernel)


def _by_numpy(kernel: Kernel) -> Call | None:
    operator, arguments, options, result, _ = kernel
    tensors = tensors_in(arguments)
    if operator.namespace != "aten" or options or not isinstance(result, Tensor) or not tensors:
        return None
    if result.numel() > _SMALL or any(each.dtype != torch.float32 for each in tensors):
        return None
    name = operator._opname
    if name == "cat" and all(each.ndim == result.ndim for each in tensors):
        axis = arguments[1] if len(arguments) > 1 else 0
        return partial(np.concatenate, [each.numpy() for each in tensors], axis, result.numpy())
    if name == "stack" and result.ndim == 1:
        return partial(np.concatenate, [each.numpy()[None] for each in tensors], 0, result.numpy())
    function = _EXACT.get(name)
    if name == "pow" and not isinstance(arguments[1], Tensor):
        function, arguments = _POWERS.get(arguments[1]), arguments[:1]
    if name == "copy_":
        arguments = arguments[1:]
    if function is None or function.nin != len(arguments):
        return None
    with np.errstate(over="ignore"):
        arrays = [e.numpy() if isinstance(e, Tensor) else np.array(e, "f4") for e in arguments]
    return partial(function, *arrays, result.numpy())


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
