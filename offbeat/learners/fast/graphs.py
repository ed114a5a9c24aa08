"""Replaying a whole update as one CUDA graph."""

import logging
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

logger = logging.getLogger(__name__)

Inputs = Mapping[str, Tensor]
Action = Callable[[], None]

_MOST_GRAPHS = 8  # batches of ever new shapes are left to the eager step
_WARM_UPS = 3


def capture_cuda_graph(action: Action) -> Action:
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    graph = torch.cuda.CUDAGraph()
    try:
        # The outer block restores the stream, which a capture that fails leaves switched.
        with torch.cuda.stream(side):
            for _ in range(_WARM_UPS):
                action()
            # "thread_local" lets the thread that loads windows go on using the device meanwhile.
            with torch.cuda.graph(graph, capture_error_mode="thread_local"):
                action()
    finally:
        torch.cuda.synchronize()
    return graph.replay


@dataclass(frozen=True)
class _Graph:
    inputs: Inputs
    replay: Action


class Graphs:
    """One graph for each kind of update. Each has to reproduce the eager step before it is used.

    `state` lists every tensor that a step changes. `agree` turns this rank's verdict on a graph
    into the group's, so that all ranks fall back together.
    """

    def __init__(
        self,
        state: Callable[[], list[Tensor]],
        agree: Callable[[bool], bool],
        capture: Callable[[Action], Action] = capture_cuda_graph,
    ) -> None:
        self._state, self._agree, self._capture = state, agree, capture
        self._graphs: dict[Hashable, _Graph] = {}
        self._seen: set[Hashable] = set()
        self.enabled = True
        self.replays = 0

    def run(self, kind: Hashable, step: Callable[[Inputs], None], inputs: Inputs) -> None:
        """Do `step(inputs)`. Steps of one `kind` must launch the same kernels."""
        key = (kind, *((name, values.shape) for name, values in inputs.items()))
        if graph := self._graphs.get(key):
            for name, values in inputs.items():
                graph.inputs[name].copy_(values)
            graph.replay()
            self.replays += 1
        elif self.enabled and key in self._seen and len(self._graphs) < _MOST_GRAPHS:
            self._record(key, step, {name: values.clone() for name, values in inputs.items()})
        else:
            self._seen.add(key)  # the first step of a kind creates state, which a graph must not
            step(inputs)

    def _record(self, key: Hashable, step: Callable[[Inputs], None], inputs: Inputs) -> None:
        """Capture and check a graph, leaving the state as after one eager step."""
        state = self._state()
        before = [tensor.clone() for tensor in state]
        step(inputs)
        expected = [tensor.clone() for tensor in state]
        cause = "it failed on another learner"
        try:
            graph: _Graph | None = _Graph(inputs, self._capture(lambda: step(inputs)))
        except RuntimeError as error:
            graph, cause = None, str(error).partition("\n")[0]
        if self._agree(graph is not None) and graph:
            _copy(before, state)
            graph.replay()
            pairs = zip(state, expected, strict=True)
            if self._agree(
                all(torch.allclose(*pair, 1e-4, 1e-6, equal_nan=True) for pair in pairs)
            ):
                self._graphs[key] = graph
            cause = "its result differs from the eager step's"
        _copy(expected, state)
        if key not in self._graphs:
            self.enabled = False
            self._graphs.clear()
            logger.warning("Training without a CUDA graph, and so more slowly: %s.", cause)


def _copy(sources: list[Tensor], targets: list[Tensor]) -> None:
    for source, target in zip(sources, targets, strict=True):
        target.copy_(source)
