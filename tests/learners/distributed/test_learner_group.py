import os
import signal
import time

import psutil
import pytest

from offbeat import (
    Callback,
    InputError,
    LearnerGroup,
    OfflineData,
    OfflinePreLearner,
    Trainer,
    TrainingError,
)
from offbeat.errors import WorkerLost
from offbeat.learners.distributed.resources import Share, after_a_loss, place_ranks, plan_share
from offbeat.runtime.processes import is_alive
from tests.algos.toys import (
    CASES,
    SPECS,
    USE_A_BATCH_STATISTIC,
    InOrder,
    assert_states_close,
    random_batches,
    share_of,
    small,
)
from tests.support import random_log, write_log
from tests.training.test_checkpoints import interrupt
from tests.training.test_trainer import column

pytestmark = pytest.mark.usefixtures("ray_running")


def rebuilt(group, **arguments):
    """New learners in the group's actors, which take seconds to start."""
    group.actors.call("build", arguments)
    return group


ONE_OF_EACH = list(dict(reversed(CASES)).items())


@pytest.mark.parametrize(
    "cases", [ONE_OF_EACH, pytest.param(CASES, marks=pytest.mark.slow)], ids=["some", "all"]
)
def test_two_ranks_equal_one_at_twice_the_batch_and_train_on_any_split(tmp_path, cases):
    with LearnerGroup(small("bc"), SPECS["discrete"], 2) as pair:
        for name, space in cases:
            arguments = {"algorithm": small(name), "spec": SPECS[space], "total_updates": 20}
            batches, lone = random_batches(space, 20, rows=16), LearnerGroup(**arguments)
            halves = [share_of(batches, rank, 2) for rank in (0, 1)]
            report = rebuilt(pair, **arguments).update_from_iterator(halves, 20)
            expected = lone.update_from_iterator([batches], 20)
            first, second = pair.actors.call("get_state")
            assert_states_close(first, second, 0)
            if name in USE_A_BATCH_STATISTIC:
                continue
            # A softmax ignores a common bias, whose gradient is mere rounding that Adam magnifies.
            has_softmax = space == "candidates" or name == "dt"
            assert_states_close(first, lone.get_state(), 1e-2 if has_softmax else 1e-5)
            for key in (key for key in report if key.endswith("_loss")):
                assert report[key] == pytest.approx(expected[key], rel=1e-5, abs=1e-6)
            assert (report["dataset_num_iters_trained"], report["num_rows_trained"]) == (40, 320)

        for lengths in ([7] * 143, [50]):  # 1,001 rows; a single episode
            data = OfflineData(
                write_log(tmp_path / f"{len(lengths)}.parquet", **random_log(lengths))
            )
            prelearner = OfflinePreLearner.for_algorithm(small("marwil"), data.spec)
            streams = data.sample(100, 2, prelearner=prelearner)
            report = rebuilt(pair, algorithm=small("marwil"), spec=data.spec).update_from_iterator(
                streams
            )
            assert report["dataset_num_iters_trained"] == {143: 12, 1: 2}[len(lengths)]
            assert_states_close(*pair.actors.call("get_state"), 0)

        for name, chunk in (("spibb", 1), ("ifql", 2)):  # each rank looks over the whole log
            columns = random_log([7] * 30, discrete=name == "spibb")
            data = OfflineData(write_log(tmp_path / f"{name}.parquet", **columns))
            prelearner = OfflinePreLearner.for_algorithm(small(name), data.spec, chunk=chunk)
            arguments = {"algorithm": small(name), "spec": prelearner.spec}
            lone = LearnerGroup(**arguments)
            for group in (rebuilt(pair, **arguments), lone):
                group.update_from_iterator(data.sample(8, group.size, prelearner=prelearner), 2)
            first, second = pair.actors.call("get_state")
            assert_states_close(first, second, 0)
            key = "networks/table/logits" if name == "spibb" else "networks/actor/frame.weight"
            assert first.tensors[key].any()
            assert (first.tensors[key] == lone.get_state().tensors[key]).all()

        places = pair.actors.places
        listening = [
            connection.laddr.ip
            for place in places
            for connection in psutil.Process(place.pid).net_connections()
            if connection.status == psutil.CONN_LISTEN
        ]
        assert listening
        assert set(listening) <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}


class Stalls(InOrder):
    def __iter__(self):
        yield self.batches[0]
        time.sleep(600)


@pytest.mark.slow
def test_a_stuck_rank_is_named_at_the_deadline():
    batches = random_batches("discrete", 4)
    with LearnerGroup(small("bc"), SPECS["discrete"], 2, deadline=3) as pair:
        with pytest.raises(
            WorkerLost, match=r"Learner 1 \(rank 1, pid \d+ .* is stuck: no progress for 3 s"
        ):
            pair.update_from_iterator([batches, Stalls(batches)], 4)
        pair.rebuild()
        os.kill(pair.actors.places[0].pid, signal.SIGSTOP)
        frozen = psutil.Process(pair.actors.places[0].pid)
        pair.deadline = 3
        with pytest.raises(WorkerLost, match=r"Learner 0 .* is stuck"):
            pair.get_state()
    psutil.wait_procs([frozen], timeout=30)
    assert not is_alive(frozen)


class KillsALearner(Callback):
    def __init__(self, at_iteration):
        self.due = {at_iteration}

    def after_result(self, trainer, result):
        if result["iteration"] in self.due:
            self.due.clear()
            os.kill(trainer.group.actors.places[-1].pid, signal.SIGKILL)


@pytest.mark.slow
@pytest.mark.parametrize(("learners", "window_rows"), [(2, None), (1, None), (1, 96), (2, 48)])
def test_a_killed_learner_is_replaced_and_the_weights_are_the_same(
    make_job, caplog, learners, window_rows
):
    settings = {"algo": "marwil", "learners": learners, "window_rows": window_rows, "updates": 30}
    expected, job = Trainer(make_job("whole", **settings)).fit(), make_job(**settings)
    result = Trainer(job, [KillsALearner(2)]).fit()
    assert (result["weights_sha256"], result["restarts"]) == (expected["weights_sha256"], 1)
    assert column(job, "dataset_num_iters_trained_lifetime") == [learners * n for n in (10, 20, 30)]
    assert f"Learner {learners - 1} (rank {learners - 1}, pid" in caplog.text


@pytest.mark.slow
def test_restarts_run_out_and_another_learner_count_can_resume(make_job):
    job = make_job(learners=2, faults__max_restarts=0)
    with pytest.raises(TrainingError, match=r"died\. No restarts are left"):
        Trainer(job, [KillsALearner(2)]).fit()
    interrupt(make_job(learners=0, resume=True), 1)
    assert Trainer(make_job(learners=1, resume=True)).fit()["updates"] == 40
    assert column(job, "dataset_num_iters_trained_lifetime") == [20, 30, 40, 50]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"learners": 5000}, "--learners 5000 cannot be had"),
        ({"learners": 2, "cpus_per_learner": 5000}, "with cpus_per_learner 5000 cannot be had"),
        ({"learners": 100, "gpus_per_learner": 1}, "--gpus-per-learner 1 cannot be had"),
    ],
)
def test_resources_that_cannot_be_had_are_refused_up_front(make_job, settings, message):
    job = make_job(**settings)
    with pytest.raises(InputError, match=message):
        Trainer(job).fit()
    assert not job.out.exists()


@pytest.mark.parametrize(
    ("request_", "nodes", "share"),
    [
        ((2, None, 0), [{"CPU": 2}], Share(1, 0, 0)),  # nothing reserved, or readers would starve
        ((1, None, 0), [{"CPU": 8}], Share(8, 0, 0)),
        ((2, 3, 0), [{"CPU": 8}], Share(3, 3, 0)),
        ((4, None, 0), [{}, {"CPU": 8}, {"CPU": 8}], Share(4, 0, 0)),
        ((4, None, 0.5), [{"CPU": 16, "GPU": 2}], Share(1, 1, 0.5)),
    ],
)
def test_shares(request_, nodes, share):
    assert plan_share(*request_, nodes) == share


def test_ranks_are_placed_in_proportion_to_the_cores():
    nodes = {"head": {}, "small": {"CPU": 4}, "large": {"CPU": 12}}
    assert sorted(place_ranks(4, nodes)) == ["large", "large", "large", "small"]


def test_fractions_do_not_add_up_across_gpus_and_sharers_use_gloo():
    with pytest.raises(InputError, match="2 GPUs, which is room for 2"):
        plan_share(3, None, 0.6, [{"CPU": 8, "GPU": 2}])
    assert [Share(1, 0, gpus).backend for gpus in (0, 0.5, 1)] == ["gloo", "gloo", "nccl"]


def test_cores_count_only_on_the_nodes_that_have_the_gpus():
    with pytest.raises(InputError, match=r"cpus_per_learner 4 and with --gpus.* room for 1 such"):
        plan_share(2, 4, 1, [{"CPU": 6, "GPU": 2}, {"CPU": 64}])


def test_a_rebuilt_group_does_not_count_on_a_node_that_may_be_dead():
    assert after_a_loss(Share(2, 2, 0), 2, [{"CPU": 4}] * 2).reserved_cpus == 0
    assert after_a_loss(Share(2, 2, 0), 2, [{"CPU": 4}] * 3).reserved_cpus == 2
