import subprocess
import sys

import numpy as np
import pytest
import torch

from offbeat import InputError, TorchLearner, TrainingError
from offbeat.algos.base import Adam
from offbeat.learners.optimiser import FlatAdam
from tests.algos.toys import SPECS, InOrder, random_batches, small
from tests.support import child_environment


def learner(name="bc", space="discrete", **options):
    return TorchLearner(small(name), SPECS[space], **options)


class Noted(list):
    """A list of batches that notes which ones are taken."""

    def __init__(self, count):
        super().__init__(random_batches("discrete", count))
        self.taken = []

    def __getitem__(self, index):
        self.taken.append(index)
        return super().__getitem__(index)


def test_it_does_exactly_the_updates_requested_and_reports_them():
    trained, batches = learner(), random_batches("discrete", 3)
    trained.update_from_iterator(batches, 2)
    report = trained.update_from_iterator(batches, 8)
    assert {name: value for name, value in report.items() if isinstance(value, int)} == {
        "dataset_num_iters_requested": 8,
        "dataset_num_iters_trained": 8,
        "dataset_num_iters_trained_lifetime": 10,
        "dataset_num_passes": 3,
        "dataset_num_passes_lifetime": 4,
        "num_rows_trained": 64,
        "num_rows_trained_lifetime": 80,
    }
    assert 0 < report["data_wait_share"] < 1


def test_it_keeps_its_place_and_takes_no_batch_early():
    batches, seen = random_batches("discrete", 5), []

    class Source:
        def __iter__(self):
            for index, batch in enumerate(batches):
                seen.append(index)
                yield batch

    trained, source = learner(), Source()
    trained.update_from_iterator(source, 3)
    assert seen == [0, 1, 2]
    trained.update_from_iterator(source, 4)
    assert seen == [0, 1, 2, 3, 4, 0, 1]


def test_a_list_is_reshuffled_for_each_later_pass():
    trained, batches = learner(), Noted(8)
    trained.update_from_iterator(batches, 8)
    batches.taken.clear()
    trained.update_from_iterator(batches, 16)
    second, third = batches.taken[-16:-8], batches.taken[-8:]
    assert sorted(second) == sorted(third) == list(range(8))
    assert len({tuple(second), tuple(third), tuple(range(8))}) == 3


@pytest.mark.parametrize("done_before", [0, 2, 5, 7])
def test_none_means_one_pass_from_wherever_it_stands(done_before):
    trained, batches = learner(), InOrder(random_batches("discrete", 5))
    trained.update_from_iterator(batches, done_before)
    assert [trained.update_from_iterator(batches)["dataset_num_iters_trained"] for _ in "ab"] == [
        5,
        5,
    ]


@pytest.mark.parametrize("num_iters", [None, 3])
def test_an_empty_pass_raises(num_iters):
    with pytest.raises(InputError, match="Pass 1 over the data is empty"):
        learner().update_from_iterator([], num_iters)


def test_a_spent_generator_raises_and_says_why():
    with pytest.raises(InputError, match="generator cannot be run again"):
        learner().update_from_iterator(iter(random_batches("discrete", 2)), 3)


def test_a_missing_column_is_named():
    batch = random_batches("discrete", 1)[0]
    del batch["discount"]
    with pytest.raises(InputError, match="lack discount, which iql reads"):
        learner("iql").update_from_iterator([batch], 1)


def test_columns_with_a_stray_axis_train_as_flat_ones():
    flat = random_batches("discrete", 2)
    upright = [{name: v.reshape(len(v), -1) for name, v in batch.items()} for batch in flat]
    learners = learner("iql"), learner("iql")
    for each, batches in zip(learners, (flat, upright), strict=True):
        each.update_from_iterator(batches, 2)
    assert learners[0].weights_sha256() == learners[1].weights_sha256()


def test_the_seed_fixes_the_weights_and_leaves_the_global_generator_alone():
    before = torch.get_rng_state()
    hashes = [learner(seed=seed).weights_sha256() for seed in (1, 1, 2)]
    assert hashes[0] == hashes[1] != hashes[2]
    assert torch.equal(before, torch.get_rng_state())


def test_periods_targets_and_warm_ups_count_gradient_steps():
    trained, batches = learner("delayed"), random_batches("discrete", 3)
    weights, changes, warm = trained.update.weights, [], []
    for _ in range(8):
        before = {name: flat.clone() for name, flat in weights.items()}
        warm.append(trained.update_from_iterator(batches, 1)["warm"])
        changes.append({name for name, flat in weights.items() if not flat.equal(before[name])})
    always = {"critics", "spare"}
    assert changes == 2 * [
        always | {"actor"},
        always,
        always | {"actor"},
        always | {"target_critics"},
    ]
    assert weights["target_critics"].equal(weights["critics"])
    assert warm == [0, 0, 0, 1, 1, 1, 1, 1]


def test_a_target_moves_by_tau_each_update():
    trained = TorchLearner(small("iql", tau=0.25), SPECS["continuous"])
    weights = trained.update.weights
    before = weights["target_critics"].clone()
    trained.update_from_iterator(random_batches("continuous", 1), 1)
    torch.testing.assert_close(weights["target_critics"], 0.75 * before + 0.25 * weights["critics"])


def test_flat_adam_matches_torch_with_a_cosine_schedule():
    torch.manual_seed(0)
    ours, theirs = torch.randn(50), torch.nn.Parameter(torch.empty(50))
    theirs.data.copy_(ours)
    flat = FlatAdam(ours, Adam(0.1, "cosine", weight_decay=0.01))
    plain = torch.optim.AdamW([theirs], 0.1, weight_decay=0.01, foreach=False)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(plain, 10)
    for step in range(10):
        theirs.grad = torch.randn(50)
        flat.schedule(step / 10)
        flat.step(theirs.grad)
        plain.step()
        schedule.step()
    torch.testing.assert_close(ours, theirs.data)


@pytest.mark.parametrize("name", ["td3bc", "rebrac"])
@pytest.mark.parametrize(("schedule", "rate"), [("constant", 0.01), ("cosine", 0.005)])
def test_the_actors_rate_halfway_through_a_run(name, schedule, rate):
    algorithm = small(name, actor_lr=0.01, actor_schedule=schedule)
    halfway = TorchLearner(algorithm, SPECS["continuous"], total_updates=4)
    halfway.update_from_iterator(random_batches("continuous", 3))
    assert halfway.update.runners[1].optimisers["actor"].lr.item() == pytest.approx(rate)


def test_a_row_of_weight_two_counts_as_two_rows():
    [batch] = random_batches("continuous", 1, rows=4)
    weighted = batch | {"weight": np.array([2.0, 0.0, 1.0, 1.0])}
    repeated = {name: values[[0, 0, 2, 3]] for name, values in batch.items()}
    learners = learner("marwil", "continuous"), learner("marwil", "continuous")
    for each, rows in zip(learners, (weighted, repeated), strict=True):
        each.update_from_iterator([rows], 3)
    torch.testing.assert_close(*(each.update.weights for each in learners))


def test_a_non_finite_loss_raises():
    [batch] = random_batches("continuous", 1)
    with pytest.raises(TrainingError, match=r"diverged by update 2: .*critic_loss"):
        learner("iql", "continuous").update_from_iterator([batch | {"reward": np.full(8, 1e30)}], 2)


def test_state_of_other_networks_is_refused():
    with pytest.raises(InputError, match=r"networks differ: networks/actor/body.2.bias was \(3,\)"):
        learner("bc", "continuous").set_state(learner("bc", "discrete").get_state())


def test_bf16_stays_close_to_float32_and_keeps_float32_weights():
    batches = random_batches("continuous", 4, rows=64)
    learners = [learner("iql", "continuous", precision=each) for each in ("float32", "bf16")]
    plain, cheap = (each.update_from_iterator(batches, 8)["critic_loss"] for each in learners)
    assert cheap != plain
    assert cheap == pytest.approx(plain, rel=0.02)
    assert learners[1].update.weights["critics"].dtype == torch.float32


def test_the_learner_and_policy_run_without_ray_or_mlflow(tmp_path):
    script = """
import sys
sys.modules.update(dict.fromkeys(["ray", "mlflow", "pyarrow", "gymnasium", "pandas"]))
import offbeat
from tests.algos.toys import SPECS, random_batches, small
learner = offbeat.TorchLearner(small("iql"), SPECS["discrete"])
learner.update_from_iterator(random_batches("discrete", 2), 3)
learner.policy().save("saved")
print(offbeat.load_policy("saved").act([0, 0, 0, 0]) in (0, 1, 2))
"""
    run = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, env=child_environment(), capture_output=True
    )
    assert run.stdout == b"True\n", run.stderr
