"""Ray Data executions that outlast a window, and what Ray's failures are called."""

import threading
import time
from functools import partial

import numpy as np
import pytest
import ray
from hypothesis import given
from hypothesis import strategies as st

from offbeat import InputError, LearnerGroup, OfflinePreLearner, TorchLearner, TrainingError
from offbeat.algos import BC
from offbeat.errors import WorkerLost
from offbeat.learners.distributed.actors import Actors
from offbeat.learners.distributed.resources import Share
from offbeat.runtime import pipelines, privacy
from offbeat.runtime.boxes import boxed, unboxed
from offbeat.runtime.startup import ray_session, start_ray, stop_ray
from tests.algos.toys import SPECS, small
from tests.datasets.episode_logs import flat, make_episodes, prepared


@given(st.lists(st.tuples(st.integers(0, 70), st.sampled_from("?bfd"), st.booleans()), max_size=4))
def test_a_box_gives_back_aligned_arrays_of_any_layout(kinds):
    arrays = [np.arange(3 * rows).astype(kind).reshape(rows, 3) for rows, kind, _ in kinds]
    arrays = [each.T if kind[2] else each for each, kind in zip(arrays, kinds, strict=True)]
    text, *found = unboxed(boxed(["é", *arrays]))
    assert text == "é"
    for own, expected in zip(found, arrays, strict=True):
        np.testing.assert_array_equal(own, expected, strict=True)
        assert own.flags.aligned


def noted(folder, item):
    (folder / str(item)).touch()
    return item


@pytest.fixture
def executions(monkeypatch):
    begun, make = [], pipelines._dataset
    monkeypatch.setattr(pipelines, "_dataset", lambda *given: begun.append(0) or make(*given))
    return begun


def test_a_pass_is_one_execution_whatever_its_windows(tmp_path, executions):
    data = prepared(tmp_path, flat(make_episodes([5] * 8, next_obs=True)), shard_rows=15)
    prelearner = OfflinePreLearner.for_algorithm(algorithm := BC(hidden=(4,)), data.spec)
    digests = []
    for data.engine in ("local", "ray"):
        [stream] = data.sample(2, prelearner=prelearner, window_rows=4)
        learner = TorchLearner(algorithm, data.spec)
        learner.update_from_iterator(stream, 30)
        learner.close()
        digests.append(learner.weights_sha256())
    assert (stream.windows_per_pass, len(executions), digests[0]) == (10, 2, digests[1])


def test_a_waiting_execution_rests_and_reads_only_so_far_ahead(tmp_path, ray_running):
    results = pipelines.stream_items(partial(noted, tmp_path), range(20), on_ray=True, ahead=2)
    assert next(results) == 0
    before = time.process_time()
    time.sleep(2)
    assert time.process_time() - before < 1
    assert len(list(tmp_path.iterdir())) <= 3
    assert list(results) == list(range(1, 20))


@pytest.mark.slow
def test_a_slow_consumer_is_no_stuck_reader_but_a_slow_task_is(
    ray_running, monkeypatch, executions
):
    list(pipelines.map_items(abs, range(4), on_ray=True))  # the workers are up
    monkeypatch.setattr(pipelines, "_SHORTEST_STALL_SECONDS", 0)
    with ray_session(stall_seconds=4):
        results = pipelines.stream_items(abs, range(8), on_ray=True, ahead=2)
        assert next(results) == 0
        time.sleep(6)
        assert (list(results), len(executions)) == (list(range(1, 8)), 3)
        with pytest.raises(WorkerLost, match="A data reader is stuck: no progress for 4 s"):
            list(pipelines.stream_items(time.sleep, [60], on_ray=True))


@pytest.mark.slow
def test_stopping_ray_ends_a_waiting_execution_which_goes_on_with_the_next_ray(ray_running):
    results = pipelines.stream_items(partial(np.full, 1 << 18), range(8), on_ray=True, ahead=2)
    first = next(results)
    stop_ray()
    time.sleep(1)
    assert not ray.is_initialized()
    assert not ray._private.auto_init_hook.enable_auto_connect
    assert not any("StreamingExecutor" in each.name for each in threading.enumerate())
    assert [each[-1] for each in (first, *results)] == list(range(8))


def test_an_actor_that_cannot_be_built_is_not_called_lost(ray_running, monkeypatch):
    from offbeat.learners.distributed import actors

    class Broken:
        def __init__(self, *arguments):
            raise ImportError("no module named mine")

        def call(self, method): ...

    monkeypatch.setattr(actors, "LearnerWorker", Broken)
    group = Actors(1, Share(1, 0, 0), 60)
    with pytest.raises(TrainingError, match=r"(?s)Learner 0 cannot start.*named mine") as caught:
        group.locate()
    group.close()
    assert not isinstance(caught.value, WorkerLost)


@pytest.mark.slow
def test_a_runtime_env_that_cannot_be_set_up_gets_rays_words():
    stop_ray()
    with ray_session(runtime_env={"conda": "absent"}):
        with pytest.raises(InputError, match=r"(?s)Setting runtime_env: .*conda"):
            LearnerGroup(small("bc"), SPECS["discrete"], 1)
        with pytest.raises(InputError, match=r"(?s)Setting runtime_env: .*conda"):
            list(pipelines.map_items(abs, [1], on_ray=True))


def test_a_newer_ray_is_not_started(monkeypatch):
    monkeypatch.setattr(ray, "__version__", "2.100.0")
    with (
        pytest.raises(InputError, match=r"pip install 'ray<2\.62'"),
        privacy.private_start("token"),
    ):
        pass


@pytest.mark.slow
def test_a_ray_with_an_open_port_is_stopped(monkeypatch):
    stop_ray()
    monkeypatch.setattr(privacy, "_is_loopback", lambda address: False)
    with pytest.raises(TrainingError, match="which other machines can reach"):
        start_ray()
    assert not ray.is_initialized()
