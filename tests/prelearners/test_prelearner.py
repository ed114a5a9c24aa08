"""The pre-learner and its transforms, against literal values."""

import pickle
from itertools import permutations
from types import SimpleNamespace

import numpy as np
import pytest

from offbeat.core.spaces import Continuous, Discrete, ObservationSpace
from offbeat.core.spec import DataSpec, Moments, Statistics
from offbeat.errors import InputError
from offbeat.prelearners import (
    Episodes,
    NextAction,
    NStep,
    OfflinePreLearner,
    ReturnToGo,
    ScaleActions,
    ScaleObservations,
    ScaleRewards,
)


def block(lengths, terminal_rows=(), **given):
    """Episodes with read-only arrays, so that any transform that writes to its input fails."""
    index = np.arange(sum(lengths))
    obs = index[:, None].astype(np.float32)
    columns = {"obs": obs, "next_obs": obs + 0.5, "action": 10 * obs, "reward": index + 1.0}
    columns |= {"terminated": np.isin(index, terminal_rows), **given}
    episodes = Episodes.of(lengths, **columns)
    for values in (*columns.values(), episodes.starts, episodes.keep, episodes.overlap):
        values.flags.writeable = False
    return episodes


def spec_of(episodes, actions=None):
    moments = [Moments.of(episodes[name]) for name in ("obs", "action", "reward")]
    actions = actions or Continuous((len(moments[1].low),), moments[1].low, moments[1].high)
    return DataSpec(ObservationSpace.vector(len(moments[0].low)), actions, Statistics(*moments))


def run(episodes, transforms, gamma=0.5, actions=None):
    columns = OfflinePreLearner(spec_of(episodes, actions), transforms, gamma=gamma)(episodes)
    return {name: values.ravel().tolist() for name, values in columns.items()}


TWO = block([3, 2], terminal_rows=[2])  # a terminated episode, then a truncated one


def test_discount_is_zero_at_a_termination_and_kept_at_a_truncation():
    assert run(TWO, [])["discount"] == [0.5, 0.5, 0, 0.5, 0.5]


def test_n_step():
    columns = run(TWO, [NStep(2)])
    assert columns["reward"] == [2, 3.5, 3, 6.5, 5]
    assert columns["discount"] == [0.25, 0, 0, 0.25, 0.5]
    assert columns["next_obs"] == [1.5, 2.5, 2.5, 4.5, 4.5]
    assert columns["steps"] == [2, 2, 1, 2, 1]


def test_whole_number_rewards_are_not_rounded():
    episodes = block([2], reward=np.array([1, 3]))
    assert run(episodes, [NStep(2)])["reward"] == [2.5, 3]
    assert run(episodes, [ScaleRewards(2, 0.5)])["reward"] == [0.25, 1.25]


def test_return_to_go():
    columns = run(TWO, [ReturnToGo()])
    assert columns["return_to_go"] == [2.75, 3.5, 3, 6.5, 5]
    assert columns["tail_discount"] == [0, 0, 0, 0.25, 0.5]
    assert columns["final_obs"] == [2.5, 2.5, 2.5, 4.5, 4.5]


def test_a_chain_rewarded_only_at_its_end():
    episodes = block([20], [19], reward=np.eye(20)[19])
    assert run(episodes, [ReturnToGo()], 0.9)["return_to_go"][0] == pytest.approx(0.9**19)


def test_a_truncated_return_bootstraps_to_the_true_value():
    columns = run(block([5, 5], reward=np.ones(10)), [ReturnToGo()], 0.9)
    full = np.add(columns["return_to_go"], np.multiply(columns["tail_discount"], 10))
    assert full == pytest.approx([10] * 10)


@pytest.mark.parametrize(("gamma", "value", "tail"), [(0, 1, 0), (0.99, 100, 0), (1, 200_000, 1)])
def test_a_very_long_episode_stays_accurate(gamma, value, tail):
    columns = run(block([200_000], reward=np.ones(200_000)), [ReturnToGo()], gamma)
    assert (columns["return_to_go"][0], columns["tail_discount"][0]) == (value, tail)
    assert columns["return_to_go"][-2:] == pytest.approx([1 + gamma, 1])


def test_next_action():
    columns = run(TWO, [NextAction()])
    assert columns["next_action"] == [10, 20, 20, 40, 40]
    assert columns["has_next_action"] == [1, 1, 0, 1, 0]


def test_every_order_of_transforms_agrees_or_is_refused():
    episodes = block([5, 1, 4], terminal_rows=[4])
    obs, rewards, returns, n_step = ScaleObservations(), ScaleRewards(), ReturnToGo(), NStep(3)
    standard = [obs, ScaleActions(), rewards, returns, n_step, NextAction()]
    expected = run(episodes, standard)
    for order in permutations(standard):
        at = order.index
        if max(at(obs), at(rewards)) < at(returns) < at(n_step):
            assert run(episodes, order) == expected
        else:
            with pytest.raises(InputError, match="must come before"):
                run(episodes, order)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: [NStep(0)], "at least 1"),
        (lambda: [ScaleRewards(0)], "positive"),
        (lambda: [NStep(2), NStep(2)], "NStep is in the list of transforms more than once"),
        (lambda: [ScaleRewards(2), ScaleRewards()], "ScaleRewards is in the list"),
        (lambda: [lambda episodes, spec: None], "must return Episodes, not NoneType"),
    ],
)
def test_bad_transforms_are_refused(make, message):
    with pytest.raises(InputError, match=message):
        run(TWO, make())


def test_gamma_above_one_is_refused():
    with pytest.raises(InputError, match="gamma must be from 0 to 1"):
        run(TWO, [], gamma=1.5)


def test_observations_are_standardised_and_a_constant_column_gives_no_nan():
    obs = np.array([[1, 0.1, 0], [5, 0.1, 0]], np.float32)
    columns = run(block([2], obs=obs, next_obs=obs + np.float32([4, 0, 1])), [ScaleObservations()])
    assert columns["obs"] == [-1, 0, 0, 1, 0, 0]
    assert columns["next_obs"] == [1, 0, 1, 3, 0, 1]


@pytest.mark.parametrize(("reward", "scaled"), [([1.0, -7.0], [0.2, -1.4]), ([0.0, 0.0], [0, 0])])
def test_rewards_are_scaled_to_a_root_mean_square_of_one(reward, scaled):
    columns = run(block([2], reward=np.array(reward)), [ScaleRewards()])
    assert columns["reward"] == pytest.approx(scaled)


def test_actions_go_to_the_unit_range_and_back_and_a_constant_70_stays_70():
    episodes = block([3], action=np.float32([[20, 70], [25, 70], [40, 70]]))
    prelearner = OfflinePreLearner(spec_of(episodes))
    scaled = prelearner(episodes)["action"]
    assert scaled.tolist() == [[-1, 0], [-0.5, 0], [1, 0]]
    assert prelearner.scalers.action.invert(scaled).tolist() == [[20, 70], [25, 70], [40, 70]]


@pytest.mark.parametrize(("normalized", "scaled"), [(False, [-1, 0.25]), (True, [-1, 0.5])])
def test_actions_are_clipped_and_normalized_ones_are_not_scaled_again(normalized, scaled):
    episodes = block([2], action=np.float32([[-3], [0.5]]))
    prelearner = OfflinePreLearner(spec_of(episodes, Continuous((1,), (-2,), (2,), normalized)))
    assert prelearner(episodes)["action"].ravel().tolist() == scaled
    assert prelearner.scalers.action.invert(np.ones(1)) == 2


def test_discrete_actions_are_left_alone():
    episodes = block([3], action=np.array([2, 0, 1]))
    prelearner = OfflinePreLearner(spec_of(episodes, Discrete((5, 6, 7))))
    np.testing.assert_array_equal(prelearner(episodes)["action"], [2, 0, 1], strict=True)
    assert prelearner.scalers.action is None


def test_filtered_rows_still_count_towards_returns():
    def first_steps(episodes, spec):
        return episodes.filter(episodes.step == 0)

    assert run(TWO, [first_steps, ReturnToGo()])["return_to_go"] == [2.75, 6.5]


@pytest.mark.parametrize(
    ("wanted", "returns"), [([1, 0, 1, 1, 1], [1, 3, 6.5, 5]), ([0, 0, 0, 0, 0], [])]
)
def test_cut_rows_truncate_their_episode(wanted, returns):
    def cut(episodes, spec):
        return episodes.cut(np.array(wanted, bool))

    transforms = [cut, ScaleObservations(), ReturnToGo(), NStep(2), NextAction()]
    assert run(TWO, transforms)["return_to_go"] == returns


def test_an_algorithm_gets_just_its_columns_and_user_transforms_see_raw_units():
    def bonus(episodes, spec):
        return episodes.with_columns(reward=episodes["reward"] + episodes["action"][:, 0])

    algorithm = SimpleNamespace(
        n_step=lambda spec: 1, gamma=0.5, columns=lambda: ("return_to_go", "next_action")
    )
    prelearner = OfflinePreLearner.for_algorithm(algorithm, spec_of(TWO), transforms=[bonus])
    columns = prelearner(TWO)
    assert {name: values.dtype for name, values in columns.items()} == {
        "return_to_go": np.float32,
        "next_action": np.float32,
    }
    raw = prelearner.scalers.reward.invert(columns["return_to_go"])
    assert raw == pytest.approx([12.75, 23.5, 23, 56.5, 45])
    assert columns["next_action"].ravel().tolist() == [-0.5, 0, 0, 1, 1]


def test_a_column_that_nothing_makes_is_refused():
    with pytest.raises(InputError, match="makes the column advantage"):
        OfflinePreLearner(spec_of(TWO), columns=["obs", "advantage"])(TWO)


def linear():
    import torch

    return torch.nn.Linear(1, 1)


class Relabelled(OfflinePreLearner):
    def transform(self, episodes):
        import torch

        reward = self.module(torch.tensor(episodes["obs"]))[:, 0].numpy()
        return super().transform(episodes.with_columns(reward=reward))


@pytest.mark.parametrize("module_spec", [linear, f"{__name__}:linear"])
def test_a_subclass_relabels_rewards_with_a_frozen_module(module_spec):
    state = {"weight": np.float32([[2]]), "bias": np.float32([1])}
    prelearner = Relabelled(spec_of(TWO), [ReturnToGo()], module_spec, state, gamma=1)
    assert prelearner(TWO)["return_to_go"].tolist() == [9, 8, 5, 16, 9]
    assert not prelearner.module.training
    copy = pickle.loads(pickle.dumps(prelearner))
    assert "module" not in vars(copy._frozen)
    assert copy(TWO)["reward"].tolist() == [1, 3, 5, 7, 9]
