"""Traced, compiled and stacked updates give what the plain one gives."""

import shutil
import subprocess
import sys
from dataclasses import dataclass, fields

import pytest
import torch

from offbeat import TorchLearner, TrainingError
from offbeat.algos import BC
from offbeat.algos.base import Loss
from offbeat.learners.optimiser import FLUSH_PERIOD
from offbeat.learners.stack import LearnerStack, shape_of
from tests.algos.toys import (
    CASES,
    KINDS,
    SPECS,
    InOrder,
    assert_states_close,
    random_batches,
    small,
)
from tests.support import child_environment

SLOW_WITH_IMAGES = [
    pytest.param(*case, marks=[pytest.mark.slow] * ("images" in case[1])) for case in CASES
]


def trained(algorithm, space, updates=8, **options):
    learner = TorchLearner(algorithm, SPECS[space], total_updates=8, **options)
    return learner, learner.update_from_iterator(InOrder(random_batches(space, 8)), updates)


def losses(report):
    return {name: value for name, value in report.items() if name.endswith("_loss")}


@pytest.mark.parametrize("options", [{}, {"precision": "bf16"}], ids=str)
@pytest.mark.parametrize(("name", "space"), SLOW_WITH_IMAGES)
def test_a_trace_gives_the_same_bits(name, space, options):
    (traced, report), (eager, expected) = (
        trained(small(name), space, trace=on, **options) for on in (True, False)
    )
    assert all(each.replay.programs for each in traced.update.gradients)
    assert (traced.weights_sha256(), losses(report)) == (eager.weights_sha256(), losses(expected))


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("g++"), reason="there is no C++ compiler")
@pytest.mark.parametrize(("name", "kernels"), [("marwil", False), ("rebrac", True)])
def test_compiled_updates_match_and_resume_exactly(name, kernels):
    algorithm, options = small(name), {"compile_from": 3, "kernels": kernels}
    compiled, _ = trained(algorithm, "continuous", **options)
    assert {each.replay.mode for each in compiled.update.gradients} == {"compiled"}
    assert_states_close(compiled.get_state(), trained(algorithm, "continuous")[0].get_state(), 1e-5)
    resumed = TorchLearner(algorithm, SPECS["continuous"], total_updates=8, **options)
    resumed.set_state(trained(algorithm, "continuous", 5, **options)[0].get_state())
    resumed.update_from_iterator(InOrder(random_batches("continuous", 8)), 3)
    assert resumed.weights_sha256() == compiled.weights_sha256()


def test_a_compiler_that_fails_costs_a_warning(monkeypatch, caplog):
    def fail(*arguments):
        raise RuntimeError("no working C++ compiler")

    monkeypatch.setattr("torch._inductor.compile", fail)
    fallen, plain = (trained(small("bc"), "discrete", compile_from=at)[0] for at in (0, None))
    assert fallen.weights_sha256() == plain.weights_sha256()
    assert caplog.text.count("cannot be compiled") == 1


@dataclass(frozen=True, kw_only=True)
class Branching(BC):
    def actor_loss(self, nets, batch, step):
        loss = super().actor_loss(nets, batch, step).per_row
        return Loss(loss * (2 if step.count > 4 else 1))


def test_a_loss_that_branches_on_a_tensor_is_never_frozen_in_a_trace(caplog):
    traced, eager = (
        trained(Branching(hidden=(8,)), "discrete", trace=on)[0] for on in (True, False)
    )
    assert traced.weights_sha256() == eager.weights_sha256()
    assert "cannot be traced" in caplog.text


@dataclass(frozen=True, kw_only=True)
class Multiplying(BC):
    def actor_loss(self, nets, batch, step):
        return Loss(nets["actor"].body(batch["obs"].numbers).prod(1) ** 2)


def test_resuming_is_exact_where_torch_has_another_formula_for_traces():
    whole, _ = trained(Multiplying(hidden=(8,)), "discrete")
    resumed = TorchLearner(Multiplying(hidden=(8,)), SPECS["discrete"], total_updates=8)
    resumed.set_state(trained(Multiplying(hidden=(8,)), "discrete", 4)[0].get_state())
    resumed.update_from_iterator(InOrder(random_batches("discrete", 8)), 4)
    assert resumed.weights_sha256() == whole.weights_sha256()


def variant(name, factor, **own):
    """Every real-valued setting that does not belong to the stream is changed."""
    reals = [f.name for f in fields(KINDS[name]) if isinstance(f.default, float)]
    changed = {
        key: factor * getattr(KINDS[name], key)
        for key in reals
        if key not in ("gamma", "top_fraction")
    }
    return small(name, **changed, **own)


@pytest.mark.parametrize(("name", "space"), SLOW_WITH_IMAGES)
def test_a_stacked_member_matches_the_same_settings_alone(name, space):
    own = {"target_gap": 1.0} if name == "cql" else {}
    factors = (1.0,) * 3 if small(name).has_sampler else (1.0, 0.5, 0.8)  # those share all settings
    members = [(variant(name, factor, **own), seed) for seed, factor in enumerate(factors)]
    learners = [TorchLearner(a, SPECS[space], seed=seed, total_updates=8) for a, seed in members]
    reports = LearnerStack(learners).update_from_iterator(InOrder(random_batches(space, 8)), 5)
    for (algorithm, seed), learner, report in zip(members, learners, reports, strict=True):
        alone, expected = trained(algorithm, space, 5, seed=seed, trace=False)
        # Adam turns the rounding in a gradient that should be 0 into a step of its whole rate.
        assert_states_close(
            learner.get_state(), alone.get_state(), 2e-3 if "images" in space else 1e-4
        )
        assert losses(report) == pytest.approx(losses(expected), rel=1e-4, abs=1e-5)
        assert learner.get_state().counters == alone.get_state().counters


def test_a_member_that_diverges_harms_no_other():
    rates = (1e-3, 1e30)
    learners = [
        TorchLearner(small("iql", critic_lr=lr), SPECS["discrete"], total_updates=8) for lr in rates
    ]
    sound, broken = LearnerStack(learners).update_from_iterator(
        InOrder(random_batches("discrete", 8)), 8
    )
    assert isinstance(broken, TrainingError)
    assert losses(sound) == pytest.approx(
        losses(trained(small("iql", critic_lr=1e-3), "discrete")[1]), rel=1e-4
    )


def test_only_real_numbers_may_differ_within_a_stack():
    assert shape_of(small("iql", beta=1.0)) == shape_of(small("iql", tau=0.1))
    others = (
        small("iql"),
        small("iql", gamma=0.5),
        KINDS["iql"](),
        small("td3bc"),
        small("td3bc", actor_period=3),
    )
    assert len(set(map(shape_of, others))) == len(others)


def test_the_moments_of_a_dead_unit_never_become_denormal():
    learner = TorchLearner(small("bc"), SPECS["discrete"], trace=False)
    learner.update_from_iterator(random_batches("discrete", 1), 1)
    learner.networks["actor"].body[0].bias[0] = -1e6
    [adam] = learner.update.runners[0].optimisers.values()
    learner.update_from_iterator(random_batches("discrete", 1), 14 * FLUSH_PERIOD - 2)
    assert (adam.mean == 0).any()
    assert not ((adam.mean != 0) & (adam.mean.abs() < torch.finfo().tiny)).any()


def test_importing_offbeat_changes_no_setting_of_the_process():
    script = """
import os, signal, torch
os.environ.pop('PYGAME_HIDE_SUPPORT_PROMPT', None)  # the test process's Gymnasium set it
def settings():
    return (dict(os.environ), torch.get_num_threads(), torch.get_default_dtype(),
        torch.is_grad_enabled(), torch.get_float32_matmul_precision(),
        float(torch.tensor(1e-40) * 1), signal.getsignal(signal.SIGTERM))
before = settings()
import offbeat
for name in offbeat.__all__:
    getattr(offbeat, name)
print(settings() == before)
"""
    assert (
        subprocess.check_output([sys.executable, "-c", script], env=child_environment())
        == b"True\n"
    )
