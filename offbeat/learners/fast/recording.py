"""Noting every kernel that a function runs, with the very tensors that it ran on."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tag, Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

MOST_BYTES = 256 << 20  # beyond this the kernels are so large that their Python costs nothing

_aten = torch.ops.aten
_UNSTEADY = {Tag.data_dependent_output, Tag.dynamic_output_shape}
_READING = (Tensor.tolist, Tensor.numpy, Tensor.__array__)
_BUILDING = (torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor)
_INDEXING = (Tensor.__getitem__, Tensor.__setitem__)
_MOVING = {_aten.resize_, _aten.resize_as_, _aten.set_}


class Kernel(NamedTuple):
    operator: Any
    arguments: tuple[Any, ...]
    options: dict[str, Any]
    result: Any
    grad_mode: bool = False  # a few kernels, such as an LSTM's, depend on it

    def reads(self) -> list[int]:
        return memories((self.arguments, self.options))

    def overwrites(self) -> Iterator[int]:
        for index, each in enumerate(self.operator._schema.arguments):
            if each.alias_info and each.alias_info.is_write:
                given = self.arguments[index : index + 1]
                yield from memories(given or self.options.get(each.name))


def overwritten(kernels: Iterable[Kernel]) -> set[int]:
    return {memory for kernel in kernels for memory in kernel.overwrites()}


def memories(values: Any) -> list[int]:
    """Numbers that are equal for tensors that are views of one another."""
    return [each.untyped_storage()._cdata for each in tensors_in(values)]


def tensors_in(values: Any) -> list[Tensor]:
    return [each for each in tree_leaves(values) if isinstance(each, Tensor)]


@contextmanager
def recording() -> Iterator["Recorder"]:
    with Recorder() as recorder, _HostReads(recorder):
        yield recorder


class Recorder(TorchDispatchMode):
    """Views are left out: they stay valid, since a replay writes into the recorded tensors."""

    def __init__(self) -> None:
        super().__init__()
        self.kernels: list[Kernel] = []
        self.obstacle: str | None = None
        self.is_too_large, self._bytes = False, 0

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or the first kernel would import the compiler, which takes seconds

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if func is _aten.lift_fresh.default:  # a literal, which the function may go on to change
            func = _aten.lift_fresh_copy.default
        result = func(*args, **(kwargs := kwargs or {}))
        if not (self.obstacle or self.is_too_large):
            self._note(Kernel(func, args, kwargs, result, torch.is_grad_enabled()))
        return result

    def changes(self, tensors: Any) -> bool:
        return not overwritten(self.kernels).isdisjoint(memories(tensors))

    def _note(self, kernel: Kernel) -> None:
        operator, *values = kernel
        if _depends_on_values(kernel) or operator.overloadpacket in _MOVING:
            self.obstacle = f"what {operator} does depends on the values in a tensor"
        elif any(map(_is_unusual, tensors_in(values))):
            self.obstacle = f"{operator} works on a sparse, complex or otherwise unusual tensor"
        elif not _needs_no_replay(kernel):
            # Aliases, which autograd does not follow and no later reshaping changes.
            self.kernels.append(Kernel(operator, *tree_map_only(Tensor, _alias, values)))
            if not operator._schema.is_mutable:
                self._bytes += sum(each.nbytes for each in tensors_in(kernel.result))
            self.is_too_large = self._bytes > MOST_BYTES


class _HostReads(TorchFunctionMode):
    """These run no kernel, so the recorder would take what they give for constants."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if _reads_values(func, [*args, *(kwargs or {}).values()]):
            self._recorder.obstacle = f"it reads a tensor's values with {func.__name__}"
        return func(*args, **kwargs or {})


def _reads_values(function: Any, arguments: list[Any]) -> bool:
    if function in _BUILDING:
        return any(isinstance(each, list | tuple) and tensors_in(each) for each in arguments)
    if function in _INDEXING:  # where a tuple only parts the axes
        parts = tree_leaves(tuple(arguments), is_leaf=lambda each: isinstance(each, list))
        return any(isinstance(each, list) and tensors_in(each) for each in parts)
    return function in _READING


def _is_unusual(tensor: Tensor) -> bool:
    is_plain = tensor.layout == torch.strided and not tensor.is_nested
    return not is_plain or tensor.is_complex() or tensor.is_inference() or tensor._is_zerotensor()


def _alias(tensor: Tensor) -> Tensor:
    return tensor.new_empty(0).set_(
        tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride()
    )


def _depends_on_values(kernel: Kernel) -> bool:
    if kernel.operator is _aten.index.Tensor:  # its shape varies only with a mask
        return any(
            each is not None and each.dtype in (torch.bool, torch.uint8)
            for each in kernel.arguments[1]
        )
    return not _UNSTEADY.isdisjoint(kernel.operator.tags)


def _needs_no_replay(kernel: Kernel) -> bool:
    if Tag.inplace_view in kernel.operator.tags:
        return True
    if kernel.operator._schema.is_mutable:
        return False
    if results := memories(kernel.result):
        return set(results) <= set(kernel.reads())
    return bool(kernel.operator.namespace != "aten")  # those of aten check values, and may raise
