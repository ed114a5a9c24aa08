"""Running a pure function from a trace of its kernels, without its Python and without autograd."""

import logging
import warnings
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from offbeat.learners.backend import Backend
from offbeat.learners.backend import Function as Function
from offbeat.learners.fast.checking import Checks, bookmark, relative_gap
from offbeat.learners.fast.kernels.calls import in_use
from offbeat.learners.fast.program import Program
from offbeat.learners.fast.recording import recording
from offbeat.learners.fast.threads import TorchThreads, need_torch_threads

logger = logging.getLogger(__name__)

Mode = Literal["eager", "traced", "compiled"]

_MOST_PROGRAMS = 4  # batches of ever new shapes stay eager
_ROUNDING = {"traced": 1e-4, "compiled": 2e-2}  # compiled bfloat16 skips some roundings


@dataclass(frozen=True)
class Execution(Backend):
    """Tracing begins with the first call and compiling at a fixed update, so resuming stays exact.

    Compiled sums round otherwise than eager ones. Traced, only rare gradients do, as `prod`'s.
    """

    trace: bool = True
    compile_from: int | None = None

    def gradient(self, function: Function, state: Sequence[Tensor]) -> "Replay":
        return Replay(function, state, self)


class Replay:
    """Calls `function`, which may read `state` besides its inputs, but changes neither.

    Results hold only until the next call.
    """

    def __init__(self, function: Function, state: Sequence[Tensor], execution: Execution) -> None:
        self._function, self._state, self._execution = function, list(state), execution
        self.programs: dict[Hashable, Function] = {}
        self.mode: Mode = "eager"
        self._addresses: list[int] = []
        self._checks: dict[Hashable, Checks] = {}
        self._inexact: dict[Hashable, bool] = {}
        self._failed: set[Mode] = set()
        self._light: set[Hashable] = set()  # the shapes at which torch has only small kernels

    def __call__(self, inputs: dict[str, Tensor], update: int) -> Sequence[Tensor]:
        key = (*inputs, *[(values.shape, values.dtype) for values in inputs.values()])
        with TorchThreads(key not in self._light or self._mode_at(update) != "traced"):
            return self._call(inputs, update, key)

    def _call(self, inputs: dict[str, Tensor], update: int, key: Hashable) -> Sequence[Tensor]:
        mode, addresses = self._mode_at(update), [*map(Tensor.data_ptr, self._state)]
        if mode != self.mode or addresses != self._addresses:  # a stack moves its members' weights
            self.mode, self._addresses, self.programs = mode, addresses, {}
        # A profile should name every kernel, and most of a replay's pass torch by.
        if mode == "eager" or (mode == "traced" and torch.autograd._profiler_enabled()):
            return self._function(inputs)
        if key not in self.programs and len(self.programs) < _MOST_PROGRAMS:
            self._checks[key] = Checks()
            self._inexact.pop(key, None)
            if mode == "traced":
                return self._trace(inputs, key)
            self._compile(_copies(inputs), key)
        if key in self.programs and self._checks[key].is_due():
            return self._checked(key, inputs)
        return self.programs.get(key, self._function)(inputs)

    def _mode_at(self, update: int) -> Mode:
        first = self._execution.compile_from
        if first is not None and update >= first and "compiled" not in self._failed:
            return "compiled"
        return "traced" if self._execution.trace and "traced" not in self._failed else "eager"

    def _trace(self, inputs: dict[str, Tensor], key: Hashable) -> Sequence[Tensor]:
        rewind, own = bookmark(self._state), _copies(inputs)
        try:
            with recording() as recorder:
                results = self._function(own)
            cause = "it changes its batch in place" if recorder.changes(own) else recorder.obstacle
            if not (cause or recorder.is_too_large):
                self.programs[key] = Program(recorder.kernels, own, results)
                if not need_torch_threads(recorder.kernels):
                    self._light.add(key)
                return results
        except Exception as error:  # if the fault is the function's own, it is raised again below
            cause = _first_line(error)
        rewind()
        results = self._function(inputs)
        self._give_up(cause)
        return results

    def _checked(self, key: Hashable, inputs: dict[str, Tensor]) -> Sequence[Tensor]:
        """A function can depend on Python state, and on values in ways that no recorder sees."""
        rewind = bookmark(self._state)
        expected = self._function(_copies(inputs))
        rewind()
        try:
            found = self.programs[key](inputs)
            gap = max(map(relative_gap, found, expected))
            # A program that has once had the eager bits has to keep them.
            may_round = self._inexact.setdefault(key, gap > 0 or self.mode == "compiled")
            if gap <= (_ROUNDING[self.mode] if may_round else 0):
                return found
            self._give_up("it gives other results on new rows, or after a change in Python state")
        except Exception as error:
            self._give_up(_first_line(error))
        rewind()
        return self._function(inputs)

    def _compile(self, inputs: dict[str, Tensor], key: Hashable) -> None:
        from torch import _inductor
        from torch.fx.experimental.proxy_tensor import make_fx

        arguments = [*self._state, *inputs.values()]
        # The C++ wrapper crashes on an operator that returns a list of one tensor, as ours may.
        options = {"cpp_wrapper": arguments[0].is_cpu and not in_use.get(), "compile_threads": 1}
        options["fallback_random"] = True  # so that dropout draws what it draws in eager torch
        rewind = bookmark(self._state)
        try:
            with warnings.catch_warnings(action="ignore"):
                module = make_fx(lambda *_: self._function(inputs))(*arguments)
                _simplify(module.graph)
                module.recompile()
                program: Any = _inductor.compile(module, list(arguments), options)
        except Exception as error:  # a user's loss or a compiler can fail in any way
            self._give_up(_first_line(error))
        else:
            self.programs[key] = lambda given: program(*self._state, *given.values())
        rewind()

    def _give_up(self, cause: str | None) -> None:
        if cause:
            logger.warning("A loss cannot be %s, and so runs more slowly: %s", self.mode, cause)
        self._failed.add(self.mode)
        self.programs = {}


def _copies(inputs: dict[str, Tensor]) -> dict[str, Tensor]:
    """A tensor that is given twice would be traced as one input."""
    return {name: values.clone() for name, values in inputs.items()}


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


def _simplify(graph: torch.fx.Graph) -> None:
    """Drop what only autograd needed."""
    for node in list(graph.nodes):
        node.meta.clear()
        if node.target in (torch.ops.aten.detach.default, torch.ops.aten.alias.default):
            node.replace_all_uses_with(node.args[0])
    graph.eliminate_dead_code()
