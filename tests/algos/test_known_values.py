"""Small logs whose right answer is known, through the whole pipeline."""

import numpy as np
import pytest
import torch

from offbeat import InputError, OfflineData, OfflinePreLearner, TorchLearner
from offbeat.algos import ALGORITHMS, BC, IQL, MARWIL
from offbeat.algos.nets.observation import Observation
from tests.algos.toys import PLAIN_SPACES, SHIPPED_CASES
from tests.support import random_log, write_log

SMALL = {"hidden": (32, 32)}
PLAIN_CASES = [case for case in SHIPPED_CASES if case[1] in PLAIN_SPACES]


def trained(algorithm, path, updates, batch_size=64, **options):
    data = OfflineData(path, **options)
    prelearner = OfflinePreLearner.for_algorithm(algorithm, data.spec)
    learner = TorchLearner(algorithm, data.spec, total_updates=updates)
    learner.update_from_iterator(data.sample(batch_size, prelearner=prelearner)[0], updates)
    return learner


def values(learner, obs):
    """V in the log's own reward units."""
    scaled = torch.tensor(learner.scalers.obs.apply(np.array(obs, np.float32)))
    return (
        learner.networks["value"](Observation(scaled)).detach().numpy()
        * learner.scalers.reward.scale[0]
    )


@pytest.mark.parametrize("batch_size", [32, 256])
def test_102_rows_and_500_requested_updates_give_500(tmp_path, batch_size):
    data = OfflineData(write_log(tmp_path / "log.parquet", **random_log([34, 34, 34])))
    report = TorchLearner(BC(**SMALL), data.spec).update_from_iterator(data.sample(batch_size), 500)
    assert (
        report["dataset_num_iters_trained"] == report["dataset_num_iters_trained_lifetime"] == 500
    )
    assert report["dataset_num_passes"] == {32: 125, 256: 500}[batch_size]


@pytest.mark.parametrize("action", [0, 0.5], ids=["discrete", "continuous"])
@pytest.mark.parametrize(
    "algorithm",
    [
        IQL(gamma=0.9, tau=0.1, critic_lr=1e-3, value_lr=1e-3, **SMALL),
        MARWIL(gamma=0.9, value_lr=3e-3, **SMALL),
    ],
    ids=["iql", "marwil"],
)
def test_reward_1_truncated_every_5_steps_is_worth_10_at_gamma_09(tmp_path, algorithm, action):
    obs = np.random.default_rng(0).normal(size=(501, 2))
    path = write_log(
        tmp_path / "log.parquet",
        obs=obs[:-1],
        next_obs=obs[1:],
        action=np.full(500, action),
        reward=np.ones(500),
        truncated=np.arange(500) % 5 == 4,
    )
    assert values(trained(algorithm, path, 2000), obs[:100]).mean() == pytest.approx(10, abs=0.15)


def test_marwil_learns_the_discounted_return_of_a_chain_rewarded_at_its_end(tmp_path):
    step = np.tile(np.arange(20), 10)
    path = write_log(
        tmp_path / "log.parquet",
        obs=np.eye(20)[step],
        action=np.zeros(200, int),
        reward=(step == 19) * 1.0,
        terminated=step == 19,
    )
    learner = trained(MARWIL(gamma=0.9, **SMALL), path, 600)
    assert values(learner, np.eye(20)[[0, 10, 19]]) == pytest.approx(
        [0.135085, 0.387420, 1], abs=0.005
    )


@pytest.mark.parametrize(("name", "space"), PLAIN_CASES)
def test_a_constant_action_comes_back_and_a_constant_column_gives_no_nan(tmp_path, name, space):
    constant = 70 if space == "discrete" else 70.0
    log = random_log([20] * 5) | {"action": np.full(100, constant)}
    log["obs"][:, 1] = log["next_obs"][:, 1] = 3.3
    policy = trained(
        ALGORITHMS[name](**SMALL), write_log(tmp_path / "log.parquet", **log), 20
    ).policy()
    assert policy.act(log["obs"]).tolist() == [70] * 100
    assert policy.act(log["obs"][0], deterministic=False) == 70
    assert not policy.has_density or np.isfinite(policy.log_prob(log["obs"], log["action"])).all()


@pytest.mark.parametrize(("name", "space"), PLAIN_CASES)
@pytest.mark.slow
def test_only_cloning_repeats_a_common_mistake_whose_cost_comes_later(tmp_path, name, space):
    """The first step's rare action leads to the state in which the second step pays."""
    is_good = np.random.default_rng(0).random(400) < 0.3
    bad, good = (10, 30) if space == "discrete" else (10.5, 30.5)
    path = write_log(
        tmp_path / "log.parquet",
        obs=np.eye(3)[np.column_stack([np.zeros(400, int), 1 + is_good]).ravel()],
        action=np.repeat(np.where(is_good, good, bad), 2),
        reward=np.column_stack([np.zeros(400), 1000.0 * is_good]).ravel(),
        terminated=np.tile([False, True], 400),
    )
    faster = dict.fromkeys(("lr", "actor_lr", "critic_lr", "value_lr"), 3e-3) | {"tau": 0.1}
    quick = {key: value for key, value in faster.items() if hasattr(ALGORITHMS[name], key)}
    quick |= {"alpha": 0.1} if name == "fql" else {}  # the two modes are many spreads apart
    action = trained(ALGORITHMS[name](**SMALL, **quick), path, 500).policy().act([1, 0, 0])
    assert (action > 22) == (name not in ("bc", "flowbc"))


def test_a_stream_discounted_otherwise_than_the_algorithm_is_refused(tmp_path):
    data = OfflineData(write_log(tmp_path / "log.parquet", **random_log([5])))
    with pytest.raises(InputError, match=r"discounts by 0\.99, but the algorithm's gamma is 0\.5"):
        TorchLearner(IQL(gamma=0.5), data.spec).update_from_iterator(data.sample(4), 1)


def test_windows_on_the_device_give_the_batches_that_iterating_gives(tmp_path):
    data = OfflineData(write_log(tmp_path / "log.parquet", **random_log([10] * 10)))
    by_window, by_batch = (TorchLearner(IQL(**SMALL), data.spec) for _ in "ab")
    [stream], [same] = (data.sample(8, window_rows=48) for _ in "ab")
    assert not stream.resident
    by_window.update_from_iterator(stream, 20)
    by_window.close()
    by_batch.update_from_iterator((batch for _ in "ab" for batch in same), 20)
    assert by_window.weights_sha256() == by_batch.weights_sha256()
