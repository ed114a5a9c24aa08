"""`offbeat serve` under load, with every answer checked.

    python -m benchmarks.serving [--earlier COMMIT] [--replicas N] [--changes N]

The policy is IQL's, with 17 observations, 6 actions and 2x256 networks. Each client sends one
observation at a time over one connection, from this machine and on its cores. The lone client asks
/health, which does nothing, before each request. Then an alias goes back and forth between two
policies, under the load of 8 clients.
"""

import json
import os
import sys
import threading
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection
from pathlib import Path

import click
import numpy as np

from benchmarks.learner import random_episodes
from benchmarks.support import synthetic
from benchmarks.support.jobs import checkout_of, offbeat, scratch
from benchmarks.support.registry import registered
from benchmarks.support.reporting import ROOT, Result, Target, benchmark_command, conclude, show
from benchmarks.support.servers import Server, free_port
from offbeat import Policy, TorchLearner, load_policy
from offbeat.algos import IQL

OBS = np.random.default_rng(0).standard_normal((1000, 17), np.float32)
BODIES = [json.dumps({"obs": row}).encode() for row in OBS.tolist()]


def timed(
    connection: HTTPConnection, path: str, body: bytes | None
) -> tuple[float, int, str, bytes]:
    started = time.perf_counter()
    connection.request("POST" if body else "GET", path, body)
    response = connection.getresponse()
    content = response.read()
    seconds = time.perf_counter() - started
    return seconds, response.status, response.getheader("Model-Version", ""), content


def load(port: int, policies: Sequence[Policy], clients: int, ended: threading.Event) -> Result:
    """With several policies, an answer has to be that of the version which it names."""

    def client(number: int) -> list[tuple]:
        found = []
        with closing(HTTPConnection("127.0.0.1", port, timeout=60)) as connection:
            while not ended.is_set():
                row = (number + len(found)) % len(BODIES)
                empty = timed(connection, "/health", None)[0] if clients == 1 else np.nan
                found.append((row, empty, *timed(connection, "/act", BODIES[row])))
        return found

    started = time.perf_counter()
    with ThreadPoolExecutor(clients) as pool:
        answers = [each for own in pool.map(client, range(clients)) for each in own]
    lasted, expected = time.perf_counter() - started, [each.act(OBS) for each in policies]
    wrong = sum(
        status != 200
        or not np.allclose(
            json.loads(content)["action"],
            expected[int(version) - 1 if policies[1:] else 0][row],
            1e-5,
            1e-5,
        )
        for row, _, _, status, version, content in answers
    )
    empty, seconds = np.array([each[1:3] for each in answers]).T
    median, slow = 1000 * np.quantile(seconds, [0.5, 0.99])
    found = {"clients": clients, "requests": len(answers), "wrong": int(wrong)}
    found |= {"median_ms": median, "p99_ms": slow}
    return found | (
        {"empty_ms": 1000 * np.median(empty)}
        if clients == 1
        else {"per_second": len(answers) / lasted}
    )


def server_of(checkout: Path, *arguments: object, **env: str) -> Server:
    port = free_port()
    command = [sys.executable, "-P", "-m", "offbeat", "serve", *arguments, "--port", port]
    env = os.environ | env | {"PYTHONPATH": str(checkout)}
    return Server(command, port, "/health", env, checkout)  # Ray's workers import from their folder


def trained_by(checkout: Path, folder: Path) -> Path:
    """A later release opens an earlier one's policy, but not the other way round."""
    synthetic.write_log(log := folder / "log.parquet", synthetic.seeds_for(5000))
    short = "--algo", "iql", "--updates", 10, "--set", "mlflow.enabled=false"
    offbeat(folder, "train", log, *short, "--out", folder / "run", checkout=checkout)
    return folder / "run"


def steady(name: str, server: Server, policy: Policy, clients: int, seconds: float) -> list[Result]:
    runs = []
    with server:
        for count, length in ((clients, 1), (1, seconds / 2), (clients, seconds)):
            threading.Timer(length, (ended := threading.Event()).set).start()
            runs.append({"server": name} | load(server.port, [policy], count, ended))
        server.stop()
    return runs[1:]  # the first warms it up


def changing(
    name: str, folder: Path, policies: list[Policy], changes: int, *flags: object
) -> Result:
    (own := folder / name).mkdir()
    client, store = registered(own, "policy", policies)
    arguments = "models:/policy@champion", "--poll", 0.05, *flags
    with (
        server_of(ROOT, *arguments, MLFLOW_TRACKING_URI=store) as server,
        ThreadPoolExecutor() as pool,
    ):
        loaded = pool.submit(load, server.port, policies, 8, ended := threading.Event())
        try:
            for number in range(1, changes + 1):
                client.set_registered_model_alias(
                    "policy", "champion", version := str(1 + number % 2)
                )
                server.wait_for_version(version)
        finally:
            ended.set()
        result = loaded.result()
        server.stop()
    return result | {"server": f"{name}, {changes} changes"}


@benchmark_command(__doc__)
@click.option("--earlier", default="c8423c0", help="The commit to compare with, or nothing.")
@click.option("--seconds", default=10.0)
@click.option("--clients", default=32)
@click.option("--replicas", default=2, help="On Ray Serve; 0 leaves that out.")
@click.option("--changes", default=100)
def main(earlier: str, seconds: float, clients: int, replicas: int, changes: int) -> None:
    policies = [TorchLearner(IQL(), random_episodes()[0], seed=seed).policy() for seed in (0, 1)]
    with scratch() as folder:
        checkout = checkout_of(earlier, folder) if earlier else ROOT
        saved = trained_by(checkout, folder)
        how = load_policy(saved), clients, seconds
        on_ray = "--engine", "ray", "--replicas", replicas
        runs = steady("embedded", server_of(ROOT, saved), *how)
        lone, many = runs
        latency = float(lone["median_ms"] / lone["empty_ms"])
        targets = [Target("one client's latency, over the empty route's", latency, high=2)]
        if earlier:
            runs += steady(earlier, server_of(checkout, saved), *how)
            rate = many["per_second"] / runs[-1]["per_second"]
            targets.append(Target(f"requests a second, over {earlier}'s", rate, low=5))
        logging = server_of(ROOT, saved, "--log", folder / "decisions.jsonl")
        runs += steady("embedded, with --log", logging, *how)
        runs.append(changing("embedded", folder, policies, changes))
        if replicas:
            runs += steady(f"{replicas} replicas", server_of(ROOT, saved, *on_ray), *how)
            runs.append(changing(f"{replicas} replicas", folder, policies, changes, *on_ray))
    columns = {
        "server": ("Server", ""),
        "clients": ("Clients", ""),
        "requests": ("Requests", ","),
        "per_second": ("A second", ",.0f"),
        "median_ms": ("Median ms", ".2f"),
        "p99_ms": ("99th percentile", ".2f"),
        "empty_ms": ("Empty route", ".2f"),
    }
    show(runs, columns)
    targets.append(Target("errors and wrong answers", sum(run["wrong"] for run in runs), high=0))
    conclude("serving", runs, targets)


if __name__ == "__main__":
    main()
