"""Flows, TD3-AWR, the Decision Transformer and SPIBB: their arithmetic, and what each is for."""

import numpy as np
import pytest
import torch

from offbeat import InputError, TorchLearner
from offbeat.algos import BC, FQL, IFQL, IQL, SPIBB, DecisionTransformer, FlowBC
from offbeat.algos.base import Step
from offbeat.algos.nets.counting import CountedModel
from offbeat.algos.nets.observation import with_observations
from offbeat.learners.feeding.batches import ToTensors
from tests.algos.test_known_values import trained
from tests.algos.test_losses import Plain
from tests.algos.toys import SPECS, random_batches, small
from tests.support import write_log

RANDOM = np.random.default_rng(1)
START, TIME = RANDOM.normal(size=(8, 2)), RANDOM.random(8)


def losses(name, running=None, shared=None):
    """Each phase's loss for each row, with known noise, and the same networks in NumPy."""
    learner, [batch] = (
        TorchLearner(small(name), SPECS["continuous"]),
        random_batches("continuous", 1),
    )
    tensors = ToTensors(learner.algorithm, learner.spec, torch.device("cpu"))(batch)
    noise = {"start": START, "target": START, "time": TIME}
    given = (
        {k: torch.tensor(v).float() for k, v in (d or {}).items()} for d in (noise, running, shared)
    )
    step, more = Step(torch.tensor(0), None, next(given), next(given)), next(given)
    found = {
        phase.name: phase.loss(
            learner.networks, with_observations(tensors | more), step
        ).per_row.numpy()
        for phase in learner.algorithm.phases(learner.spec)
    }
    plain = Plain(learner, "continuous")
    plain.has_norm = name in ("fql", "td3awr")
    return found, plain, batch


def velocity(plain, network, obs, point, time):
    return plain.mlp(network, np.column_stack([obs, point, 2 * time - np.ones(len(obs))]))


@pytest.mark.parametrize(
    ("name", "phase"), [("flowbc", "actor"), ("ifql", "actor"), ("fql", "flow")]
)
def test_a_flow_is_fitted_to_the_slope_of_the_line_from_noise_to_the_action(name, phase):
    found, plain, batch = losses(name)
    time, slope = np.floor(3 * TIME) / 3, batch["action"] - START
    guess = velocity(plain, phase, batch["obs"], START + time[:, None] * slope, time)
    assert found[phase] == pytest.approx(((guess - slope) ** 2).mean(1), rel=1e-4)


def test_fql_backs_up_its_students_action_and_draws_it_to_the_flows_from_the_same_noise():
    found, plain, batch = losses("fql")
    later = plain.mlp("actor", np.hstack([batch["next_obs"], START])).clip(-1, 1)
    worth = plain.q("target_critics", batch["next_obs"], later).mean(0)
    error = (
        plain.q("critics", batch["obs"], batch["action"])
        - batch["reward"]
        - batch["discount"] * worth
    )
    assert found["critic"] == pytest.approx((error**2).mean(0), rel=1e-3)
    taught = START
    for step in range(3):
        taught = taught + velocity(plain, "flow", batch["obs"], taught, step / 3) / 3
    own = plain.mlp("actor", np.hstack([batch["obs"], START]))
    q = plain.q("critics", batch["obs"], own.clip(-1, 1)).mean(0)
    expected = FQL.alpha * ((own - taught) ** 2).mean(1) - q / np.abs(q).mean()
    assert found["actor"] == pytest.approx(expected, rel=1e-3, abs=1e-4)


def test_td3awr_weighs_its_cloning_term_by_the_advantage():
    advantage = np.linspace(-2, 12, 8)
    found, plain, batch = losses("td3awr", {"squared_advantage": 4.0}, {"advantage": advantage})
    own = np.tanh(plain.mlp("actor", batch["obs"]))
    q = plain.q("critics", batch["obs"], own).min(0)
    weight, distance = np.minimum(np.exp(advantage / 2), 100), ((own - batch["action"]) ** 2).sum(1)
    assert found["actor"] == pytest.approx(0.1 * weight * distance - q / np.abs(q).mean(), rel=1e-3)


def test_relative_advantages_give_the_same_weights_whatever_their_scale():
    algorithm, [batch] = IQL(relative_advantage=True), random_batches("continuous", 1)
    nets, found = algorithm.networks(SPECS["continuous"]), []
    tensors = with_observations(
        ToTensors(algorithm, SPECS["continuous"], torch.device("cpu"))(batch)
    )
    for scale in (0.1, 1000):
        step = Step(torch.tensor(0), None, {}, {"squared_advantage": torch.tensor(9.0 * scale**2)})
        loss = algorithm.actor_loss(nets, tensors | {"advantage": scale * torch.arange(8.0)}, step)
        found.append(loss.metrics["advantage_weight_mean"].tolist())
    assert found == [pytest.approx(np.minimum(np.exp(np.arange(8)), 100), rel=1e-4)] * 2


@pytest.fixture
def forked(tmp_path):
    """Seven in ten go 20 below their place, and the rest 20 above, which pays."""
    random = np.random.default_rng(0)
    place, is_above = random.uniform(0, 200, 2000), random.random(2000) < 0.3
    action = place + np.where(is_above, 20, -20) + random.normal(0, 1, 2000)
    return write_log(tmp_path / "log.parquet", obs=place, action=action, reward=1.0 * is_above)


def moves(algorithm, log, **how):
    places = np.linspace(30, 170, 200)[:, None]
    policy = trained(algorithm, log, 700, 128, one_step=True).policy()
    return np.ravel(policy.act(places, seed=0, **how)) - places.ravel()


def test_a_flow_keeps_to_a_mode_where_a_gaussian_takes_their_mean(forked):
    flow = FlowBC(hidden=(64, 64), lr=1e-2)
    assert np.median(moves(BC(hidden=(64, 64)), forked)) == pytest.approx(-8, abs=5)
    assert moves(flow, forked) == pytest.approx(np.full(200, -20), abs=4)
    drawn = moves(flow, forked, deterministic=False)
    assert np.mean(drawn > 0) == pytest.approx(0.3, abs=0.1)
    assert np.mean(np.abs(drawn) < 10) < 0.12


def test_ifql_takes_the_mode_that_pays(forked):
    found = moves(IFQL(hidden=(64, 64), actor_lr=1e-2, critic_lr=1e-2), forked)
    assert np.median(found) == pytest.approx(20, abs=4)


def test_the_transformer_gets_the_return_that_it_is_asked_for(tmp_path):
    """Action 1 pays 100. By default it aims high."""
    action = np.random.default_rng(0).integers(2, size=1200)
    columns = {"obs": np.zeros(1200), "terminated": np.arange(1200) % 3 == 2}
    log = write_log(tmp_path / "log.parquet", action=action, reward=100.0 * action, **columns)
    algorithm = DecisionTransformer(hidden=(32,), width=16, context=3, lr=1e-2, warm_up=0)
    policy = trained(algorithm, log, 400).policy()
    for target, expected in ((0, 0), (100, 100), (200, 200), (np.nan, 300)):
        episode, rewards = policy.episode({"return_to_go": target}), [None]
        for _ in range(3):
            rewards.append(100 * episode.act([0], reward=rewards[-1]))
        assert sum(rewards[1:]) == expected


def test_no_step_of_the_transformer_sees_a_later_one_or_one_that_is_not_real():
    actor = small("dt").networks(SPECS["continuous"])["actor"]
    tokens, real = torch.randn(1, 3, 8), torch.tensor([[False, True, True]])
    changed = tokens + torch.randn(1, 3, 8) * torch.tensor([1.0, 0, 1])[:, None]
    torch.testing.assert_close(actor(changed, real)[:, 1], actor(tokens, real)[:, 1])
    torch.testing.assert_close(actor(tokens[:, 1:], real[:, 1:]), actor(tokens, real)[:, 1:])


def counted(steps):
    """Each step is a state, an action, a reward, a discount and a next state. There are 2 and 3."""
    state, action, r, d, later = np.array(steps, float).T
    terms = np.stack([np.ones_like(r), r, d])
    return CountedModel.of((2, 3), ((state * 3 + action) * 2 + later).astype(int), terms)


def test_a_backup_gives_each_actions_mean():
    model = counted([(0, 0, 1, 0.5, 1), (0, 1, 7, 0, 0)]) + counted([(0, 0, 3, 0, 0)])
    q = model.backup(np.array([100.0, 10.0]))
    assert model.counts.tolist() == [[2, 1, 0], [0, 0, 0]]
    assert q[0].tolist() == [4.5, 7, 0]


def test_spibb_keeps_a_rare_actions_chance_and_gives_the_rest_to_the_best_known_one():
    """The rare action was lucky. Of the others, the second pays only at the next step."""
    first = [(0, 0, 1, 0, 0)] * 60 + [(0, 1, 0, 0.9, 1)] * 35 + [(0, 2, 50, 0, 0)] * 5
    chances = SPIBB(min_count=10).planned(counted(first + [(1, 2, 2, 0, 0)] * 10))
    assert chances == pytest.approx(np.array([[0, 0.95, 0.05], [0, 0, 1]]))


@pytest.mark.parametrize(("caution", "best"), [(0, 1), (1, 0)])
def test_a_lead_that_one_disaster_would_undo_does_not_move_spibb(caution, best):
    common = [(0, 0, reward, 0, 0) for reward in (0, 1) * 500]
    seldom = [(0, 1, reward, 0, 0) for reward in [0] * 4 + [1] * 6]
    assert (
        SPIBB(caution=caution).planned(counted([*common, *seldom, (1, 0, -1, 0, 0)]))[0].argmax()
        == best
    )


def test_spibb_plans_in_counted_states_and_clones_in_those_that_it_has_not_seen(tmp_path):
    random = np.random.default_rng(0)
    state, action = random.integers(3, size=3000), 1 * (random.random(3000) < 0.2)
    obs, reward = np.column_stack([state, state**2]), 1.0 * (action == state % 2)
    log = write_log(tmp_path / "log.parquet", obs=obs, action=action, reward=reward)
    learner = trained(SPIBB(hidden=(8,), lr=1e-2), log, 200, one_step=True)
    assert learner.policy().act([[0, 0], [1, 1], [2, 4], [1, 1.5]]).tolist() == [0, 1, 0, 0]


def test_spibb_merges_observations_that_never_repeat(tmp_path):
    random = np.random.default_rng(0)
    obs, action = random.normal(size=(6000, 2)), 1 * (random.random(6000) < 0.3)
    reward = 1.0 * (action == (obs[:, 0] > 0))
    log = write_log(tmp_path / "log.parquet", obs=obs, action=action, reward=reward)
    policy, fresh = (
        trained(SPIBB(hidden=(8,)), log, 50, one_step=True).policy(),
        random.normal(size=(500, 2)),
    )
    assert np.mean(policy.act(fresh) == (fresh[:, 0] > 0)) > 0.85


def test_spibb_refuses_images_and_warns_of_batches_that_it_cannot_count(caplog):
    with pytest.raises(InputError, match="this log has images"):
        TorchLearner(SPIBB(), SPECS["images"])
    TorchLearner(small("spibb"), SPECS["discrete"]).update_from_iterator(
        random_batches("discrete", 1)
    )
    assert "goes without those counts" in caplog.text
