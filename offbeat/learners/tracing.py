"""Running a pure function from a trace of its kernels, without its Python and without autograd."""

import logging
import warnings
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

logger = logging.getLogger(__name__)

Program = Callable[..., Sequence[Tensor]]
Mode = Literal["eager", "traced", "compiled"]

_CALLS_BEFORE_TRACING = 200  # tracing takes seconds, which a short run would never win back
_MOST_PROGRAMS = 4  # batches of ever new shapes stay eager


@dataclass(frozen=True)
class Execution:
    """A trace runs the very kernels that eager code does, so it may begin at any moment.

    Compiled sums round otherwise. So compiling begins at a fixed update, and resuming stays exact.
    """

    trace: bool = True
    compile_from: int | None = None


class Replay:
    """Calls `function`, which may read `state` besides its inputs, but changes neither."""

    def __init__(
        self,
        function: Callable[[dict[str, Tensor]], Sequence[Tensor]],
        state: Sequence[Tensor],
        execution: Execution,
    ) -> None:
        self._function, self._state, self._execution = function, list(state), execution
        self.programs: dict[Hashable, Program] = {}
        self.mode: Mode = "eager"
        self._calls, self._failed = 0, set[Mode]()

    def __call__(self, inputs: dict[str, Tensor], update: int) -> Sequence[Tensor]:
        self._calls += 1
        if (mode := self._mode_at(update)) != self.mode:
            self.mode, self.programs = mode, {}
        if mode == "eager":
            return self._function(inputs)
        key = (*inputs, *[values.shape for values in inputs.values()])
        if key not in self.programs and len(self.programs) < _MOST_PROGRAMS:
            try:
                self.programs[key] = self._build(inputs)
            except Exception as error:  # a user's loss or a compiler can fail in any way
                cause = str(error).strip().partition("\n")[0]
                logger.warning("A loss cannot be %s, and so runs more slowly: %s", mode, cause)
                self._failed.add(mode)
        if program := self.programs.get(key):
            return program(*self._state, *inputs.values())
        return self._function(inputs)

    def _mode_at(self, update: int) -> Mode:
        first = self._execution.compile_from
        if first is not None and update >= first and "compiled" not in self._failed:
            return "compiled"
        is_due = self._execution.trace and self._calls > _CALLS_BEFORE_TRACING
        return "traced" if is_due and "traced" not in self._failed else "eager"

    def _build(self, inputs: dict[str, Tensor]) -> Program:
        from torch.fx.experimental.proxy_tensor import make_fx

        # Copies, because a tensor that is given twice would be traced as one input.
        inputs = {name: values.clone() for name, values in inputs.items()}
        arguments = [*self._state, *inputs.values()]
        with warnings.catch_warnings(action="ignore"):
            module = make_fx(lambda *_: self._function(inputs))(*arguments)
            _simplify(module.graph)
            module.recompile()
            if self.mode == "traced":
                return _with_direct_calls(module)
            from torch import _inductor

            options = {"cpp_wrapper": arguments[0].is_cpu, "compile_threads": 1}
            program: Any = _inductor.compile(module, list(arguments), options)
        compiled: Program = program
        return compiled


def _simplify(graph: torch.fx.Graph) -> None:
    """Drop what only autograd needed."""
    for node in list(graph.nodes):
        node.meta.clear()
        if node.target in (torch.ops.aten.detach.default, torch.ops.aten.alias.default):
            node.replace_all_uses_with(node.args[0])
    graph.eliminate_dead_code()


def _with_direct_calls(module: torch.fx.GraphModule) -> Program:
    """`torch.mm` and its like take half as long to call as `torch.ops.aten.mm.default`."""
    for node in module.graph.nodes:
        name = getattr(node.target, "_opname", "")
        if name in _METHODS and isinstance(node.args[0], torch.fx.Node):
            node.op, node.target = "call_method", name
    module.recompile()
    program: Program = module.forward
    return program


_METHODS = {
    *("add", "add_", "sub", "mul", "div", "neg", "exp", "tanh", "relu_", "pow", "sum", "mean"),
    *("mm", "bmm", "t", "transpose", "view", "expand", "squeeze", "unsqueeze", "select", "permute"),
}
