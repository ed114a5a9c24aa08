"""Small elementwise steps on float32 and boolean tensors, many in one call to C."""

import ctypes
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from offbeat.learners.fast.kernels.calls import in_use

AXES = 4
# How many operands each takes, in the order of pointwise.c.
OPERATIONS = {
    **dict.fromkeys(("copy", "neg", "abs"), 1),
    **dict.fromkeys(("add", "sub", "mul", "div", "minimum"), 2),
    **dict.fromkeys(("gt", "ge", "lt", "le", "eq", "logical_and"), 2),
    **dict.fromkeys(("where", "clamp"), 3),
}


class Step(NamedTuple):
    operation: str
    result: Tensor
    operands: Sequence[Tensor]  # they broadcast to the result

    @property
    def is_possible(self) -> bool:
        """C checks nothing. It also reads as it writes, so an overlap has to be exact."""
        result, memory = self.result, self.result.untyped_storage().data_ptr()
        return (
            OPERATIONS.get(self.operation) == len(self.operands)
            and all(map(_is_plain, (result, *self.operands)))
            and all(
                each.untyped_storage().data_ptr() != memory or each.is_set_to(result)
                for each in self.operands
            )
        )


class Steps:
    """Runs them in order. It holds the addresses of their tensors."""

    def __init__(self, steps: Sequence[Step]) -> None:
        table = [number for step in steps for number in _row(step)]
        self._function = getattr(in_use.get(), "pointwise")  # noqa: B009
        self._table, self._steps = (ctypes.c_int64 * len(table))(*table), steps

    def __call__(self) -> None:
        self._function(self._table, len(self._steps))


def _is_plain(tensor: Tensor) -> bool:
    return tensor.is_cpu and tensor.dtype in (torch.float32, torch.bool) and tensor.ndim <= AXES


def _row(step: Step) -> list[int]:
    """A `Step` of pointwise.c, with the longest axis in the innermost loop."""
    shape = (*(1,) * AXES, *step.result.shape)[-AXES:]
    order = sorted(range(AXES), key=shape.__getitem__)
    row = [list(OPERATIONS).index(step.operation), *sorted(shape)]
    for tensor in (step.result, *step.operands, step.result, step.result)[:4]:
        strides = tensor.expand(shape).stride()
        row += tensor.data_ptr(), tensor.dtype == torch.bool
        row += (strides[axis] * tensor.element_size() for axis in order)
    return row
