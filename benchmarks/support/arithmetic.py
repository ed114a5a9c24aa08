"""The matrix products in an update, and how fast this machine does such products."""

import time
from functools import cache, partial

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.learner import InMemory, random_episodes
from offbeat import OfflinePreLearner, TorchLearner
from offbeat.algos import ALGORITHMS
from offbeat.learners.fast.kernels import calls, library


class _Products(TorchDispatchMode):
    """torch's own counter fails on a network that returns a bare parameter, as CQL's does."""

    flop = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func in (torch.ops.aten.mm.default, torch.ops.aten.bmm.default):
            self.flop += 2 * args[0].numel() * args[1].shape[-1]
        return func(*args, **kwargs or {})


@cache
def gflop(name: str) -> float:
    """Of one update at batch 256, at two a term. For a sweep, of one IQL member's."""
    algorithm, (spec, episodes) = ALGORITHMS.get(name, ALGORITHMS["iql"])(), random_episodes()
    stream = InMemory(OfflinePreLearner.for_algorithm(algorithm, spec), episodes, 256)
    learner = TorchLearner(algorithm, spec, trace=False, kernels=False)
    with _Products() as products:
        learner.update_from_iterator(stream, 2)
    return products.flop / 2e9


def matrix_rates() -> dict[str, float]:
    """GFLOP/s in products of 256 x 256 matrices on all cores: torch's best, and our kernels'."""
    x, weight, out = torch.randn(3, 256, 256)
    by_torch = [partial(torch.mm, x, weight, out=out)]
    if onednn := getattr(torch.ops.mkldnn, "_linear_pointwise", None):  # the quicker on AMD
        by_torch.append(partial(onednn.default, x, weight, None, "none", [], ""))
    rates = {"matrix_rate": max(map(_rate, by_torch))}
    with library.using(built := library.load()):
        own = _rate(calls.bind_forward([out], x, [weight, weight[0]])) if built else 0
    return rates | {"best_matrix_rate": max(own, rates["matrix_rate"])}


def _rate(product, seconds: float = 0.3) -> float:
    count, started = 0, time.perf_counter()
    while time.perf_counter() - started < seconds:
        product()
        count += 1
    return count * 2 * 256**3 / 1e9 / (time.perf_counter() - started)
