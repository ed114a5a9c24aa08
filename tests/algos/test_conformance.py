"""What every algorithm has to do, in every space that it handles.

tests/learners/distributed/test_learner_group.py runs the same cases on two ranks.
"""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

from offbeat import InputError, TorchLearner, load_policy
from offbeat.algos import ALGORITHMS
from offbeat.algos.base import Adam
from offbeat.algos.registry import from_settings, to_settings
from tests.algos.toys import (
    CASES,
    FLOWS,
    GRADED_CASES,
    SHIPPED_CASES,
    SPECS,
    random_batches,
    raw_observations,
    small,
)

pytestmark = pytest.mark.filterwarnings("ignore:This policy was trained with action masks")

MASKED = [name for name, space in SHIPPED_CASES if space == "masked"]


def learner(name, space, **options):
    return TorchLearner(small(name), SPECS[space], **options)


@pytest.mark.parametrize(("name", "space"), CASES)
def test_a_phase_changes_just_the_networks_that_it_declares(name, space):
    """The other phases are held still by a rate of 0."""
    algorithm, spec = small(name), SPECS[space]
    kind, phases = type(algorithm), algorithm.phases(spec)
    for phase in phases:
        still = [replace(each, trains=dict.fromkeys(each.trains, Adam(0))) for each in phases]
        still[phases.index(phase)] = phase
        own = type(kind.__name__, (kind,), {"phases": lambda *_, still=still: still})
        trained = TorchLearner(own(**vars(algorithm)), spec, backend="eager")
        before = trained.get_state().tensors
        trained.update_from_iterator(random_batches(space, 1), 1)
        changed = {
            key.split("/")[1]
            for key, values in trained.get_state().tensors.items()
            if key.startswith("networks/") and not np.array_equal(values, before[key])
        }
        assert changed - set(algorithm.targets()) == set(phase.trains)
    declared = set(algorithm.targets()).union(*(phase.trains for phase in phases))
    weighted = {name for name, weights in trained.update.weights.items() if len(weights)}
    assert declared == weighted


@pytest.mark.parametrize(("name", "space"), GRADED_CASES)
@settings(max_examples=3)
@given(cuts=st.lists(st.integers(0, 12), min_size=2, max_size=3))
def test_results_depend_neither_on_updates_per_call_nor_on_being_saved_between(name, space, cuts):
    batches, whole = random_batches(space, 5), learner(name, space, total_updates=12)
    whole.update_from_iterator(batches, 12)
    pieces = learner(name, space, total_updates=12)
    for index, count in enumerate(np.diff([0, *sorted(cuts), 12]).tolist()):
        pieces.update_from_iterator(batches, count)
        if index % 2:
            state, pieces = pieces.get_state(), learner(name, space, total_updates=12)
            pieces.set_state(state)
    assert pieces.weights_sha256() == whole.weights_sha256()


@pytest.mark.parametrize(("name", "space"), GRADED_CASES)
def test_an_update_reads_nothing_back_from_the_device(name, space):
    class CountReads(TorchDispatchMode):
        reads = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            self.reads += function is torch.ops.aten._local_scalar_dense.default
            return function(*args, **kwargs or {})

    reads = []
    for updates in (2, 10):
        with CountReads() as counter:
            as_on_a_gpu = learner(name, space, trace=False)
            as_on_a_gpu.update_from_iterator(random_batches(space, 2), updates)
        reads.append(counter.reads)
    assert reads[0] == reads[1]


@pytest.mark.parametrize(("name", "space"), SHIPPED_CASES)
def test_a_saved_policy_acts_as_the_trained_one(tmp_path, name, space):
    trained, obs = learner(name, space), raw_observations(space, 7)
    trained.update_from_iterator(random_batches(space, 2), 5)
    policy = trained.policy()
    policy.save(tmp_path / "policy")
    actions = policy.act(obs)
    trained.update_from_iterator(random_batches(space, 2), 5)
    loaded = load_policy(tmp_path)
    np.testing.assert_array_equal(loaded.act(obs), actions)
    assert np.ravel(loaded.act(obs[3])).tolist() == pytest.approx(
        np.ravel(actions[3]).tolist(), abs=1e-6
    )
    sampled = loaded.act(obs, deterministic=False, seed=0)
    np.testing.assert_array_equal(sampled, policy.act(obs, deterministic=False, seed=0))
    assert loaded.has_density == (name not in FLOWS)
    if loaded.has_density:
        np.testing.assert_array_equal(loaded.log_prob(obs, actions), policy.log_prob(obs, actions))
        assert np.isfinite(loaded.log_prob(obs, sampled)).all()


@pytest.mark.parametrize("name", MASKED)
def test_a_forbidden_action_with_the_highest_value_is_never_chosen_or_bootstrapped_from(name):
    """Making it the best by far, in every network, must change no loss."""
    [batch] = random_batches("masked", 1, rows=32)
    batch["action"] %= 2
    batch |= {f"{at}mask": np.tile([True, True, False], (32, 1)) for at in ("", "next_", "final_")}
    plain, tempted = learner(name, "masked"), learner(name, "masked")
    for network in tempted.networks.values():
        if hasattr(network, "body") and network.body[-1].bias.shape[-1] == 3:
            network.body[-1].bias[..., 2] += 1e4
    reports = [each.update_from_iterator([batch], 3) for each in (plain, tempted)]
    losses = [{key: v for key, v in report.items() if key.endswith("loss")} for report in reports]
    assert losses[0] == losses[1]
    policy = tempted.policy()
    assert set(policy.act(batch["obs"])) == {2}
    for deterministic in (True, False):
        assert 2 not in policy.act(batch["obs"], batch["mask"], deterministic, seed=0)
    assert policy.log_prob(batch["obs"][0], 2, batch["mask"][0]) == -np.inf


@pytest.mark.parametrize("name", [name for name, space in SHIPPED_CASES if space == "continuous"])
def test_actions_on_their_bounds_and_a_saturated_actor_give_no_nan(name):
    [batch], trained = random_batches("continuous", 1), learner(name, "continuous")
    trained.networks["actor"].body[-1].bias[:2] += torch.tensor([50.0, -50.0])
    report = trained.update_from_iterator([batch | {"action": np.sign(batch["action"])}], 4)
    assert np.isfinite(list(report.values())).all()
    policy = trained.policy()
    assert (np.abs(policy.act(batch["obs"])) <= 1).all()
    assert (
        name in FLOWS or np.isfinite(policy.log_prob(batch["obs"], np.sign(batch["action"]))).all()
    )


@pytest.mark.parametrize(
    ("name", "space", "others"),
    [
        ("td3bc", "discrete", "bc, marwil, iql, cql, awac, bcq, dt, spibb"),
        (
            "bcq",
            "continuous",
            "bc, marwil, iql, cql, td3bc, awac, rebrac, flowbc, ifql, fql, td3awr, dt",
        ),
        ("cql", "multi-discrete", "bc, marwil, iql, dt"),
    ],
)
def test_a_space_that_is_not_handled_names_those_that_can(name, space, others):
    with pytest.raises(InputError, match=rf"{name} takes .* that take them are {others}\."):
        learner(name, space)


@pytest.mark.parametrize("name", ALGORITHMS)
def test_settings_and_presets_round_trip(name):
    kind = ALGORITHMS[name]
    for preset, values in kind.presets.items():
        built = from_settings({"name": name, "preset": preset, "gamma": 0.5})
        assert built == kind.preset(preset, gamma=0.5) == kind(**values, gamma=0.5)
        assert from_settings(to_settings(built)) == built
    with pytest.raises(InputError, match=f"{name} has no preset 'best'"):
        from_settings({"name": name, "preset": "best"})
