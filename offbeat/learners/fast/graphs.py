"""Replaying a whole update as one CUDA graph."""

import gc
import logging
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from offbeat.learners.backend import Inputs as Inputs
from offbeat.learners.fast.checking import Checks, bookmark, relative_gap

logger = logging.getLogger(__name__)

Action = Callable[[], None]
Capture = Callable[[Action], Action]

_MOST_GRAPHS = 8  # batches of ever new shapes are left to the eager step
_WARM_UPS = 3
_ROUNDING = 1e-4  # some of a GPU's sums are in no fixed order


def capture_cuda_graph(action: Action) -> Action:
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    graph = torch.cuda.CUDAGraph()
    # A graph that the collector freed in the middle of the capture would make that fail.
    gc.collect()
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        # The outer block restores the stream, which a capture that fails leaves switched.
        with torch.cuda.stream(side):
            for _ in range(_WARM_UPS):
                action()
            # "thread_local" lets the thread that loads windows go on using the device meanwhile.
            with torch.cuda.graph(graph, stream=side, capture_error_mode="thread_local"):
                action()
    finally:
        if was_collecting:
            gc.enable()
        torch.cuda.synchronize()
    return graph.replay


@dataclass(frozen=True)
class _Graph:
    inputs: Inputs
    replay: Action
    state: list[Tensor]
    addresses: list[int]
    checks: Checks = field(default_factory=Checks)


class Graphs:
    """One graph for each kind of update. Each has to reproduce the eager step, again and again.

    `state` lists every tensor that a step changes. `agree` turns this rank's verdict on a graph
    into the group's, so that all ranks fall back together.
    """

    def __init__(
        self,
        state: Callable[[], list[Tensor]],
        agree: Callable[[bool], bool],
        capture: Capture = capture_cuda_graph,
    ) -> None:
        self._state, self._agree, self._capture = state, agree, capture
        self._graphs: dict[Hashable, _Graph] = {}
        self._seen: set[Hashable] = set()
        self.enabled = True
        self.replays = 0

    def run(self, kind: Hashable, step: Callable[[Inputs], None], inputs: Inputs) -> None:
        """Do `step(inputs)`. Steps of one `kind` must launch the same kernels."""
        key = (kind, *((name, values.shape) for name, values in inputs.items()))
        graph = self._graphs.get(key)
        if graph and graph.addresses != _addresses(graph.state):  # a stack has moved the weights
            self._graphs.clear()
            graph = None
        if graph:
            for name, values in inputs.items():
                graph.inputs[name].copy_(values)
            if graph.checks.is_due():
                self._try(key, step, graph.inputs)
            else:
                graph.replay()
            self.replays += 1
        elif self.enabled and key in self._seen and len(self._graphs) < _MOST_GRAPHS:
            self._try(key, step, {name: values.clone() for name, values in inputs.items()})
        else:
            self._seen.add(key)  # the first step of a kind creates state, which a graph must not
            step(inputs)

    def _try(self, key: Hashable, step: Callable[[Inputs], None], inputs: Inputs) -> None:
        """Hold a graph, captured now if need be, to the eager step. Either way one step is done."""
        state = self._state()
        rewind = bookmark(state)
        step(inputs)
        expected, to_expected = [tensor.clone() for tensor in state], bookmark(state)
        cause = "it failed on another learner"
        try:
            if key not in self._graphs:
                replay = self._capture(lambda: step(inputs))
                self._graphs[key] = _Graph(inputs, replay, state, _addresses(state))
        except RuntimeError as error:
            cause = str(error).partition("\n")[0]
        if self._agree(key in self._graphs):
            rewind()
            self._graphs[key].replay()
            if self._agree(max(map(relative_gap, state, expected)) <= _ROUNDING):
                return
            cause = "its result differs from the eager step's"
        to_expected()
        self.enabled = False
        self._graphs.clear()
        logger.warning("Training without a CUDA graph, and so more slowly: %s.", cause)


def _addresses(state: list[Tensor]) -> list[int]:
    return [tensor.data_ptr() for tensor in state]
