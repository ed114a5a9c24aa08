"""`offbeat serve` under load, with every answer checked.

    python -m benchmarks.serving [--requests N] [--clients N]

The policy is IQL's, with 17 observations, 6 actions and 2x256 networks. Each client sends one
observation at a time over one connection, from this machine and on its cores.
"""

import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection

import click
import numpy as np

from benchmarks.learner import random_episodes
from benchmarks.support.jobs import scratch
from benchmarks.support.reporting import Result, Target, benchmark_command, conclude, show
from benchmarks.support.servers import Server, ask, free_port
from offbeat import Policy, TorchLearner
from offbeat.algos import IQL


def load(port: int, policy: Policy, requests: int, clients: int) -> Result:
    obs = np.random.default_rng(0).standard_normal((requests, 17), np.float32)

    def client(rows: np.ndarray) -> list[tuple[float, bool]]:
        found, expected = [], policy.act(rows)
        with closing(HTTPConnection("127.0.0.1", port, timeout=60)) as connection:
            for row, action in zip(rows.tolist(), expected, strict=True):
                started = time.perf_counter()
                status, answer = ask(connection, "/act", {"obs": row})
                seconds = time.perf_counter() - started
                found.append(
                    (seconds, status == 200 and np.allclose(answer["action"], action, 1e-5, 1e-5))
                )
        return found

    started = time.perf_counter()
    with ThreadPoolExecutor(clients) as pool:
        seconds, right = np.concatenate(list(pool.map(client, np.array_split(obs, clients)))).T
    median, slow = 1000 * np.quantile(seconds, [0.5, 0.99])
    return {
        "clients": clients,
        "requests": requests,
        "wrong": int(requests - right.sum()),
        "per_second": requests / (time.perf_counter() - started),
        "median_ms": median,
        "p99_ms": slow,
    }


@benchmark_command(__doc__)
@click.option("--requests", default=10_000)
@click.option("--clients", default=32)
def main(requests: int, clients: int) -> None:
    policy, port = TorchLearner(IQL(), random_episodes()[0]).policy(), free_port()
    with scratch() as folder:
        policy.save(folder / "policy")
        with Server(
            [sys.executable, "-m", "offbeat", "serve", folder, "--port", port], port, "/health"
        ) as server:
            runs = [load(port, policy, requests // 20, 1), load(port, policy, requests, clients)]
            server.stop()
    columns = {
        "clients": ("Clients", ""),
        "requests": ("Requests", ","),
        "per_second": ("A second", ",.0f"),
        "median_ms": ("Median ms", ".1f"),
        "p99_ms": ("99th percentile", ".1f"),
    }
    show(runs, columns)
    conclude(
        "serving",
        runs,
        [Target("errors and wrong answers", sum(run["wrong"] for run in runs), high=0)],
    )


if __name__ == "__main__":
    main()
