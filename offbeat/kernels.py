"""A quicker way through a chain of dense layers on AMD processors.

torch sends float32 products to MKL, which leaves their AVX-512 unused. oneDNN uses it, and applies
the bias and the ReLU in the same pass. On Intel's processors MKL is the faster of the two.
"""

from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

_LARGE = 128 * 128  # weights in a layer from which oneDNN repays its cost per call
_FEWEST_ROWS = 64


def suits(x: Tensor, weights: Sequence[Tensor]) -> bool:
    """A fixed rule, never a timing, so that a seed fixes the result on a given machine."""
    return (
        type(x) is Tensor
        and x.is_cpu
        and x.dtype == torch.float32
        and x.shape[-2] >= _FEWEST_ROWS
        and onednn_is_faster()
        and bool(torch.backends.mkldnn.enabled)
        and any(map(_is_large, weights))
        and not torch.is_autocast_enabled("cpu")
        and not torch.compiler.is_compiling()
        and not torch._C._are_functorch_transforms_active()
    )


def dense_chain(x: Tensor, parameters: Sequence[Tensor], relu_last: bool) -> Tensor:
    """`parameters` alternates weights and biases. A ReLU follows every layer but maybe the last.

    Weights with a leading axis are independent copies, which share `x` unless it has that axis.
    """
    if torch.is_grad_enabled() and any(each.requires_grad for each in (x, *parameters)):
        result: Tensor = _Chain.apply(relu_last, x, *parameters)
        return result
    outputs = [_forward(*each, relu_last)[-1] for each in _copies(x, parameters)]
    return _joined(outputs, parameters)


class _Chain(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, relu_last: bool, x: Tensor, *parameters: Tensor) -> Tensor:
        ctx.save_for_backward(x, *parameters)
        ctx.relu_last = relu_last
        ctx.activations = [_forward(*each, relu_last) for each in _copies(x, parameters)]
        # An alias, or the node would hold its own output and never be freed.
        return _joined([values[-1].detach() for values in ctx.activations], parameters)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, *parameters = ctx.saved_tensors
        wanted, stacked = ctx.needs_input_grad[1:], parameters[0].ndim == 3
        found = [
            _backward(own_gradient, activations, own[::2], ctx.relu_last, wanted)
            for own_gradient, activations, (_, own) in zip(
                gradient.unbind() if stacked else [gradient],
                ctx.activations,
                _copies(x, parameters),
                strict=True,
            )
        ]
        joined = [
            _joined(pieces, parameters) if is_wanted else None
            for is_wanted, *pieces in zip(wanted, *found, strict=True)
        ]
        if stacked and x.ndim == 2 and joined[0] is not None:
            joined[0] = joined[0].sum(0)
        return None, *joined


def _copies(x: Tensor, parameters: Sequence[Tensor]) -> list[tuple[Tensor, Sequence[Tensor]]]:
    if parameters[0].ndim == 2:
        return [(x, parameters)]
    inputs = x.unbind() if x.ndim == 3 else [x] * len(parameters[0])
    own = zip(*(each.unbind() for each in parameters), strict=True)
    return list(zip(inputs, own, strict=True))


def _joined(pieces: list[Tensor], parameters: Sequence[Tensor]) -> Tensor:
    return torch.stack(pieces) if parameters[0].ndim == 3 else pieces[0]


def _forward(x: Tensor, parameters: Sequence[Tensor], relu_last: bool) -> list[Tensor]:
    """The input, and then each layer's output."""
    values = [x]
    for index in range(0, len(parameters), 2):
        weight, bias = parameters[index : index + 2]
        if relu_last or index + 2 < len(parameters):
            values.append(_onednn(values[-1], weight.T, bias, "relu"))
        else:
            values.append(torch.addmm(bias, values[-1], weight))
    return values


def _backward(
    gradient: Tensor,
    values: list[Tensor],
    weights: Sequence[Tensor],
    relu_last: bool,
    wanted: Sequence[bool],
) -> list[Tensor | None]:
    """The gradients of the input, and then of each weight and bias."""
    found: list[Tensor | None] = [None] * len(wanted)
    for layer, weight in reversed(list(enumerate(weights))):
        if relu_last or layer + 1 < len(weights):
            gradient = torch.ops.aten.threshold_backward.default(gradient, values[layer + 1], 0)
        if wanted[2 * layer + 1]:
            found[2 * layer + 1] = _weight_gradient(gradient, values[layer], _is_large(weight))
        if wanted[2 * layer + 2]:
            found[2 * layer + 2] = gradient.sum(0)
        if layer or wanted[0]:
            gradient = _onednn(gradient, weight) if _is_large(weight) else gradient @ weight.T
    found[0] = gradient if wanted[0] else None
    return found


def _weight_gradient(gradient: Tensor, x: Tensor, is_large: bool) -> Tensor:
    if is_large:
        # oneDNN needs its left side contiguous; with a third axis, torch transposes in parallel.
        return _onednn(x.T.unsqueeze(0).contiguous()[0], gradient.T)
    if gradient.shape[1] < x.shape[1]:  # MKL is twice as quick with the narrow side first
        return (gradient.T @ x).T
    return x.T @ gradient


def _onednn(x: Tensor, weight: Tensor, bias: Tensor | None = None, then: str = "none") -> Tensor:
    """`x @ weight.T + bias`."""
    result: Tensor = torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, then, [], "")
    return result


def _is_large(weight: Tensor) -> bool:
    return weight.shape[-2] * weight.shape[-1] >= _LARGE


@cache
def onednn_is_faster() -> bool:
    is_wide = torch.backends.cpu.get_cpu_capability() == "AVX512"
    with suppress(OSError), Path("/proc/cpuinfo").open() as file:
        is_amd = "AuthenticAMD" in file.read(1000)
        return is_amd and is_wide and hasattr(torch.ops.mkldnn, "_linear_pointwise")
    return False
