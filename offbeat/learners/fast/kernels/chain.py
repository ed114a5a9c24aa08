"""A chain of dense layers as one operator, which autograd, `vmap`, traces and compilers know."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C._functorch import (
    TransformType,
    get_interpreter_stack,
    is_batchedtensor,
    is_legacy_batchedtensor,
)
from torch.autograd import forward_ad

from offbeat.learners.fast.kernels import calls
from offbeat.learners.fast.kernels.calls import in_use

Binder = Callable[..., calls.Call]


def if_it_suits(x: Tensor, parameters: Sequence[Tensor]) -> Tensor | None:
    return dense_chain(x, parameters) if suits(x, parameters) else None


def suits(x: Tensor, parameters: Sequence[Tensor]) -> bool:
    """A fixed rule, never a timing, so that a seed fixes the result on a given machine."""
    if in_use.get() is None or torch.is_autocast_enabled("cpu") or forward_ad._current_level >= 0:
        return False
    transforms = [each.key() for each in get_interpreter_stack() or ()]
    if transforms and not (transforms == [TransformType.Vmap] and is_batchedtensor(parameters[0])):
        return False
    is_plain = all(each.is_cpu and each.dtype == torch.float32 for each in (x, *parameters))
    return is_plain and _fits(x, parameters)


def _fits(x: Tensor, parameters: Sequence[Tensor]) -> bool:
    """C checks nothing, so whatever is odd is left to torch, which names the fault."""
    copies, width = parameters[0].shape[:-2], x.shape[-1]
    if len(copies) > 1 or x.ndim < 2 or x.shape[:-2] not in ((), copies) or not x.numel():
        return False
    for weight, bias in zip(parameters[::2], parameters[1::2], strict=True):
        outputs = weight.shape[-1]
        if (weight.shape, bias.shape) != ((*copies, width, outputs), (*copies, outputs)):
            return False
        if not outputs or (bias.stride(-1) != 1 and outputs > 1):
            return False
        width = outputs
    return True


def dense_chain(x: Tensor, parameters: Sequence[Tensor]) -> Tensor:
    """`parameters` alternates weights and biases. A ReLU follows every layer but the last.

    Weights with a leading axis are independent copies, which share `x` unless it has that axis.
    """
    if x.ndim < parameters[0].ndim:
        x = x.expand(len(parameters[0]), -1, -1)
    y: Tensor = (_ChainOfMembers if get_interpreter_stack() else _Chain).apply(x, *parameters)
    return y


class _Chain(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, *parameters: Tensor) -> Tensor:
        outputs: list[Tensor] = FORWARD(x, parameters)
        # Only the weights' gradients read x. Without them it may be changed in place, as in torch.
        kept = x if any(ctx.needs_input_grad[1:]) else x.data
        ctx.save_for_backward(kept, *parameters, *outputs[:-1])
        return outputs[-1]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        wanted, saved = ctx.needs_input_grad, ctx.saved_tensors
        (x, *parameters), hidden = saved[: len(wanted)], saved[len(wanted) :]
        inputs, weights = [x, *hidden], parameters[::2]
        if torch.is_grad_enabled() or not _is_in_memory(gradient) or in_use.get() is None:
            inputs = _inputs_by_torch(x, parameters) if any(wanted[1:]) else inputs
            return _gradients_by_torch(gradient, inputs, weights, wanted)
        found = BACKWARD(gradient.contiguous(), inputs, weights, wanted[0], any(wanted[1:]))
        return tuple(found[index] if is_wanted else None for index, is_wanted in enumerate(wanted))


def _is_in_memory(gradient: Tensor) -> bool:
    """The gradient of `sgn`, for one, is a zero with a shape and no numbers."""
    is_batched = is_batchedtensor(gradient) or is_legacy_batchedtensor(gradient)
    return not (is_batched or gradient._is_zerotensor())


def _inputs_by_torch(x: Tensor, parameters: Sequence[Tensor]) -> list[Tensor]:
    """Each layer's input again, this time in a way that autograd can follow."""
    inputs = [x]
    for weight, bias in zip(parameters[:-2:2], parameters[1:-2:2], strict=True):
        inputs.append((inputs[-1] @ weight + bias.unsqueeze(-2)).relu())
    return inputs


def _gradients_by_torch(
    gradient: Tensor, inputs: Sequence[Tensor], weights: Sequence[Tensor], wanted: Sequence[bool]
) -> tuple[Tensor | None, ...]:
    """For a loss that holds a gradient itself, as a gradient penalty or a Jacobian does."""
    found: list[Tensor] = []
    for own, weight in zip(inputs[::-1], weights[::-1], strict=True):
        found += gradient.sum(-2), own.mT @ gradient
        gradient = gradient @ weight.mT
        gradient = gradient if own is inputs[0] else gradient * (own > 0)
    ordered = zip((gradient, *found[::-1]), wanted, strict=True)
    return tuple(each if is_wanted else None for each, is_wanted in ordered)


class _ChainOfMembers(torch.autograd.Function):
    """Under `vmap`, the members become one more leading axis. Gradients are taken outside it."""

    @staticmethod
    def forward(x: Tensor, *parameters: Tensor) -> Tensor:
        raise NotImplementedError("Only the rule for vmap is ever used.")

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        pass

    @staticmethod
    def vmap(info: Any, axes: Sequence[int | None], *tensors: Tensor) -> tuple[Tensor, int]:
        moved = [
            each.expand(info.batch_size, *each.shape) if axis is None else each.movedim(axis, 0)
            for each, axis in zip(tensors, axes, strict=True)
        ]
        return _Chain.apply(*moved), 0


def _define(name: str, arguments: str, results: Callable[..., Any], bind: Binder) -> Any:
    def run(*given: Any) -> Any:
        bind(found := results(*given), *given)()
        return found

    # The compiler may otherwise hand over tensors in layouts of its own choice.
    _operators.define(f"{name}({arguments}) -> Tensor[]", tags=(torch.Tag.needs_exact_strides,))
    _operators.impl(name, run, "CPU")
    _operators.impl(name, results, "Meta")
    operator = getattr(torch.ops.offbeat, name).default
    BINDERS[operator] = bind
    return operator


BINDERS: dict[Any, Binder] = {}  # how a trace runs each operator without torch's dispatcher
_operators = torch.library.Library("offbeat", "DEF")
FORWARD = _define(
    "forward", "Tensor x, Tensor[] parameters", calls.forward_results, calls.bind_forward
)
BACKWARD = _define(
    "backward",
    "Tensor gradient, Tensor[] inputs, Tensor[] weights, bool of_x, bool of_rest",
    calls.backward_results,
    calls.bind_backward,
)
