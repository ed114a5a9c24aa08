"""Cheaper arithmetic for the networks. Weights and optimisers stay float32."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from typing import Literal

import torch

Precision = Literal["float32", "tf32", "bf16"]


def forward_precision(precision: Precision, device: torch.device) -> AbstractContextManager[object]:
    if precision != "bf16":
        return nullcontext()
    # The cache of cast weights would go stale inside a CUDA graph.
    return torch.autocast(device.type, torch.bfloat16, cache_enabled=False)


@contextmanager
def matmul_precision(precision: Precision, on_gpu: bool = True) -> Iterator[None]:
    """TF32 is a switch for the whole process, so it is set only while a learner works."""
    with ExitStack() as switches:
        if precision == "tf32":
            switches.enter_context(_set(torch.backends.cuda.matmul, "fp32_precision", "tf32"))
        elif precision == "float32" and on_gpu:
            # Torch has it on for convolutions. After the newer switch, reading this one would
            # raise, as it does here if the user has made that choice.
            with suppress(RuntimeError):
                switches.enter_context(_set(torch.backends.cudnn, "allow_tf32", False))
        yield


@contextmanager
def _set(settings: object, name: str, value: object) -> Iterator[None]:
    before = getattr(settings, name)
    setattr(settings, name, value)
    try:
        yield
    finally:
        setattr(settings, name, before)
