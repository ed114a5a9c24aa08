"""The parts of the fast path, put together for a CPU or a GPU."""

import ctypes
import logging
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from offbeat.learners.fast.allocator import keep_freed_memory
from offbeat.learners.fast.graphs import Capture, Graphs, capture_cuda_graph
from offbeat.learners.fast.kernels import descent, library
from offbeat.learners.fast.threads import TorchThreads
from offbeat.learners.fast.tracing import Execution

logger = logging.getLogger(__name__)

_MOST_PIECES, _LEAST_PIECE = 32, 2048  # one launch of the kernel takes 36 tensors


@dataclass(frozen=True)
class Fast(Execution):
    kernels: ctypes.CDLL | None = None
    capture: Capture | None = None
    gpu: torch.device | None = None

    def switched_on(self) -> AbstractContextManager[object]:
        if self.gpu:  # streams and graphs belong to the current device
            return torch.cuda.device(self.gpu)
        return library.using(self.kernels)

    def updating(self) -> AbstractContextManager[object]:
        return TorchThreads(are_wanted=False)

    def update(
        self, state: Callable[[], list[Tensor]], agree: Callable[[bool], bool]
    ) -> Graphs | None:
        return Graphs(state, agree, self.capture) if self.capture else None

    def adam(self, *tensors: Any, **settings: Any) -> None:
        """Ours, or the kernel behind torch's `adamw`, without its slow bookkeeping."""
        [weights], [gradient], [mean], [square], _, [steps] = tensors
        if self.kernels and descent.suits(weights, gradient):
            numbers = (settings[name] for name in ("weight_decay", "eps", "beta1", "beta2"))
            own = weights, gradient, mean, square, steps, settings["lr"]
            descent.call(self.kernels.adam, own, *numbers)
            return
        steps.add_(1)
        torch._fused_adamw_(*(in_pieces(tensors) if self.gpu else tensors), **settings)

    def follow(self, target: Tensor, source: Tensor, rate: float) -> None:
        if self.kernels and target.shape == source.shape and descent.suits(target, source):
            descent.call(self.kernels.follow, (target, source), rate)
        else:
            super().follow(target, source, rate)


def in_pieces(lists: Sequence[list[Tensor]]) -> list[list[Tensor]]:
    """A GPU gives each 65,536 numbers of a tensor one block of threads, so most of it would idle.

    All pieces but the last have a multiple of four numbers, as its vectorised path needs.
    """
    *flat, unused, [steps] = lists
    size = max(-(-len(flat[0][0]) // (4 * _MOST_PIECES)) * 4, _LEAST_PIECE)
    pieces = [list(whole.split(size)) for [whole] in flat]
    return [*pieces, unused, [steps] * len(pieces[0])]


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
    return Fast(False, compile_from, capture=capture, gpu=device if device.type == "cuda" else None)
