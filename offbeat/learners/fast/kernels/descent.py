"""From flat tensors to the functions of descent.c."""

import ctypes
from collections.abc import Callable, Sequence
from ctypes import c_double, c_int64, c_void_p

import torch
from torch import Tensor

from offbeat.learners.fast.kernels.calls import threads_at_hand


def declare(library: ctypes.CDLL) -> ctypes.CDLL:
    library.adam.argtypes = [c_int64] * 2 + [c_void_p] * 6 + [c_double] * 4
    library.follow.argtypes = [c_int64] * 2 + [c_void_p] * 2 + [c_double]
    return library


def suits(*flat: Tensor) -> bool:
    """C checks nothing. A profile should also name every kernel."""
    is_plain = all(each.dtype is torch.float32 and each.is_contiguous() for each in flat)
    return is_plain and not torch.autograd._profiler_enabled()


def call(function: Callable[..., object], tensors: Sequence[Tensor], *numbers: float) -> None:
    function(threads_at_hand(), tensors[0].numel(), *map(Tensor.data_ptr, tensors), *numbers)
