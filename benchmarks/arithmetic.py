"""The matrix products in an update, and how fast this machine does such products."""

import time
from functools import cache

import torch
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.learner import InMemory, random_episodes
from offbeat import OfflinePreLearner, TorchLearner, kernels
from offbeat.algos import ALGORITHMS


@cache
def gflop(name: str) -> float:
    """Of one update at batch 256, as torch counts them. For a sweep, of one IQL member's."""
    algorithm, (spec, episodes) = ALGORITHMS.get(name, ALGORITHMS["iql"])(), random_episodes()
    stream = InMemory(OfflinePreLearner.for_algorithm(algorithm, spec), episodes, 256)
    plain = torch.backends.mkldnn.flags(enabled=False, allow_tf32=None, fp32_precision=None)
    with plain, FlopCounterMode(display=False) as counter:
        TorchLearner(algorithm, spec).update_from_iterator(stream, 2)
    return counter.get_total_flops() / 2e9


def matrix_rate(seconds: float = 0.5) -> float:
    """GFLOP/s in products of 256 x 256 matrices on all cores, by the library that training uses."""
    x, weight, out = torch.randn(3, 256, 256)
    count, started = 0, time.perf_counter()
    while time.perf_counter() - started < seconds:
        kernels._onednn(x, weight) if kernels.onednn_is_faster() else torch.mm(x, weight, out=out)
        count += 1
    return count * 2 * 256**3 / 1e9 / (time.perf_counter() - started)
