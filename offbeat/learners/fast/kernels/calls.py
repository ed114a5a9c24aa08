"""From tensors to the C functions. Leading axes, at most two, count independent copies.

A bound call holds the addresses of its tensors, and may be run any number of times.
"""

import ctypes
from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar

import torch
from torch import Tensor

in_use: ContextVar[ctypes.CDLL | None] = ContextVar("kernels", default=None)
thread_count: ContextVar[int] = ContextVar("threads", default=0)  # while torch is held to fewer

Call = Callable[[], None]

_ABSENT = (0,) * 5


def threads_at_hand() -> int:
    return thread_count.get() or torch.get_num_threads()


def forward_results(x: Tensor, parameters: Sequence[Tensor]) -> list[Tensor]:
    """Room for each layer's output. `parameters` alternates weights and biases."""
    return [x.new_empty((*x.shape[:-1], bias.shape[-1])) for bias in parameters[1::2]]


def bind_forward(results: Sequence[Tensor], x: Tensor, parameters: Sequence[Tensor]) -> Call:
    table = _header(results[-1], None, len(results))
    for own, weight, bias in zip((x, *results), parameters[::2], parameters[1::2], strict=False):
        table += (*weight.shape[-2:], *_matrix(own), *_matrix(weight), *_vector(bias))
        table += _ABSENT * 2
    return _Bound("forward", table, (x, *results, *parameters))


def backward_results(
    gradient: Tensor, inputs: Sequence[Tensor], weights: Sequence[Tensor], of_x: bool, of_rest: bool
) -> list[Tensor]:
    """Room for the gradient of the first input, and then of each weight and bias."""
    results = [gradient.new_empty(inputs[0].shape if of_x else 0)]
    for shape in (weight.shape for weight in weights if of_rest):
        results += gradient.new_empty(shape), gradient.new_empty((*shape[:-2], shape[-1]))
    return results


def bind_backward(
    results: Sequence[Tensor],
    gradient: Tensor,
    inputs: Sequence[Tensor],
    weights: Sequence[Tensor],
    of_x: bool,
    of_rest: bool,
) -> Call:
    """`gradient` is that of the last output."""
    if not gradient.is_contiguous():
        raise ValueError("The kernels need a contiguous gradient.")
    table = _header(gradient, results[0] if of_x else None, len(weights))
    for index, (own, weight) in enumerate(zip(inputs, weights, strict=True), 1):
        table += (*weight.shape[-2:], *_matrix(own), *_matrix(weight), *_ABSENT)
        if of_rest:
            table += (*_matrix(results[2 * index - 1]), *_vector(results[2 * index]))
        else:
            table += _ABSENT * 2
    return _Bound("backward", table, (gradient, *results, *inputs, *weights))


class _Bound:
    def __init__(self, name: str, table: Sequence[int], tensors: Iterable[Tensor]) -> None:
        self._name, self._function = name, getattr(in_use.get(), name)
        self._table, self._kept_alive = (ctypes.c_int64 * (1 + len(table)))(0, *table), tensors

    def __call__(self) -> None:
        self._table[0] = threads_at_hand()
        if self._function(self._table):
            raise MemoryError(f"There is no memory for the {self._name} pass.")


def _header(y: Tensor, x_gradient: Tensor | None, length: int) -> list[int]:
    """A `Chain` of dense.c, from after its `threads` to before its layers."""
    members, copies, rows, _ = (1, 1, *y.shape)[-4:]
    wanted = _ABSENT if x_gradient is None else _matrix(x_gradient)
    return [members, copies, rows, length, *_matrix(y), *wanted]


def _matrix(tensor: Tensor) -> tuple[int, ...]:
    """A `Tensor` of dense.c. Axes that are absent have a stride of 0."""
    return tensor.data_ptr(), *(0, 0, *tensor.stride())[-4:]


def _vector(tensor: Tensor) -> tuple[int, ...]:
    member, copy, _ = (0, 0, *tensor.stride())[-3:]
    return tensor.data_ptr(), member, copy, 0, 1
