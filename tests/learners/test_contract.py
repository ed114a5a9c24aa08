"""What an algorithm may ask of the learner, and how a breach of the contract is named."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pytest
import torch
from torch import nn

from offbeat import InputError, Sweep, TorchLearner, Trainer
from offbeat.algos import BC, IQL
from offbeat.algos.base import Adam, Column, Dropout, Loss, Noise, Phase, Target
from offbeat.algos.nets.encoders import Encoder
from offbeat.tracking.run_files import RunFiles
from tests.algos.toys import SPECS, InOrder, Wide, random_batches

SPEC, BATCHES = SPECS["continuous"], random_batches("continuous", 6)


class Point(nn.Module):
    def __init__(self):
        super().__init__()
        self.at = nn.Parameter(torch.zeros(2))


@dataclass(frozen=True, kw_only=True)
class Sliding(BC):
    """Its gradient is always (3, 4), so that Adam moves each weight by just its rate."""

    adam: Adam = Adam(1.0)  # noqa: RUF009
    options: Any = None

    def networks(self, spec):
        return {"point": Point()}

    def phases(self, spec):
        return (Phase("slide", self.loss, {"point": self.adam}, **self.options or {}),)

    def loss(self, nets, batch, step):
        slope = (nets["point"].at * torch.tensor([3.0, 4.0])).sum()
        return Loss(slope.expand(8), observed={"count": step.count.float().expand(8)})


def moves(algorithm, updates):
    learner, places = TorchLearner(algorithm, SPEC, total_updates=updates), [0.0]
    for _ in range(updates):
        learner.update_from_iterator(BATCHES, 1)
        places.append(learner.networks["point"].at[0].item())
    return pytest.approx(-np.diff(places), abs=1e-5)


def changed(kind, **methods):
    return type(kind.__name__, (kind,), methods)(hidden=(8,))


def encoder_with(make):
    class Own(Encoder):
        size = 4

        def __init__(self, space):
            super().__init__(space)
            self.layer = make()

        def forward(self, obs):
            return self.layer(obs.numbers)

    return Own


def test_a_phase_runs_from_its_start_to_its_stop_at_its_period():
    timetable = {"start": 1, "stop": 6, "period": 2}
    assert moves(Sliding(options=timetable), 8) == [0, 1, 0, 1, 0, 1, 0, 0]


def test_the_warm_up_and_the_schedule_run_over_the_phases_own_span():
    assert moves(Sliding(adam=Adam(1.0, warmup=4), options={"start": 1}), 7) == [
        *(0, 0.25, 0.5, 0.75, 1, 1, 1)
    ]
    half = math.sqrt(0.5) / 2
    assert moves(Sliding(adam=Adam(1.0, "cosine"), options={"start": 2, "stop": 6}), 8) == [
        *(0, 0, 1, 0.5 + half, 0.5, 0.5 - half, 0, 0)
    ]


def test_a_running_mean_starts_with_its_phase():
    learner = TorchLearner(Sliding(options={"start": 3, "running": {"count": 0.01}}), SPEC)
    assert "slide_loss" not in learner.update_from_iterator(BATCHES, 3)
    assert learner.update_from_iterator(BATCHES, 3)["count"] == pytest.approx((3 + 4 + 5) / 3)


@pytest.mark.parametrize(("clip_norm", "gradient"), [(1, [0.6, 0.8]), (6, [3, 4]), (None, [3, 4])])
def test_a_gradient_is_clipped_by_its_norm(clip_norm, gradient):
    options = {"clip_norm": clip_norm, "running": {"count": 0.5}}
    learner = TorchLearner(Sliding(options=options), SPEC)
    assert learner.update_from_iterator(BATCHES, 2)["count"] == 0.5
    mean = learner.get_state().tensors["optimisers/slide/point/mean"]
    np.testing.assert_allclose(mean / (1 - 0.9**2), gradient, rtol=1e-5)


@pytest.mark.parametrize(
    ("algorithm", "message"),
    [
        (Sliding(options={"period": 0}), "the phase slide needs a period of at least 1"),
        (Sliding(options={"start": 5, "stop": 2}), "the phase slide needs a stop"),
        (Sliding(options={"clip_norm": 0}), "the phase slide needs a clip_norm above 0"),
        (Sliding(adam=Adam(1.0, warmup=-1)), "the phase slide needs a warmup"),
        (
            changed(Sliding, networks=lambda self, spec: {"points": Point()}),
            "slide trains 'point', which is no network. Did you mean 'points'",
        ),
        (
            changed(Sliding, networks=lambda self, spec: {"point": Point().requires_grad_(False)}),
            "slide trains point, which has no trainable parameter",
        ),
        (
            changed(BC, targets=lambda self: {"slow": Target("actors", 0.1)}),
            "the target slow follows 'actors'",
        ),
        (
            changed(BC, acting_noise=lambda self, spec: {"z": Noise((2,))}),
            r"act has to take \(nets, obs, noise\)",
        ),
        (
            changed(BC, phases=lambda self, spec: BC.phases(self, spec) * 2),
            "two phases are named actor",
        ),
        (
            BC(encoder=encoder_with(lambda: nn.BatchNorm1d(4))),
            "actor.features.layer is a BatchNorm1d",
        ),
    ],
    ids=range(10),
)
def test_a_breach_is_named_when_the_learner_is_built(algorithm, message):
    with pytest.raises(InputError, match=f"In the algorithm bc, .*{message}"):
        TorchLearner(algorithm, SPEC)


@pytest.mark.parametrize("order", [sorted, reversed])
def test_networks_may_share_only_what_is_frozen(order):
    def sharing(encoder):
        def networks(self, spec):
            made = IQL.networks(self, spec)
            made["actor"].features = made["critics"].features
            return {name: made[name] for name in order(made)}

        return TorchLearner(replace(changed(IQL, networks=networks), encoder=encoder), SPEC)

    with pytest.raises(
        InputError, match=r"share a parameter .*actor.features.layer.weight.*trains"
    ):
        sharing(encoder_with(lambda: nn.Linear(4, 4)))
    frozen = sharing(encoder_with(lambda: nn.BatchNorm1d(4).requires_grad_(False).eval()))
    frozen.update_from_iterator(BATCHES, 3)
    before = frozen.weights_sha256()
    frozen.assess(BATCHES[0])
    assert frozen.weights_sha256() == before
    assert not frozen.networks["actor"].features.layer.training


def test_a_network_with_nothing_to_train_is_carried_along():
    def networks(self, spec):
        return {**BC.networks(self, spec), "fixed": nn.Linear(4, 2).requires_grad_(False)}

    learner, plain = (TorchLearner(a, SPEC) for a in (changed(BC, networks=networks), changed(BC)))
    fixed = learner.get_state().tensors["networks/fixed/weight"]
    reports = [each.update_from_iterator(BATCHES, 3)["actor_loss"] for each in (learner, plain)]
    assert reports[0] == reports[1]
    np.testing.assert_array_equal(learner.get_state().tensors["networks/fixed/weight"], fixed)


def reshaped_loss(reshape, **columns):
    def actor_loss(self, nets, batch, step):
        return Loss(reshape(BC.actor_loss(self, nets, batch, step).per_row))

    learner = TorchLearner(changed(BC, actor_loss=actor_loss), SPEC)
    return learner.update_from_iterator([BATCHES[0] | columns], 1)["actor_loss"]


@pytest.mark.parametrize("reshape", [lambda x: x, lambda x: x[:, None], lambda x: x.expand(3, 8)])
def test_row_weights_count_whatever_the_losss_other_axes(reshape):
    first_row_alone = reshaped_loss(lambda x: x[0])
    assert reshaped_loss(reshape, weight=8 * np.eye(8)[0]) == pytest.approx(first_row_alone)


@pytest.mark.parametrize(
    "reshape", [torch.mean, lambda x: x[:, None].expand(8, 2), lambda x: x[1:]]
)
def test_a_loss_that_weights_cannot_apply_to_is_refused(reshape):
    with pytest.raises(InputError, match=r"In the phase actor, per_row has the shape \("):
        reshaped_loss(reshape, weight=np.ones(8))


def test_a_share_of_a_phase_that_has_not_run_is_named():
    def phases(self, spec):
        critic, value, actor = IQL.phases(self, spec)
        return critic, replace(value, start=5), actor

    with pytest.raises(InputError, match=r"^The phase actor reads 'advantage'"):
        TorchLearner(changed(IQL, phases=phases), SPEC).update_from_iterator(BATCHES, 1)


@pytest.mark.parametrize("of", ["inputs", "weights"])
def test_a_loss_with_a_gradient_penalty_can_be_assessed(of):
    def actor_loss(self, nets, batch, step):
        numbers = batch["obs"].numbers.clone().requires_grad_()
        output = nets["actor"].body(numbers)
        wanted = numbers if of == "inputs" else nets["actor"].body[0].weight
        [slope] = torch.autograd.grad(output.square().sum(), wanted, create_graph=True)
        return Loss(slope.square().sum().expand(8))

    learner = TorchLearner(changed(BC, actor_loss=actor_loss), SPEC)
    assessed = learner.assess(BATCHES[0])["actor_loss"]
    assert assessed == pytest.approx(learner.update_from_iterator(BATCHES, 1)["actor_loss"], 1e-5)


def test_dropout_is_seeded_by_the_update_and_off_in_targets_assessing_and_acting():
    def trained(rate, updates, seed=0):
        algorithm = IQL(hidden=(8,), critic_lr=0, encoder=encoder_with(lambda: Dropout(rate)))
        learner = TorchLearner(algorithm, SPEC, seed=seed)
        reports = [learner.update_from_iterator(BATCHES[:1], 1) for _ in range(updates)]
        return learner, [report["q_mean"] for report in reports]

    generator = torch.get_rng_state()
    (learner, first), (_, again), (_, without) = (trained(rate, 3) for rate in (0.5, 0.5, 0))
    assert torch.get_rng_state().equal(generator)
    assert first == again
    assert (len(set(first)), len(set(without))) == (3, 1)
    assert not learner.networks["target_critics"].training

    fresh, plain = trained(0.5, 0)[0], trained(0, 0)[0]
    assert fresh.assess(BATCHES[0]) == plain.assess(BATCHES[0])
    assert fresh.networks["critics"].features.layer.training
    obs = BATCHES[0]["obs"]
    np.testing.assert_array_equal(fresh.policy().act(obs), plain.policy().act(obs))


def seen_columns(declared, **columns):
    seen = {}

    def actor_loss(self, nets, batch, step):
        seen.update(batch)
        return BC.actor_loss(self, nets, batch, step)

    algorithm = changed(BC, actor_loss=actor_loss, extra_columns=lambda self, spec: declared)
    TorchLearner(algorithm, SPEC).update_from_iterator([BATCHES[0] | columns], 1)
    return seen


def test_declared_columns_keep_their_dtype_and_shape():
    declared = {"id": Column(dtype="int64"), "goal": Column((1,)), "map": Column((2, 3), "uint8")}
    given = {"id": np.full(8, 2**24 + 1), "goal": np.ones((8, 1)), "map": np.ones((8, 2, 3), int)}
    seen = seen_columns(declared, **given)
    assert seen["id"].tolist() == [16777217] * 8
    assert (seen["goal"].shape, seen["goal"].dtype) == ((8, 1), torch.float32)
    assert (seen["map"].shape, seen["map"].dtype) == ((8, 2, 3), torch.uint8)


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({}, "The batches lack id"),
        ({"id": np.ones((8, 2))}, r"id is declared with rows of shape \(\), but has \(2,\)"),
        ({"id": np.full(8, 300)}, "id is declared as uint8, but holds 300"),
        ({"id": np.full(8, 0.5)}, r"id is declared as uint8, but holds 0\.5"),
    ],
)
def test_a_column_that_is_not_as_declared_is_refused(columns, message):
    with pytest.raises(InputError, match=message):
        seen_columns({"id": Column(dtype="uint8")}, **columns)


@pytest.mark.parametrize("cut", [1, 3, 6])
def test_resuming_is_exact_with_all_of_the_contract_in_use(cut):
    whole, first, second = (TorchLearner(Wide(), SPEC, total_updates=9) for _ in "abc")
    whole.update_from_iterator(InOrder(BATCHES), 9)
    first.update_from_iterator(InOrder(BATCHES), cut)
    second.set_state(first.get_state())
    second.update_from_iterator(InOrder(BATCHES), 9 - cut)
    assert second.weights_sha256() == whole.weights_sha256()


def test_a_targets_spectral_norm_keeps_its_estimate_up():
    def spectral():
        return nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4))

    algorithm = IQL(hidden=(8,), tau=1.0, critic_lr=0.05, encoder=encoder_with(spectral))
    learner = TorchLearner(algorithm, SPEC)
    learner.update_from_iterator(BATCHES, 60)
    weight = learner.networks["target_critics"].features.layer.weight
    assert torch.linalg.matrix_norm(weight, 2).item() == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize("other", [True, lambda self, nets, obs: None])
def test_a_setting_or_a_helper_called_sample_is_no_sampler(other):
    learners = [TorchLearner(each, SPEC) for each in (changed(BC, sample=other), changed(BC))]
    assert len({each.update_from_iterator(BATCHES)["actor_loss"] for each in learners}) == 1


def test_sequences_from_a_sampler_can_be_assessed():
    def sample(self, window, index, rng):
        return window.rows(torch.stack([index, index], 1))

    def actor_loss(self, nets, batch, step):
        return Loss(nets["actor"].body(batch["obs"].numbers[:, 0]).square().sum(-1))

    algorithm = changed(BC, sample=sample, actor_loss=actor_loss)
    found, plain = (
        TorchLearner(each, SPEC).assess(BATCHES[0]) for each in (algorithm, changed(BC))
    )
    assert found["action_agreement"] == plain["action_agreement"]


@dataclass(frozen=True, kw_only=True)
class LateActor(IQL):
    hidden: tuple[int, ...] = (8,)
    rate: float = 0.0

    def networks(self, spec):
        made = super().networks(spec)
        made["actor"].features = nn.Sequential(made["actor"].features, Dropout(self.rate))
        return made

    def phases(self, spec):
        *others, actor = super().phases(spec)
        return *others, replace(actor, start=40)


@pytest.mark.parametrize("metric", ["actor_loss", "held_out/actor_loss"])
def test_a_phase_that_has_not_started_is_on_no_plateau(make_job, metric):
    stop = {"metric": metric, "patience": 2, "min_delta": 100}
    job = make_job(algo=LateActor(), updates=200, holdout=0.3, stop=stop, checkpoint__best=metric)
    assert Trainer(job).fit()["updates"] == 70


def test_a_phase_that_would_never_run_is_warned_of(caplog):
    TorchLearner(LateActor(), SPEC, total_updates=40)
    assert "The phase actor never runs" in caplog.text


@pytest.mark.parametrize("grid", [{"seed": [1, 0]}, {"algo.rate": [0.0, 0.5]}])
def test_members_that_cannot_be_batched_train_as_they_would_alone(make_job, tmp_path, grid):
    job = make_job(algo=LateActor(rate=0.5), updates=50, holdout=0.2, data_seed=0)
    Sweep(**job.to_dict() | {"out": tmp_path / "sweep", "grid": grid}).run()
    member = RunFiles(tmp_path / "sweep").members()[1].result()["metrics"]
    assert member["actor_loss"] == pytest.approx(Trainer(job).fit()["metrics"]["actor_loss"], 1e-4)
