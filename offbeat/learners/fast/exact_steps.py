"""Recorded kernels whose results IEEE 754 fixes, as steps that need no torch to run."""

import math
from typing import Any

import torch
from torch import Tensor

from offbeat.learners.fast.kernels.pointwise import Step
from offbeat.learners.fast.recording import Kernel

_SMALL = 1 << 14  # numbers, beyond which torch's vectors and threads win


def steps_for(kernel: Kernel) -> list[Step]:
    """None at all, if the kernel is another kind or too large."""
    operator, arguments, options, result, _ = kernel
    if operator.namespace != "aten" or options or not isinstance(result, Tensor):
        return []
    if not 0 < result.numel() <= _SMALL:
        return []
    name = operator._opname.removesuffix("_")
    if name in ("cat", "stack"):
        steps = _joining(name, result, *arguments)
    elif name == "amin":
        steps = _lesser_of_two(result, *arguments)
    else:
        name, operands = _in_plain_terms(name, *arguments)
        steps = [Step(name, result, [*map(_as_tensor, operands)])] if _are_numbers(operands) else []
    return steps if all(step.is_possible for step in steps) else []


def _joining(name: str, result: Tensor, pieces: list[Tensor], axis: int = 0) -> list[Step]:
    if name == "stack":
        pieces = [piece.unsqueeze(axis) for piece in pieces]
    if any(piece.ndim != result.ndim for piece in pieces):  # an empty vector may be joined to any
        return []
    places = result.split([piece.shape[axis] for piece in pieces], axis)
    return [Step("copy", place, [piece]) for place, piece in zip(places, pieces, strict=True)]


def _lesser_of_two(result: Tensor, x: Tensor, axes: Any = (), _keeps: bool = False) -> list[Step]:
    if len(axes) != 1 or not x.ndim or x.shape[axes[0]] != 2:
        return []
    pair = x.unbind(axes[0])
    return [Step("minimum", result.view_as(pair[0]), pair)]


def _in_plain_terms(name: str, *arguments: Any) -> tuple[str, tuple[Any, ...]]:
    match name, arguments:
        case "copy", (_, source):
            return "copy", (source,)
        case "rsub", (x, other):
            return "sub", (other, x)
        case "pow", (x, int() | float() as power) if power in (1, 2):
            return ("copy", (x,)) if power == 1 else ("mul", (x, x))
        case "clamp", (x, *bounds):
            low, high = (*bounds, None, None)[:2]
            limits = (-math.inf if low is None else low, math.inf if high is None else high)
            if any(isinstance(each, Tensor) or math.isnan(each) for each in limits):
                return "", ()
            return "clamp", (x, *limits)
    return name, arguments


def _are_numbers(operands: tuple[Any, ...]) -> bool:
    """Two plain numbers would be worked in double precision."""
    has_tensor = any(isinstance(each, Tensor) for each in operands)
    return has_tensor and all(isinstance(each, Tensor | int | float) for each in operands)


def _as_tensor(operand: Tensor | float) -> Tensor:
    if isinstance(operand, Tensor):
        return operand
    return torch.tensor(
        operand, dtype=torch.float64 if isinstance(operand, float) else None
    ).float()
