"""The user's own parts, in this process. tests/end_to_end/test_examples.py has them on actors."""

import json
import sys
from dataclasses import dataclass

import numpy as np
import pytest
import safetensors.torch
import torch

from offbeat import (
    Callback,
    InputError,
    Job,
    LearnerGroup,
    Log,
    OfflineData,
    Trainer,
    build_trainer,
    load_policy,
)
from offbeat.algos import BC, IQL
from offbeat.algos.base import Loss
from offbeat.algos.nets.encoders import Encoder
from tests.support import random_log, write_log
from tests.training.test_trainer import column


class Noting(Callback):
    def __init__(self, value):
        self.value = value

    def after_result(self, trainer, result):
        result["noted"] = self.value


@dataclass
class SetAction:
    to: float

    def __call__(self, episodes, spec):
        return episodes.with_columns(action=np.full_like(episodes["action"], self.to))


class HalfFrozen(Encoder):
    size = 4

    def __init__(self, space):
        super().__init__(space)
        self.fixed = torch.nn.Linear(space.size, 4).requires_grad_(False)
        self.learned = torch.nn.Linear(4, 4)

    def forward(self, obs):
        return self.learned(self.fixed(obs.numbers))


class Project(torch.nn.Linear):
    def __init__(self):
        super().__init__(3, 1, bias=False)


class PayFirstAction(torch.nn.Module):
    def forward(self, obs, action):
        return action[:, 0]


@pytest.mark.parametrize("by_name", [True, False])
def test_a_callback_a_transform_and_an_encoder_are_named_or_given(make_job, tmp_path, by_name):
    named = {
        "callbacks": [{"name": f"{__name__}:Noting", "value": 7}],
        "prelearner__transforms": [{"name": f"{__name__}:SetAction", "to": 0.5}],
        "algo__encoder": f"{__name__}:HalfFrozen",
    }
    given = dict(
        zip(named, [[{"name": Noting, "value": 7}], [SetAction(0.5)], HalfFrozen], strict=True)
    )
    job = make_job(algo="bc", algo__lr=0.05, updates=100, **(named if by_name else given))
    with Trainer(job) as trainer:
        before = trainer.policy().networks["actor"].features
        result = trainer.fit()
    policy = load_policy(job.out)
    assert set(column(job, "noted")) == {7}
    assert policy.act([100, 0, 0]) == pytest.approx([0.5, 0.5], abs=0.05)
    after = policy.networks["actor"].features
    assert after.fixed.weight.equal(before.fixed.weight)
    assert not after.learned.weight.equal(before.learned.weight)
    again = Job.from_yaml(job.out / "job.yaml", {"out": tmp_path / "again"})
    assert Trainer(again).fit()["weights_sha256"] == result["weights_sha256"]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"algo": "absent.module:Algo"}, "Setting algo: absent.module:Algo cannot be imported"),
        ({"algo": "os:getcwd"}, "no subclass of Algorithm"),
        ({"algo__encoder": "torch.nn:Linear"}, "no subclass of Encoder"),
        ({"callbacks": ["Noting"]}, "Setting callbacks.0: name it as package.module:Name"),
        ({"callbacks": [f"{__name__}:Noting"]}, "Noting cannot be built.*'value'"),
        ({"callbacks": ["os:getcwd"]}, "is no offbeat.Callback"),
        ({"prelearner__module_use": "embed"}, "needs a module_spec"),
    ],
)
def test_a_part_that_cannot_be_used_is_named(make_job, overrides, message):
    with pytest.raises(InputError, match=message):
        Trainer(make_job(**overrides)).fit()


def test_a_frozen_module_embeds_observations_and_travels_with_the_policy(make_job, tmp_path):
    columns = random_log([20] * 10)
    columns["action"] = (columns["obs"][:, 2] > 0).astype(int)
    state = tmp_path / "module.safetensors"
    safetensors.torch.save_file({"weight": torch.tensor([[0.0, 0.0, 5.0]])}, state)
    job = make_job(
        data=write_log(tmp_path / "signs.parquet", **columns),
        algo=BC(hidden=(8,), lr=0.05),
        prelearner={
            "module_spec": Project,
            "module_state": state,
            "module_use": "embed",
            "history": 2,
        },
    )
    Trainer(job).fit()
    state.unlink()
    episode = load_policy(job.out).episode()
    assert [episode.act([1e9, -1e9, z]) for z in (1, -1, -1, 1)] == [1, 0, 0, 1]


def test_a_frozen_module_gives_rewards_to_a_log_without_any(make_job, tmp_path):
    columns = random_log([1] * 300)
    del columns["reward"]
    job = make_job(
        data={"source": write_log(tmp_path / "bare.parquet", **columns), "one_step": True},
        algo={"name": "marwil", "hidden": [8], "beta": 3, "actor_lr": 0.02},
        prelearner={"module_spec": f"{__name__}:PayFirstAction", "module_use": "reward"},
        updates=150,
    )
    Trainer(job).fit()
    first, second = load_policy(job.out).act(columns["obs"]).mean(0)
    assert first > 0.5 > 2 * abs(second)


@pytest.mark.parametrize("name", ["brought:Encoder", "run.brought:Encoder", "this:Encoder"])
def test_a_stored_policy_cannot_bring_code_of_its_own(make_job, monkeypatch, name):
    job = make_job(updates=1)
    Trainer(job).fit()
    (job.out / "brought.py").write_text("raise AssertionError('it ran')")
    monkeypatch.setattr(sys, "path", [*sys.path, str(job.out), str(job.out.parent)])
    file = job.out / "policy" / "policy.json"
    description = json.loads(file.read_text())
    description["algorithm"]["encoder"] = name
    file.write_text(json.dumps(description))
    with pytest.raises(InputError, match="is not imported for a stored policy"):
        load_policy(job.out)


@pytest.fixture
def defaults(log, tmp_path):
    quiet = {"mlflow.enabled": False, "dataset_num_iters_per_learner": 5, "batch_size": 8}
    return {"data": log, "out": tmp_path / "run", "algo.hidden": [8], "updates": 10, **quiet}


def test_every_part_of_a_built_trainer_runs_in_order_under_a_custom_loop(defaults, tmp_path):
    calls, log = (
        [],
        write_log(
            tmp_path / "poles.parquet", **random_log([9], obs_size=4) | {"action": [0, 1] * 4 + [0]}
        ),
    )

    def noted(name, then=lambda *arguments, **options: None):
        return lambda *arguments, **options: calls.append(name) or then(*arguments, **options)

    hooks = "before_setup after_setup before_iteration after_updates before_evaluation after_result"
    kind = build_trainer(
        "Noted",
        IQL(beta=1),
        default_config=defaults | {"env": "CartPole-v1", "evaluation.episodes": 1},
        validate_config=noted("validate_config"),
        initial_state=noted("initial_state", lambda trainer: {}),
        make_data=noted("make_data", lambda job: OfflineData([Log(log)])),
        make_learners=noted("make_learners", LearnerGroup),
        training_loop=noted("loop", lambda trainer: [trainer.update(3) for _ in "ab"]),
        collect_metrics=noted("collect_metrics", lambda trainer: {"calls": len(calls)}),
        callbacks=[lambda: Noting(3)],
        **{name: noted(name) for name in hooks.split()},
    )
    trainer = kind({"algo": {"tau": 0.5}})
    trainer.fit()
    iteration = ["before_iteration", "loop", "after_updates", "collect_metrics"]
    assert calls == [
        *("validate_config", "initial_state", "before_setup", "make_data", "make_learners"),
        *(
            "after_setup",
            *iteration,
            "after_result",
            *iteration,
            "before_evaluation",
            "after_result",
        ),
    ]
    assert (kind.__name__, trainer.job.algo) == ("Noted", IQL(beta=1, tau=0.5, hidden=(8,)))
    recorded = [column(trainer.job, name) for name in ("updates", "calls", "noted")]
    assert recorded == [[6, 10], [10, 15], [3, 3]]


def test_a_variant_leaves_its_parent_alone_and_state_survives_a_resume(defaults):
    def count(trainer, result):
        trainer.state["results"] += 1

    def refuse_large(job):
        if job.batch_size > 8:
            raise InputError("too large")

    parent = build_trainer(
        "Parent",
        "bc",
        default_config=defaults,
        initial_state=lambda _: {"results": 0},
        after_result=count,
    )
    child = parent.with_updates(
        name="Child", default_config={"algo": {"lr": 0.5}}, validate_config=refuse_large
    )
    assert (child().job.algo, parent(batch_size=9).job.algo) == (
        BC(lr=0.5, hidden=(8,)),
        BC(hidden=(8,)),
    )
    with pytest.raises(InputError, match="too large"):
        child(batch_size=9)
    with pytest.raises(InputError, match="Did you mean 'after_result'"):
        parent.with_updates(after_results=count)
    child().fit()
    resumed = child(resume=True, updates=20)
    resumed.fit()
    assert resumed.state == {"results": 4}


def test_a_custom_loop_stopped_in_mid_iteration_resumes_to_the_same_iterations(defaults, tmp_path):
    interruptions = [KeyboardInterrupt]

    def loop(trainer):
        trainer.update(3)
        if interruptions:
            raise interruptions.pop()
        trainer.update(1)

    kind = build_trainer("Looped", "iql", default_config=defaults, training_loop=loop)
    with pytest.raises(KeyboardInterrupt):
        kind().fit()
    resumed = kind(resume=True)
    assert resumed.updates == 3
    assert resumed.fit()["weights_sha256"] == kind(out=tmp_path / "whole").fit()["weights_sha256"]
    assert column(resumed.job, "updates") == [4, 8, 10]


@dataclass(frozen=True, kw_only=True)
class Subtracting(BC):
    def columns(self):
        return ("obs", "action", "reward")

    def actor_loss(self, nets, batch, step):
        error = batch["reward"]
        error -= nets["actor"](batch["obs"]).log_prob(batch["action"])
        return Loss(error.square())


def test_a_loss_may_work_in_place_on_a_gathered_batch(make_job):
    assert Trainer(make_job(algo__name=Subtracting, updates=6)).fit()["updates"] == 6
