"""Placing learners and a sweep's slots on two nodes, each with four CPUs and two logical GPUs."""

import time

import pytest
import ray

from offbeat import LearnerGroup, Trainer
from offbeat.errors import WorkerLost
from offbeat.learners.distributed import actors
from offbeat.learners.distributed.reservation import Reservation
from offbeat.learners.distributed.resources import Share
from offbeat.runtime.local_cluster import LocalCluster
from offbeat.runtime.startup import start_ray, stop_ray
from offbeat.workflows.scheduling import run_on_ray
from tests.algos.toys import SPECS, small


@pytest.fixture
def cluster(monkeypatch):
    stop_ray()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "90,91")
    with LocalCluster(num_cpus=4, num_gpus=2) as started:
        started.add_node(num_cpus=4, num_gpus=2)
        for name, value in started.environment.items():
            monkeypatch.setenv(name, value)
        start_ray()
        yield started
        stop_ray()


def standing():
    """The strategy of each placement group that has not been removed, and its count of nodes."""
    return [
        (group["strategy"], len(set(group["bundles_to_node_id"].values())))
        for group in ray.util.placement_group_table().values()
        if group["state"] != "REMOVED"
    ]


def wait_for_free(resource, count):
    deadline = time.monotonic() + 30
    while ray.available_resources().get(resource, 0) != count:
        assert time.monotonic() < deadline
        time.sleep(0.1)


@pytest.mark.slow
def test_a_group_is_packed_and_one_that_does_not_fit_holds_nothing(cluster, make_job, monkeypatch):
    other_job = Reservation(2, 0, 1, "pack")
    other_job.wait(30)
    assert standing() == [("PACK", 1)]
    monkeypatch.setattr(actors, "START_SECONDS", 1)
    waiting = Reservation(3, 0, 1, "pack")
    with pytest.raises(WorkerLost, match="no room in 1 s for 3 processes with 0 CPUs and 1 GPUs"):
        waiting.wait(1)
    wait_for_free("GPU", 2)
    waiting.close()
    with pytest.raises(WorkerLost, match="no room"):
        LearnerGroup(small("bc"), SPECS["discrete"], 3, gpus_per_learner=1, deadline=1)
    with pytest.raises(WorkerLost, match="no room"):
        run_on_ray([[make_job(gpus_per_learner=1, faults__deadline=1)]] * 3, 3, lambda: None)
    other_job.close()
    assert standing() == []
    wait_for_free("GPU", 4)


@pytest.mark.slow
def test_a_rank_sees_the_gpus_of_the_learners_on_its_node(cluster):
    group = actors.Actors(3, Share(1, 0, 1), 60)
    group.locate()
    seen = group.call("see_gpus", group.places)
    group.close()
    for place, (visible, own) in zip(group.places, seen, strict=True):
        has_neighbour = sum(each.node == place.node for each in group.places) == 2
        assert visible == ("90,91" if has_neighbour else place.gpus[0])
        assert visible.split(",")[own] == place.gpus[0]


@pytest.mark.slow
def test_the_job_key_spreads_learners_and_they_outlive_a_node(cluster, make_job):
    settings = {"learners": 2, "cpus_per_learner": 1}
    with Trainer(make_job("packed", **settings)) as trainer:
        trainer.train()  # its readers run outside the group
        assert len({place.node for place in trainer.group.actors.places}) == 1
    with Trainer(make_job(placement_strategy="spread", **settings)) as trainer:
        assert len({place.node for place in trainer.group.actors.places}) == 2
        assert standing() == [("SPREAD", 2)]
        cluster.kill_node(cluster.nodes[1])
        trainer.group.rebuild()
        assert standing() == [("SPREAD", 1)]
    assert standing() == []
    wait_for_free("CPU", 4)
