"""Stored runs, judged on logs."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from offbeat import InputError, Job, TorchLearner, Trainer, load_policy, select
from offbeat.algos import BC
from offbeat.evaluation import fitting
from offbeat.tracking.run_files import RunFiles
from tests.end_to_end.spaces.logs import policy_from
from tests.support import offbeat, random_log, write_log


def offers(rows=3000, seed=0):
    """Members like coupons, and guests like nothing. The log sends mail most of the time."""
    random = np.random.default_rng(seed)
    kind = random.choice(["member", "guest"], rows)
    action = random.choice(["coupon", "mail", "none"], rows, p=[0.25, 0.5, 0.25])
    liked = np.where(kind == "member", "coupon", "none")
    return {
        "obs_kind": kind,
        "obs_age": random.normal(40, 10, rows),
        "action": action,
        "reward": 100.0 * (action == liked) + random.normal(size=rows),
        "propensity": np.where(action == "mail", 0.5, 0.25),
    }


@pytest.fixture
def log(tmp_path):
    pq.write_table(pa.table(offers()), tmp_path / "log.parquet")
    return tmp_path / "log.parquet"


def train(log, name, algo, **settings):
    out, quick = log.with_name(name), {"updates": 300, "mlflow": {"enabled": False}}
    rates = {"bc": {"lr": 0.01}, "marwil": {"actor_lr": 0.01, "beta": 3}}[algo]
    data = {"source": log, "one_step": True}
    Trainer(
        Job(data=data, algo={"name": algo, "hidden": [16], **rates}, out=out, **quick | settings)
    ).fit()
    return str(out)


def test_the_best_run_is_picked_on_one_half_and_confirmed_on_the_other(log):
    cloned, learned = (
        train(log, algo, algo, holdout=share) for algo, share in (("bc", 0.5), ("marwil", 0.4))
    )
    outcome = select([cloned, "uniform", learned], log)
    assert (outcome["ranking"], outcome["verdict"]) == ([learned, "uniform", cloned], "better")
    assert outcome["scores"] == pytest.approx([100, 33, 0], abs=10)
    assert (outcome["episodes"], outcome["warnings"]) == (
        pytest.approx(3000 * 0.4 / 2, rel=0.1),
        [],
    )
    assert "Better than the logged policy" in (log.with_name("marwil") / "report.html").read_text()
    last = RunFiles.existing(learned).progress()[-1]
    assert last["held_out/action_agreement"] == pytest.approx(0.25, abs=0.04)

    fresh = dict(reversed(offers(seed=1).items()))
    fresh["obs_kind"][:30] = "alien"  # which shifts every category's code
    outcome = select(learned, fresh, one_step=True)
    assert (outcome["episodes"], outcome["estimates"]["wis"]["value"]) == (
        3000,
        pytest.approx(100, abs=2),
    )
    with pytest.raises(InputError, match=r"it observes obs_.*but the log has obs_age"):
        select(learned, {k: v for k, v in fresh.items() if k != "obs_kind"}, one_step=True)


@pytest.mark.slow
def test_training_episodes_get_a_warning_and_the_verdict_reaches_mlflow(log, caplog):
    run = train(log, "run", "bc", mlflow={}, dataset_num_iters_per_learner=150)
    outcome = select(run, log, checkpoints=True, fqe_updates=100)
    assert sorted(outcome["ranking"]) == [run, f"{run}/checkpoints/update-000000150"]
    assert (outcome["verdict"], "trained on episodes that are judged here" in caplog.text) == (
        "worse",
        True,
    )
    from mlflow import MlflowClient

    link = RunFiles.existing(run).link()
    stored = MlflowClient(link.tracking_uri).get_run(link.run_id)
    assert (stored.data.tags["evaluation.verdict"], stored.info.status) == ("worse", "FINISHED")
    assert stored.data.metrics["estimates/wis/high"] == outcome["estimates"]["wis"]["high"]


@pytest.mark.slow
def test_continuous_actions_are_judged_by_fqe_and_sampled_ones_by_their_densities_too(tmp_path):
    random = np.random.default_rng(0)
    obs, action = random.normal(size=4000), random.uniform(10, 30, 4000)
    teacher = {"obs": obs, "action": np.clip(random.normal(27, 4, 4000), 10, 30)}
    policy_from(teacher, BC(hidden=(8,), lr=0.02), 300).save(tmp_path / "policy")
    policy = load_policy(tmp_path)
    log = {
        "obs": obs,
        "action": action,
        "reward": action + obs,
        "propensity": np.full(4000, 1 / 20),
    }
    greedy = select(tmp_path, log, one_step=True)
    assert (list(greedy["estimates"]), greedy["verdict"]) == (["fqe"], "better")
    assert greedy["estimates"]["fqe"]["value"] == pytest.approx(
        np.mean(policy.act(obs) + obs), abs=0.2
    )

    sampled = policy.act(obs, deterministic=False, seed=0)
    own = log | {"action": sampled, "reward": sampled + obs}
    own["propensity"] = np.exp(policy.log_propensity(obs, sampled))
    assert np.mean(own["propensity"][sampled == 30]) == pytest.approx(
        np.mean(sampled == 30), abs=0.02
    )
    same = select(tmp_path, own, one_step=True, sample=True)
    assert same["estimates"]["is"]["value"] == pytest.approx(own["reward"].mean(), rel=1e-5)

    habits = np.where(action > 20, 29.5, 11.5) + random.uniform(-0.5, 0.5, 4000)
    assert select(tmp_path, log | {"action": habits}, one_step=True)["verdict"] == "cannot_tell"


@pytest.mark.slow
@pytest.mark.parametrize(("algo", "status"), [("marwil", 0), ("bc", 3)])
def test_one_file_chains_prepare_sweep_select_and_export(log, tmp_path, algo, status):
    (tmp_path / "chain.yaml").write_text(
        f"""
data: {{source: log.parquet, one_step: true}}
prepare: store
algo: {{name: {algo}, hidden: [16]}}
updates: 600
mlflow: {{enabled: false}}
sweep:
  grid: {{seed: [0, 1]}}
select: {{require_better: true}}
export: {{format: pt2}}
"""
    )
    done = offbeat("sweep", "--config", "chain.yaml", "--out", "chain", "--json", cwd=tmp_path)
    assert done.returncode == status, done.stderr
    selection = json.loads(done.stdout)["selection"]
    assert (selection["verdict"] == "better", selection["warnings"]) == (status == 0, [])
    assert (tmp_path / "chain" / "policy.pt2").exists() == (status == 0)
    assert (tmp_path / "store" / "_manifest.json").exists()


def test_the_models_that_judge_train_on_the_device_that_is_named(tmp_path, monkeypatch):
    devices = []

    def noting(*arguments, device, **options):
        devices.append(device)
        return TorchLearner(*arguments, **options)

    monkeypatch.setattr(fitting, "TorchLearner", noting)
    log = write_log(tmp_path / "steps.parquet", **random_log([3] * 60, discrete=True))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(InputError, match="--device cuda cannot be had"):
        select("uniform", log, device="cuda")
    select("uniform", log, device="cpu:0", fqe_updates=20)
    assert set(devices) == {"cpu:0"}
