"""Elementwise kernels that are replayed without torch still give torch's results."""

import math
import random

import pytest
import torch

from offbeat.learners.fast.exact_steps import steps_for
from offbeat.learners.fast.kernels.pointwise import OPERATIONS, Steps
from offbeat.learners.fast.program import Program
from offbeat.learners.fast.recording import recording

AWKWARD = torch.tensor([math.nan, math.inf, -math.inf, 0, -0.0, 1, -1, 0.1, 1e-42, 3e38, 2**24])
FUNCTIONS = {
    "arithmetic": lambda a, b: (-a * b + a.abs()) / b - a,
    "numbers": lambda a, b: (0.1 - a) / 3 * 1e-3 + 16_777_217 + b * True,
    "powers": lambda a, b: a**2 + b**1,
    "comparisons": lambda a, b: torch.stack([a > b, a >= b, a < b, a <= b, a == b]),
    "compared with numbers": lambda a, b: (a == 16_777_217) + (b >= 0.1),
    "flags": lambda a, b: torch.logical_and(a, b) * a + ((a > 0) + (b > 0)) * (a < 1),
    "chosen": lambda a, b: torch.where(a > 0, a, b),
    "least": lambda a, b: torch.minimum(a, b),
    "lesser of two": lambda a, b: torch.stack([a + 0 * b, b - a], -1).amin(-1, keepdim=True),
    "clamped": lambda a, b: a.clamp(-0.5, 0.1) + b.clamp(min=0) + b.clamp(max=1) * a.clamp(2, 1),
    "joined": lambda a, b: torch.cat([(a * b)[None], (a > b)[None], (a + b)[None][:0]]),
    "in place": lambda a, b: (a * b).add_(b).mul_(2).clamp_(max=5).div_(a).gt_(b),
    "copied": lambda a, b: (a > b).copy_(a) * (a + b).copy_(b > 0),
}
LEFT_TO_TORCH = {
    "scaled": lambda x: torch.add(x, x, alpha=0.1),
    "rounded": lambda x: x.div(0.3, rounding_mode="floor"),
    "cubed": lambda x: x**3,
    "least of three": lambda x: x.amin(0),
    "bounded by a tensor": lambda x: x.clamp(min=x[0]),
    "bounded by NaN": lambda x: x.clamp(min=math.nan),
    "five axes": lambda x: -x[None, None, None],
    "large": lambda x: -x.expand(2000, 3, 3),
    "double": lambda x: x.double() * x,
    "overlapping": lambda x: x[:, 1:].add_(x[:, :-1]),
}


def awkward_tensor(shape):
    values, picks = torch.randn(shape), AWKWARD[torch.randint(len(AWKWARD), shape)]
    return torch.where(torch.rand(shape) < 0.3, picks, values)


def in_any_layout(shape, draw):
    """Broadcast on some axes, with gaps, and with its axes in any order."""
    shape = [draw.choice((size, size, 1)) for size in shape][draw.choice((0, 0, 1)) :]
    order = draw.sample(range(len(shape)), len(shape))
    stored = torch.empty([*(shape[axis] for axis in order), draw.choice((1, 2))])[..., 0]
    return stored.permute([order.index(axis) for axis in range(len(shape))]).normal_()


@pytest.mark.parametrize("name", FUNCTIONS)
def test_any_values_in_any_layout_give_torchs_bits(name, kernels_or_none):
    for seed in range(25):
        draw, _ = random.Random(seed), torch.manual_seed(seed)
        shape = draw.choices((1, 2, 3, 17), k=draw.randint(0, 3))
        recorded = {key: in_any_layout(shape, draw) for key in "ab"}
        with recording() as recorder:
            result = FUNCTIONS[name](**recorded)
        program = Program(recorder.kernels, recorded, [result])
        if kernels_or_none and result.numel() < 5000:
            assert [type(call) for call in program.calls] == [Steps]
        fresh = {key: awkward_tensor(each.shape) for key, each in recorded.items()}
        expected = FUNCTIONS[name](**fresh)
        torch.testing.assert_close(program(fresh)[0], expected, rtol=0, atol=0, equal_nan=True)


def test_those_functions_use_every_operation():
    a, b = torch.randn(3), torch.randn(3)
    with recording() as recorder:
        for function in FUNCTIONS.values():
            function(a, b)
    steps = [steps_for(kernel) for kernel in recorder.kernels]
    assert all(steps)
    assert {step.operation for own in steps for step in own} == set(OPERATIONS)


@pytest.mark.parametrize("name", LEFT_TO_TORCH)
def test_what_c_could_get_wrong_is_left_to_torch(name):
    with recording() as recorder:
        LEFT_TO_TORCH[name](torch.randn(3, 3))
    assert steps_for(recorder.kernels[-1]) == []
