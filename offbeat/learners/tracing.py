"""Running a pure function from a trace of its kernels, without its Python and without autograd."""

import logging
import warnings
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from offbeat.learners.program import Program
from offbeat.learners.recording import recording

logger = logging.getLogger(__name__)

Function = Callable[[dict[str, Tensor]], Sequence[Tensor]]
Mode = Literal["eager", "traced", "compiled"]

_CALLS_BEFORE_TRACING = 10  # a trace costs about as much as this many eager calls
_MOST_PROGRAMS = 4  # batches of ever new shapes stay eager


@dataclass(frozen=True)
class Execution:
    """A trace runs the very kernels that eager code does, so it may begin at any moment.

    Compiled sums round otherwise. So compiling begins at a fixed update, and resuming stays exact.
    """

    trace: bool = True
    compile_from: int | None = None


class Replay:
    """Calls `function`, which may read `state` besides its inputs, but changes neither.

    Results hold only until the next call.
    """

    def __init__(self, function: Function, state: Sequence[Tensor], execution: Execution) -> None:
        self._function, self._state, self._execution = function, list(state), execution
        self.programs: dict[Hashable, Function] = {}
        self.mode: Mode = "eager"
        self._addresses: list[int] = []
        self._calls, self._failed = 0, set[Mode]()

    def __call__(self, inputs: dict[str, Tensor], update: int) -> Sequence[Tensor]:
        self._calls += 1
        mode, addresses = self._mode_at(update), [*map(Tensor.data_ptr, self._state)]
        if mode != self.mode or addresses != self._addresses:  # a stack moves its members' weights
            self.mode, self._addresses, self.programs = mode, addresses, {}
        # A profile should name every kernel, and the C ones of a trace pass torch by.
        if mode == "eager" or (mode == "traced" and torch.autograd._profiler_enabled()):
            return self._function(inputs)
        key = (*inputs, *[values.shape for values in inputs.values()])
        if key not in self.programs and len(self.programs) < _MOST_PROGRAMS:
            # Copies, because a tensor that is given twice would be traced as one input.
            own = {name: values.clone() for name, values in inputs.items()}
            if mode == "traced":
                return self._trace(own, key)
            self._compile(own, key)
        return self.programs.get(key, self._function)(inputs)

    def _mode_at(self, update: int) -> Mode:
        first = self._execution.compile_from
        if first is not None and update >= first and "compiled" not in self._failed:
            return "compiled"
        is_due = self._execution.trace and self._calls > _CALLS_BEFORE_TRACING
        return "traced" if is_due and "traced" not in self._failed else "eager"

    def _trace(self, inputs: dict[str, Tensor], key: Hashable) -> Sequence[Tensor]:
        with recording() as recorder:
            results = self._function(inputs)
        if recorder.obstacle:
            self._give_up(recorder.obstacle)
        elif recorder.is_too_large:
            self._failed.add("traced")
        else:
            self.programs[key] = Program(recorder.kernels, inputs, results)
        return results

    def _compile(self, inputs: dict[str, Tensor], key: Hashable) -> None:
        from torch import _inductor
        from torch.fx.experimental.proxy_tensor import make_fx

        arguments = [*self._state, *inputs.values()]
        options = {"cpp_wrapper": arguments[0].is_cpu, "compile_threads": 1}
        try:
            with warnings.catch_warnings(action="ignore"):
                module = make_fx(lambda *_: self._function(inputs))(*arguments)
                _simplify(module.graph)
                module.recompile()
                program: Any = _inductor.compile(module, list(arguments), options)
        except Exception as error:  # a user's loss or a compiler can fail in any way
            self._give_up(str(error).strip().partition("\n")[0])
        else:
            self.programs[key] = lambda given: program(*self._state, *given.values())

    def _give_up(self, cause: str) -> None:
        logger.warning("A loss cannot be %s, and so runs more slowly: %s", self.mode, cause)
        self._failed.add(self.mode)


def _simplify(graph: torch.fx.Graph) -> None:
    """Drop what only autograd needed."""
    for node in list(graph.nodes):
        node.meta.clear()
        if node.target in (torch.ops.aten.detach.default, torch.ops.aten.alias.default):
            node.replace_all_uses_with(node.args[0])
    graph.eliminate_dead_code()
