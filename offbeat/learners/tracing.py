"""Running a pure function from a trace of its kernels, without its Python and without autograd."""

import logging
import warnings
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Literal

import torch
from torch import Tensor

logger = logging.getLogger(__name__)

# "traced" runs the very kernels that "eager" does, so their results are the same to the bit.
Execution = Literal["eager", "traced", "compiled"]
Program = Callable[..., Sequence[Tensor]]

_CALLS_BEFORE_TRACING = 200  # tracing takes seconds, which a short run would never win back
_MOST_PROGRAMS = 4  # batches of ever new shapes stay eager


class Replay:
    """Calls `function`, which may read `state` besides its inputs, but changes neither."""

    def __init__(
        self,
        function: Callable[[dict[str, Tensor]], Sequence[Tensor]],
        state: Sequence[Tensor],
        execution: Execution,
    ) -> None:
        self._function, self._state, self.execution = function, list(state), execution
        self.programs: dict[Hashable, Program] = {}
        # Compiled sums round otherwise, so a resumed run must not begin with eager ones.
        self._calls_left = _CALLS_BEFORE_TRACING if execution == "traced" else 0

    def __call__(self, inputs: dict[str, Tensor]) -> Sequence[Tensor]:
        if self._calls_left or self.execution == "eager":
            self._calls_left = max(self._calls_left - 1, 0)
            return self._function(inputs)
        key = (*inputs, *[values.shape for values in inputs.values()])
        if key not in self.programs and len(self.programs) < _MOST_PROGRAMS:
            try:
                self.programs[key] = self._build(inputs)
            except Exception as error:  # a user's loss or a compiler can fail in any way
                cause = str(error).strip().partition("\n")[0]
                logger.warning(
                    "This loss cannot be %s, and runs eagerly: %s", self.execution, cause
                )
                self.execution = "eager"
        if program := self.programs.get(key):
            return program(*self._state, *inputs.values())
        return self._function(inputs)

    def _build(self, inputs: dict[str, Tensor]) -> Program:
        from torch.fx.experimental.proxy_tensor import make_fx

        # Copies, because a tensor that is given twice would be traced as one input.
        inputs = {name: values.clone() for name, values in inputs.items()}
        arguments = [*self._state, *inputs.values()]
        with warnings.catch_warnings(action="ignore"):
            module = make_fx(lambda *_: self._function(inputs))(*arguments)
            _simplify(module.graph)
            module.recompile()
            if self.execution == "traced":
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
