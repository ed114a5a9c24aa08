"""A torch module that is applied to a log and never trained."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import numpy as np

from offbeat.core import plugins
from offbeat.core.spaces import ObservationSpace
from offbeat.errors import InputError

_ROWS_AT_ONCE = 1024


def widened(tensor: Any) -> Any:
    """NumPy has no bfloat16."""
    return tensor.float() if str(tensor.dtype) == "torch.bfloat16" else tensor


@contextmanager
def one_torch_thread() -> Iterator[None]:
    """As in a Ray task. How a module's output is rounded depends on the number of threads."""
    import torch

    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


class FrozenModule:
    """`spec`, a class, a function or its "package.module:name", builds it without arguments.

    It travels as that and its weights, and is built in the process that first uses it.
    """

    def __init__(
        self, spec: str | Callable[[], Any], state: Mapping[str, Any] | None = None
    ) -> None:
        self.spec, self.state = plugins.load(spec), state

    @cached_property
    def module(self) -> Any:
        import torch

        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)  # without a state, every process has to agree
            module = self.spec()
        if self.state is not None:
            state = {
                name: values if isinstance(values, torch.Tensor) else torch.tensor(values)
                for name, values in self.state.items()
            }
            try:
                module.load_state_dict(state)
            except RuntimeError as error:
                raise InputError(f"module_state does not fit module_spec: {error}") from None
        return module.requires_grad_(False).eval()

    def apply(
        self, space: ObservationSpace, obs: np.ndarray, pixels: np.ndarray | None, *more: np.ndarray
    ) -> np.ndarray:
        """The module's output, a row for each, given the numbers if any, each image, and `more`."""
        import torch

        images = [] if pixels is None else space.split_images(pixels)
        inputs = [*([obs] if space.size else []), *images, *more]
        outputs = [
            self.module(*(torch.tensor(each[at : at + _ROWS_AT_ONCE]) for each in inputs))
            for at in range(0, max(len(obs), 1), _ROWS_AT_ONCE)
        ]
        output = torch.cat(outputs).float()
        return (output.flatten(1) if output.ndim > 1 else output.unsqueeze(1)).numpy()

    def __getstate__(self) -> dict[str, Any]:
        return {"spec": self.spec, "state": self.state}
