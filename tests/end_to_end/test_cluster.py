"""Jobs that join a real Ray cluster of two nodes on loopback."""

import json
import os
import socket
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import pytest

from benchmarks.support.harness import RunningJob, titled
from offbeat import InputError, Job, LearnerGroup, OfflineData, OfflinePreLearner, Trainer
from offbeat.learners.distributed.actors import Actors
from offbeat.learners.group import check_resources
from offbeat.runtime.local_cluster import LocalCluster
from offbeat.runtime.pipelines import map_items
from offbeat.runtime.processes import is_alive, node_processes
from offbeat.runtime.startup import live_nodes, ray_session, start_ray, stop_ray
from tests.algos.toys import SPECS, small
from tests.runtime.test_startup import is_loopback, listeners
from tests.support import OFFBEAT, child_environment, random_log, write_log


@pytest.fixture(autouse=True)
def _no_other_ray():
    stop_ray()
    yield
    stop_ray()


@pytest.fixture
def cluster(monkeypatch):
    with LocalCluster(num_cpus=1) as started:
        started.add_node(num_cpus=1)
        for name, value in started.environment.items():
            monkeypatch.setenv(name, value)
        yield started
        stop_ray()


@pytest.fixture
def log(tmp_path):
    return write_log(tmp_path / "log.parquet", **random_log([50] * 20))


@pytest.mark.slow
def test_a_job_spreads_over_the_nodes_gets_its_environment_and_leaves_the_cluster_up(
    tmp_path, cluster, log, monkeypatch
):
    monkeypatch.setenv("SHADE", "blue")
    job = Job(
        data=log,
        algo=small("iql"),
        updates=20,
        learners=2,
        out=tmp_path / "run",
        runtime_env={"env_vars": {"COLOUR": "${env:SHADE}"}},
        mlflow={"enabled": False},
    )
    with Trainer(job) as trainer:
        assert len({place.node for place in trainer.group.actors.places}) == 2
        assert trainer.train()["dataset_num_iters_trained"] == 40
        assert len(set(trainer.group.actors.call("weights_sha256"))) == 1
        assert list(map_items(os.getenv, ["COLOUR"], on_ray=True)) == ["blue"]
        learners = titled(cluster.processes(), "ray::LearnerWorker")
        assert all(is_loopback(address.ip) for address in listeners(cluster.processes()))

        data = OfflineData(log, engine="ray")
        [stream] = data.sample(8, prelearner=OfflinePreLearner(data.spec))
        Path(stream.blocks[0].shard.path).unlink()  # as absent as on a node without the share
        with pytest.raises(
            InputError, match=r"worker on 127.0.0.1 cannot see a path: .*shard-00000"
        ):
            next(iter(stream))
    with ray_session():
        assert len(live_nodes()) == 2
    assert len(learners) == 2
    deadline = time.monotonic() + 15  # Ray ends a released actor in its own time
    while any(map(is_alive, learners)):
        assert time.monotonic() < deadline
        time.sleep(0.1)


@pytest.mark.slow
def test_a_job_outlives_a_node(tmp_path, cluster, log):
    arguments = (
        *(log, "--algo", "marwil", "--learners", 2, "--updates", 1200, "--batch-size", 8),
        *(
            "--updates-per-iteration",
            100,
            "--set",
            "algo.hidden=[16]",
            "--set",
            "mlflow.enabled=false",
        ),
    )
    with RunningJob(*arguments, out=tmp_path / "whole") as whole:
        assert whole.wait() == 0, whole.output
    with RunningJob(*arguments, out=tmp_path / "run") as job:
        job.wait_until(job.checkpoints, pause=0.01)
        assert titled(node_processes(cluster.nodes[1]), "ray::LearnerWorker")
        cluster.kill_node(cluster.nodes[1])
        assert job.wait() == 0, job.output
    assert job.result["restarts"] >= 1
    assert job.result["weights_sha256"] == whole.result["weights_sha256"]


@pytest.mark.slow
def test_ray_job_submit_trains_and_ray_job_stop_leaves_a_checkpoint(tmp_path, log):
    out = tmp_path / "run"
    train = [*OFFBEAT, "train", log, "--algo", "bc", "--learners", 1, "--out", out, "--resume"]
    endless = ["--updates", 10**9, "--updates-per-iteration", 10**9]
    with LocalCluster(num_cpus=2, dashboard=True) as cluster:
        environment = child_environment(
            **cluster.environment | {"RAY_ADDRESS": cluster.dashboard_url}
        )
        run = partial(subprocess.run, env=environment, check=True, timeout=180)
        ray_job = [str(Path(sys.executable).with_name("ray")), "job"]
        command = map(str, train + endless)
        run([*ray_job, "submit", "--submission-id", "endless", "--no-wait", "--", *command])
        deadline = time.monotonic() + 180
        while not (out / "mlflow.json").exists() and time.monotonic() < deadline:
            time.sleep(0.2)
        time.sleep(3)
        assert all(is_loopback(address.ip) for address in listeners(cluster.processes()))
        run([*ray_job, "stop", "endless"])
        [checkpoint] = (out / "checkpoints").iterdir()
        total = int(checkpoint.name.removeprefix("update-")) + 5
        run([*ray_job, "submit", "--", *map(str, train), "--updates", str(total)])
    result = json.loads((out / "result.json").read_text())
    assert (result["status"], result["updates"]) == ("finished", total)


@pytest.mark.slow
def test_learners_are_given_rays_gpus_whole_or_in_parts(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "90,91")  # logical GPUs, whatever the machine has
    start_ray(num_gpus=2)
    for learners, gpus, expected in [(2, 1, [("90",), ("91",)]), (2, 0.5, None)]:
        actors = Actors(learners, check_resources(learners, None, gpus), deadline=60)
        actors.locate()
        given = sorted(place.gpus for place in actors.places)
        actors.close()
        assert given == (expected or [given[0]] * 2)
        assert all(len(each) == 1 for each in given)
    with pytest.raises(InputError, match="room for 2 such learners"):
        check_resources(3, None, 1)
    with pytest.raises(
        InputError, match=r"Ray gave learner 0 GPU 9\d .* torch finds no CUDA device"
    ):
        LearnerGroup(small("bc"), SPECS["discrete"], 1, gpus_per_learner=1)


def test_a_cluster_that_is_not_there_is_refused_at_once():
    with socket.socket() as unanswered:
        unanswered.bind(("127.0.0.1", 0))
        with pytest.raises(InputError, match=r"Cannot join the Ray cluster at 127\.0\.0\.1:"):
            start_ray(f"127.0.0.1:{unanswered.getsockname()[1]}")
