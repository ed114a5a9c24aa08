"""Cheaper arithmetic for the networks. Weights and optimisers stay float32."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, Literal

import torch

Precision = Literal["float32", "tf32", "bf16"]


def forward_precision(precision: Precision, device: torch.device) -> AbstractContextManager[object]:
    if precision != "bf16":
        return nullcontext()
    # The cache of cast weights would go stale inside a CUDA graph.
    return torch.autocast(device.type, torch.bfloat16, cache_enabled=False)


@contextmanager
def matmul_precision(precision: Precision) -> Iterator[None]:
    """TF32 is a switch for the whole process, and torch has it on for convolutions by default.

    So it is set only while a learner works.
    """
    cudnn = torch.backends.cudnn
    switches: list[Any] = [torch.backends.cuda.matmul, cudnn.conv, cudnn.rnn]
    before = [each.fp32_precision for each in switches]
    for each in switches:
        each.fp32_precision = "tf32" if precision == "tf32" else "ieee"
    try:
        yield
    finally:
        for each, earlier in zip(switches, before, strict=True):
            each.fp32_precision = earlier
