"""The seam between the learner and the fast path. `Backend` itself is eager torch."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from functools import partial
from typing import Any, Literal, Protocol

from torch import Tensor
from torch.optim.adamw import adamw

BackendName = Literal["auto", "eager"]
Inputs = Mapping[str, Tensor]
Function = Callable[[dict[str, Tensor]], Sequence[Tensor]]

current_call: ContextVar[object] = ContextVar("call", default=None)


class Replayer(Protocol):
    def run(self, kind: Hashable, step: Callable[[Inputs], None], inputs: Inputs) -> None: ...


class Backend:
    """It defines what is correct: any other has to give its results, only sooner."""

    compile_from: int | None = None

    def switched_on(self) -> AbstractContextManager[object]:
        """Surrounds each stretch of updates."""
        return nullcontext()

    def updating(self) -> AbstractContextManager[object]:
        """Surrounds each update."""
        return nullcontext()

    def gradient(
        self, function: Function, state: Sequence[Tensor]
    ) -> Callable[[dict[str, Tensor], int], Sequence[Tensor]]:
        """`function` reads `state` and changes nothing. The result also takes the update count."""
        return lambda inputs, update: function(inputs)

    def update(
        self, state: Callable[[], list[Tensor]], agree: Callable[[bool], bool]
    ) -> Replayer | None:
        """What runs a whole update, which changes `state`. None leaves that to the learner."""
        return None

    def adam(self, *tensors: Any, **settings: Any) -> None:
        partial(adamw, fused=True)(*tensors, **settings)

    def follow(self, target: Tensor, source: Tensor, rate: float) -> None:
        target.lerp_(source, rate)


@contextmanager
def one_call() -> Iterator[None]:
    """No callback runs within the block, so a replay is checked only at its start and at times."""
    token = current_call.set(current_call.get() or object())
    try:
        yield
    finally:
        current_call.reset(token)
