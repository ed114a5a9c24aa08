"""Threads that share a machine, and the optimiser that runs on them."""

import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import pytest
import torch

from offbeat import TorchLearner
from offbeat.algos import IQL, ReBRAC
from offbeat.algos.base import Adam
from offbeat.learners import cores
from offbeat.learners.backend import Backend
from offbeat.learners.fast.backends import Fast
from offbeat.learners.fast.kernels import library
from offbeat.learners.fast.kernels.chain import dense_chain
from offbeat.learners.fast.threads import TorchThreads
from offbeat.learners.optimiser import FlatAdam
from tests.algos.toys import SPECS, random_batches, small
from tests.support import child_environment

needs_kernels = pytest.mark.skipif(not library.load(), reason="there are no C kernels")


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


def gradients(copies, rows, by_torchs=False):
    random, sizes = torch.Generator().manual_seed(0), (20, 200, 130, 3)
    shapes = [s for i, o in pairwise(sizes) for s in ((copies, i, o), (copies, o))]
    x, *weights = (torch.randn(s, generator=random).requires_grad_() for s in [(rows, 20), *shapes])
    with library.using(library.load()), TorchThreads(are_wanted=by_torchs):
        y = dense_chain(x, weights)
        return y, *torch.autograd.grad(y.square().sum(), [x, *weights])


@needs_kernels
@pytest.mark.parametrize(("copies", "rows"), [(1, 256), (3, 300), (16, 70)])
def test_whoever_takes_a_task_the_result_is_the_same(threads, copies, rows):
    """More threads than cores, two callers and both kinds of thread: helpers are often late."""
    threads(1)
    expected = gradients(copies, rows)
    for count in (2, 7, 3):
        threads(count)
        with ThreadPoolExecutor(2) as callers:
            for found in callers.map(gradients, [copies] * 20, [rows] * 20, [False, True] * 10):
                assert all(map(torch.equal, found, expected))


@needs_kernels
def test_helpers_go_to_sleep_and_torch_gets_its_threads_back(threads):
    threads(3)
    gradients(1, 256)
    time.sleep(0.05)
    before = time.process_time()
    time.sleep(0.3)
    assert time.process_time() - before < 0.15
    assert torch.get_num_threads() == 3


@needs_kernels
@pytest.mark.parametrize(
    ("algorithm", "space", "rows", "are_wanted"),
    [
        (IQL(), "continuous", 256, False),
        (ReBRAC(), "continuous", 256, False),
        (small("bc"), "images", 512, True),
    ],
)
def test_torchs_threads_wake_only_for_large_kernels(threads, algorithm, space, rows, are_wanted):
    threads(2)
    learner = TorchLearner(algorithm, SPECS[space])
    learner.update_from_iterator(random_batches(space, 1, rows=rows), 2)
    assert {not each.replay._light for each in learner.update.gradients} == {are_wanted}


@needs_kernels
@pytest.mark.parametrize("count", [1, 13, 100_013])
def test_adam_and_targets_in_c_are_torchs(kernels_or_none, count):
    found = []
    for backend in (Backend(), Fast(kernels=kernels_or_none)):
        torch.manual_seed(0)
        adam = FlatAdam(torch.randn(count), Adam(0.01, weight_decay=0.1), backend)
        targets = torch.zeros(3, count)
        for _ in range(5):
            adam.step(torch.randn(count))
            for target, rate in zip(targets, (0.005, 0.7, 1), strict=True):
                backend.follow(target, adam.weights, rate)
        assert targets[2].equal(adam.weights)
        found.append((adam.weights, adam.mean, adam.square, adam.steps, targets))
    torch.testing.assert_close(*found, rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize(
    ("groups", "files", "expected"),
    [
        ("0::/", {"cpu.max": "max 100000"}, 16),
        ("0::/", {"cpu.max": "250000 100000"}, 2),
        ("0::/a/b", {"a/b/cpu.max": "max 100000", "a/cpu.max": "400000 100000"}, 4),
        ("0::/elsewhere", {"cpu.max": "50000 100000"}, 1),
        (
            "3:cpu,cpuacct:/x",
            {"cpu,cpuacct/cpu.cfs_quota_us": "300", "cpu,cpuacct/cpu.cfs_period_us": "100"},
            3,
        ),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100"}, 16),
        ("0::/", {"cpu.max": "6400000 100000"}, 16),
    ],
)
def test_cores_are_limited_by_affinity_and_quotas(tmp_path, monkeypatch, groups, files, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(16))
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | {"proc/self/cgroup": groups}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert cores.usable_cores(tmp_path) == expected


def test_a_quota_lowers_the_threads_unless_the_user_has_set_them(threads, monkeypatch):
    monkeypatch.setattr(cores, "usable_cores", lambda: 2)
    threads(8)
    monkeypatch.setenv("OMP_NUM_THREADS", "8")
    assert cores.limit_threads() == 8
    monkeypatch.delenv("OMP_NUM_THREADS")
    assert cores.limit_threads() == 2


@pytest.mark.slow
def test_a_job_reads_its_log_while_it_imports_and_never_loads_sympy(tmp_path, log):
    script = """
import os, sys
from offbeat.cli.main import main
sys.addaudithook(lambda e, a: e == "os.rename" and "shards" in str(a[0]) and print(os.getpid()))
try:
    main()
finally:
    print(os.getpid(), "sympy" in sys.modules)
"""
    flags = "--algo iql --updates 3 --out run --set mlflow.enabled=false"
    command = [sys.executable, "-u", "-c", script, "train", log, *flags.split()]
    lines = subprocess.check_output(command, cwd=tmp_path, env=child_environment()).splitlines()
    job, has_sympy = lines[-1].split()
    assert (lines[0].isdigit(), lines[0] != job, has_sympy) == (True, True, b"False")
    assert len(list((tmp_path / "cache").iterdir())) == 1
