"""The learner alone, on rows already on its device. It needs neither Ray nor MLflow.

    python -m benchmarks.learner [--algo NAME]... [--batch-size B]...

The rows have 17 observations and 6 actions. On a GPU every precision is timed, with and without
the CUDA graph.
"""

import argparse
import statistics
import time
from itertools import product

import numpy as np
import torch

from offbeat.algos import ALGORITHMS
from offbeat.core.spaces import Continuous, ObservationSpace
from offbeat.core.spec import DataSpec, Moments, Statistics
from offbeat.learners.learner import TorchLearner
from offbeat.learners.stack import LearnerStack
from offbeat.prelearners import Episodes, OfflinePreLearner

OBSERVATIONS, ACTIONS, EPISODES, STEPS = 17, 6, 200, 500


def random_episodes():
    random, rows = np.random.default_rng(0), EPISODES * STEPS
    obs = random.standard_normal((rows, OBSERVATIONS), np.float32)
    action = random.uniform(-1, 1, (rows, ACTIONS)).astype(np.float32)
    reward = random.standard_normal(rows)
    moments = Statistics(*map(Moments.of, (obs, action, reward)))
    spec = DataSpec(ObservationSpace.vector(OBSERVATIONS), Continuous.unit(ACTIONS), moments)
    columns = {"obs": obs, "action": action, "reward": reward, "next_obs": np.roll(obs, -1, 0)}
    return spec, Episodes.of([STEPS] * EPISODES, terminated=np.zeros(rows, bool), **columns)


class InMemory:
    """One resident window, as `OfflineData.sample` gives for a small log."""

    resident, windows_per_pass = True, 1

    def __init__(self, prelearner, episodes, batch_size):
        self.prelearner, self._batch_size = prelearner, batch_size
        self._columns = prelearner(episodes)

    def load(self, pass_index, window, cancelled=None):
        return self._columns

    def order(self, pass_index, window, rows):
        shape = (rows // self._batch_size, self._batch_size)
        return np.resize(np.random.default_rng(pass_index).permutation(rows), shape)


def updates_per_second(name, batch_size, seconds, rounds=3, members=1, **options):
    """Of all the members together."""
    algorithm, (spec, episodes) = ALGORITHMS[name](), random_episodes()
    stream = InMemory(OfflinePreLearner.for_algorithm(algorithm, spec), episodes, batch_size)
    options["total_updates"] = 10**6
    learners = [TorchLearner(algorithm, spec, seed=seed, **options) for seed in range(members)]
    learner = LearnerStack(learners) if members > 1 else learners[0]

    def rate(count):
        started = time.perf_counter()
        learner.update_from_iterator(stream, count)  # its report waits for the device
        return count / (time.perf_counter() - started)

    rate(30)  # by then every phase is traced or captured
    count = max(10, round(rate(20) * seconds))
    return [members * rate(count) for _ in range(rounds)]


def variants():
    if not torch.cuda.is_available():
        return [{}]
    return [
        {"device": "cuda", "precision": precision, "cuda_graph": graph}
        for precision, graph in product(("float32", "tf32", "bf16"), (True, False))
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--algo", action="append", choices=ALGORITHMS)
    parser.add_argument("--batch-size", action="append", type=int)
    parser.add_argument("--seconds", type=float, default=2, help="for each of three rounds")
    arguments = parser.parse_args()
    if torch.cuda.is_available():
        print(torch.cuda.get_device_name(), "torch", torch.__version__)
    else:
        print(f"CPU, {torch.get_num_threads()} threads, torch {torch.__version__}")
    for name, size, options in product(
        arguments.algo or ("bc", "iql"), arguments.batch_size or (256,), variants()
    ):
        rates = updates_per_second(name, size, arguments.seconds, **options)
        print(
            f"{name:8} batch {size:<6} {statistics.median(rates):8,.0f} updates/s "
            f"({min(rates):,.0f} to {max(rates):,.0f})  {options or ''}"
        )


if __name__ == "__main__":
    main()
