"""Defaults that follow from the log, and that a resume keeps."""

import numpy as np
import pytest

from offbeat import Job, OfflineData, Sweep, Trainer, load_policy
from offbeat.algos import IQL
from offbeat.algos.nets.encoders import Waves
from offbeat.tracking.run_files import RunFiles
from offbeat.training.config.job_files import JOB_HEADER, dump_yaml
from offbeat.training.surveying import traits_of
from tests.support import random_log, write_log
from tests.training.test_checkpoints import interrupt


@pytest.fixture
def sparse(tmp_path):
    """One long episode, with a reward at every 8,001st step."""
    columns = random_log([24_003]) | {"reward": 1.0 * (np.arange(24_003) % 8001 == 8000)}
    return str(write_log(tmp_path / "sparse.parquet", **columns))


def stored(job):
    return RunFiles(job.out).settings()


def test_the_traits_of_a_sparse_log(sparse):
    traits = traits_of(OfflineData(sparse))
    assert (traits.wait, traits.length, traits.terminates) == (4000, 24_003, False)
    assert traits.jitter == pytest.approx(12**-0.5, abs=0.005)  # the deviation of a uniform share


def test_far_rewards_get_a_longer_discount_but_what_is_given_stands(make_job, sparse):
    job = make_job(data=sparse, algo__beta=1.5, updates=2)
    Trainer(job).fit()
    algo, prelearner = stored(job)["algo"], stored(job)["prelearner"]
    assert (algo["gamma"], algo["beta"], prelearner["n_step"]) == (0.995, 1.5, 7)
    assert "algo.beta" not in stored(job)["suited"]


@pytest.mark.parametrize(
    "given", [{"algo": IQL(hidden=(4,))}, {"algo__preset": "antmaze"}, {"suited": {}}]
)
def test_an_object_a_preset_or_an_empty_record_keeps_the_papers_defaults(make_job, sparse, given):
    job = make_job(data=sparse, updates=2, **{k: v for k, v in given.items() if k != "algo"})
    job = Job(**dict(job) | given) if "algo" in given else job
    Trainer(job).fit()
    assert (stored(job)["algo"]["gamma"], stored(job)["suited"]) == (0.99, {})


def test_a_loose_tie_to_the_log_comes_with_normalised_critics(make_job, sparse):
    with Trainer(make_job(data=sparse, algo="td3bc")) as trainer:
        assert trainer.job.algo.alpha == 150
        assert trainer.group.local.networks["critics"].body.norm


def test_a_usual_log_changes_nothing(make_job):
    Trainer(job := make_job(updates=2)).fit()
    assert stored(job)["suited"] == {}


@pytest.mark.parametrize("name", ["iql", "td3bc", "marwil"])
def test_neither_the_unit_nor_the_zero_of_the_rewards_changes_the_policy(make_job, tmp_path, name):
    columns, actions = random_log([20] * 10), []
    for index, (scale, shift) in enumerate([(1, 5), (1000, 5e4), (0.001, -0.3)]):
        log = write_log(
            tmp_path / f"{index}.parquet", **columns | {"reward": scale * columns["reward"] + shift}
        )
        Trainer(job := make_job(f"run{index}", data=str(log), algo=name)).fit()
        actions.append(load_policy(job.out).act(columns["obs"]))
    np.testing.assert_allclose(actions[1:], [actions[0]] * 2, atol=1e-3)


@pytest.mark.parametrize("then", [{"algo.gamma": 0.9, "prelearner.n_step": 2}, {}])
def test_a_resume_keeps_the_defaults_of_its_day(make_job, sparse, monkeypatch, then):
    whole, broken = make_job("whole", data=sparse), make_job(data=sparse, resume=True)
    with monkeypatch.context() as earlier:
        earlier.setattr(IQL, "suited_to", lambda *_: then)
        expected = Trainer(whole).fit()["weights_sha256"]
        interrupt(broken, 2)
    assert Trainer(broken).fit()["weights_sha256"] == expected


def test_a_run_that_starts_from_another_keeps_its_encoder_and_its_units(make_job, sparse):
    first = make_job("first", data=sparse, updates=2, algo__encoder=Waves)
    Trainer(first).fit()
    Trainer(second := make_job(init_from=first.out, updates=2)).fit()
    policies = [load_policy(each.out) for each in (first, second)]
    assert policies[1].algorithm.encoder is Waves
    assert policies[0].scalers.reward == policies[1].scalers.reward


def test_members_of_a_sweep_share_a_stream_only_if_their_suited_discounts_agree(tmp_path, sparse):
    grid = [{"seed": [0]}, {"seed": [1], "algo.gamma": [0.99]}]
    settings = {"data": sparse, "algo": {"name": "iql", "hidden": [4]}, "updates": 2, "holdout": 0}
    sweep = Sweep(
        **settings, grid=grid, out=tmp_path / "s", engine="local", mlflow={"enabled": False}
    )
    sweep.run()
    assert [[each.job.algo.gamma for each in c] for c in sweep.plan.cohorts()] == [[0.995], [0.99]]


def test_a_runs_file_measures_the_rewards_of_another_log_but_repeats_an_earlier_release(
    make_job, tmp_path, log
):
    columns = random_log([20] * 10)
    offset = str(
        write_log(tmp_path / "offset.parquet", **columns | {"reward": columns["reward"] + 50})
    )
    Trainer(first := make_job("first", data=offset, updates=2)).fit()
    file, shifts = first.out / "job.yaml", []
    for name, data in (("same", offset), ("other", str(log))):
        Trainer(job := Job.from_yaml(file, {"out": tmp_path / name, "data": data})).fit()
        shifts.append(load_policy(job.out).scalers.reward.shift[0])
    assert shifts == [pytest.approx(50, abs=0.2), 0]

    earlier = {key: value for key, value in stored(first).items() if key != "suited"}
    file.write_bytes(JOB_HEADER + dump_yaml(earlier | {"prelearner": {}}).encode())
    Trainer(job := Job.from_yaml(file, {"out": tmp_path / "earlier"})).fit()
    assert load_policy(job.out).scalers.reward.shift == (0,)
