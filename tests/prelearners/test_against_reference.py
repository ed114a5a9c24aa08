"""Prepared logs through the pre-learner, held against the row-by-row reference."""

from dataclasses import replace
from itertools import groupby

import numpy as np
import pytest

from offbeat.errors import InputError
from offbeat.prelearners import NextAction, NStep, OfflinePreLearner, ReturnToGo, ScaleRewards
from tests.datasets import reference
from tests.datasets.episode_logs import flat, loaded, make_episodes, prepared

SCALE, SHIFT = 4.0, -0.5


def prelearned(data, transforms, gamma, held_out=False):
    prelearner = OfflinePreLearner(data.spec, transforms, gamma=gamma)
    columns = data.sample(1, prelearner=prelearner, held_out=held_out)[0].load(0, 0)
    order = columns["obs"][:, 0].argsort()
    return {name: values[order].ravel() for name, values in columns.items()}


def assert_agrees(data, stretches, gamma, n, held_out=False):
    expected = {}
    for steps in stretches:
        scaled = [replace(step, reward=(step.reward - SHIFT) / SCALE) for step in steps]
        expected |= reference.training_rows(scaled, gamma, n)
    transforms = [ScaleRewards(SCALE, SHIFT), ReturnToGo(), NStep(n), NextAction()]
    columns = prelearned(data, transforms, gamma, held_out)
    assert columns.pop("obs").tolist() == list(expected)
    for name, values in columns.items():
        wanted = np.array([row[name] for row in expected.values()], float)
        matters = ~np.isnan(wanted)
        assert np.isfinite(values).all()
        np.testing.assert_allclose(values[matters], wanted[matters], 1e-5, 1e-6, err_msg=name)


@pytest.mark.parametrize("seed", range(40))
def test_episodes_of_every_kind_in_shards_of_every_size(tmp_path, seed):
    random = np.random.default_rng(seed)
    lengths = [*random.integers(1, 8, 6), *random.integers(60, 160, 2)]
    episodes = make_episodes(
        lengths,
        list(random.choice(["terminated", "truncated", None], len(lengths))),
        next_obs=bool(seed % 2),
        state_only=random.choice([None, None, "step", "final"]),
        seed=seed,
    )
    data = prepared(tmp_path, flat(episodes), shard_rows=(9, 33, 64, 65, 1000)[seed % 5])
    gamma, n = random.choice([0, 0.9, 0.99, 1]), int(random.choice([1, 2, 5, 64]))
    assert_agrees(data, map(reference.transitions, episodes), gamma, n)


@pytest.mark.parametrize("end", ["terminated", "truncated"])
@pytest.mark.parametrize("state_only", [None, "final"])
def test_shards_of_one_row(tmp_path, end, state_only):
    episodes = make_episodes([6, 1, 2], [end] * 3, state_only=state_only)
    data = prepared(tmp_path, flat(episodes), shard_rows=1)
    assert_agrees(data, map(reference.transitions, episodes), 0.9, 3)


@pytest.mark.parametrize("shard_rows", [13, 70, 1000])
@pytest.mark.parametrize("held_out", [False, True])
@pytest.mark.parametrize("end", ["terminated", "truncated"])
def test_nothing_reaches_across_a_holdout_cut(tmp_path, shard_rows, held_out, end):
    [episode] = make_episodes([400], [end])
    data = prepared(tmp_path, episode, shard_rows=shard_rows, holdout=0.4)
    side = {t["obs"] for t in loaded(data, held_out)}
    steps, stretches = reference.transitions(episode), []
    for inside, group in groupby(steps, lambda step: step.obs in side):
        *earlier, last = group
        if inside:
            stretches.append(
                [*earlier, last if last is steps[-1] else replace(last, next_action=None)]
            )
    assert len(stretches) > 5
    assert_agrees(data, stretches, 0.95, 5, held_out)


def test_long_episodes_on_both_sides_of_a_holdout(tmp_path):
    episodes = make_episodes([90] * 6, ["terminated", "truncated"] * 3)
    data = prepared(tmp_path, flat(episodes), shard_rows=40, holdout=0.5)
    for held_out in (False, True):
        side = {t["obs"] for t in loaded(data, held_out)}
        chosen = [episode for episode in episodes if episode[0]["obs"] in side]
        assert_agrees(data, map(reference.transitions, chosen), 0.99, 3, held_out)


def test_a_transform_that_cuts_rows_leaves_returns_whole_across_shards(tmp_path):
    def without_row_5(episodes, spec):
        return episodes.cut(episodes["obs"][:, 0] != 5)

    rows = [row | {"reward": 1.0} for row in make_episodes([100], ["terminated"])[0]]
    columns = prelearned(prepared(tmp_path, rows, shard_rows=20), [without_row_5, ReturnToGo()], 1)
    assert columns["return_to_go"].tolist() == [*range(5, 0, -1), *range(94, 0, -1)]


def test_n_step_past_the_overlap_is_refused_only_when_episodes_are_cut(tmp_path):
    [rows] = make_episodes([100], ["terminated"])
    assert prelearned(prepared(tmp_path, rows), [NStep(65)], 1)["steps"].max() == 65
    with pytest.raises(InputError, match="n_step can be at most 64"):
        prelearned(prepared(tmp_path, rows, shard_rows=30), [NStep(65)], 1)


def test_return_to_go_hidden_in_a_function_is_refused_when_episodes_are_cut(tmp_path):
    data = prepared(tmp_path, make_episodes([100])[0], shard_rows=30)
    with pytest.raises(InputError, match="ReturnToGo in the pre-learner's list"):
        prelearned(data, [lambda episodes, spec: ReturnToGo()(episodes, spec)], 1)
