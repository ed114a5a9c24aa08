"""The parts of the fast path, put together for a CPU or a GPU."""

import ctypes
import logging
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from offbeat.learners.fast.allocator import keep_freed_memory
from offbeat.learners.fast.graphs import Capture, Graphs, capture_cuda_graph
from offbeat.learners.fast.kernels import library
from offbeat.learners.fast.tracing import Execution

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Fast(Execution):
    kernels: ctypes.CDLL | None = None
    capture: Capture | None = None

    def switched_on(self) -> AbstractContextManager[object]:
        return library.using(self.kernels)

    def update(
        self, state: Callable[[], list[Tensor]], agree: Callable[[bool], bool]
    ) -> Graphs | None:
        return Graphs(state, agree, self.capture) if self.capture else None

    def adam(self, *tensors: Any, **settings: Any) -> None:
        """The kernel behind torch's `adamw`, whose bookkeeping takes four times as long."""
        tensors[-1][0].add_(1)  # the count of steps
        torch._fused_adamw_(*tensors, **settings)


def fastest(
    device: torch.device,
    *,
    trace: bool,
    compile_from: int | None,
    kernels: bool,
    cuda_graph: bool,
    shares_gpu: bool,
) -> Fast:
    keep_freed_memory()
    if device.type == "cpu":
        return Fast(trace, compile_from, kernels=library.load() if kernels else None)
    wants_graph = cuda_graph and device.type == "cuda"
    if wants_graph and shares_gpu:
        logger.warning("Training without a CUDA graph: learners that share a GPU cannot use one.")
    # A CUDA graph already spares a GPU all that a trace would.
    capture = capture_cuda_graph if wants_graph and not shares_gpu else None
    return Fast(False, compile_from, capture=capture)
