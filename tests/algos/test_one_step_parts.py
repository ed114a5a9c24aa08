"""The mathematics of the one-step algorithms, against literal values and independent sums."""

from itertools import product

import lightgbm
import numpy as np
import pytest
import torch

from offbeat.algos.fitted import Source
from offbeat.algos.one_step.dr import DoublyRobust, Objective
from offbeat.algos.one_step.fitting.binning import Cuts
from offbeat.algos.one_step.fitting.boosting import TreesFit
from offbeat.algos.one_step.fitting.descent import SmoothFit
from offbeat.algos.one_step.fitting.rewards import best_shares
from offbeat.algos.one_step.fitting.rows import Log
from offbeat.algos.one_step.fitting.scores import Scored, doubly_robust
from offbeat.algos.one_step.fitting.search import Search, best_action, explained
from offbeat.algos.one_step.fitting.support import are_sound, threshold
from offbeat.algos.one_step.models.forest import Forest
from offbeat.algos.one_step.models.links import LINKS
from offbeat.algos.one_step.models.smooth import Linear
from offbeat.core.scalers import Scalers
from offbeat.core.spaces import Discrete, ObservationSpace
from offbeat.core.spec import DataSpec


def log_of(actions=2, folds=2, windows=1, **columns):
    columns = {name: np.asarray(each) for name, each in columns.items()}
    rows, width = columns["obs"].shape
    spec = DataSpec(ObservationSpace.vector(width), Discrete(tuple(range(actions))))
    parts = np.array_split(np.arange(rows), windows)

    def read():
        return ({name: each[part] for name, each in columns.items()} for part in parts)

    return Log(Source(spec, read, rows, 0, Scalers()), folds)


def random_log(rows, actions=2, **columns):
    random = np.random.default_rng(0)
    drawn = {"obs": random.normal(size=(rows, 2)), "action": random.integers(actions, size=rows)}
    return log_of(actions, **drawn | {"reward": random.normal(size=rows)} | columns)


def test_doubly_robust_scores_have_their_literal_values():
    rows = log_of(obs=[[0.0], [1], [2]], action=[0, 1, 1], reward=[3.0, 0, 2]).sample
    rows = rows.take(rows.choices.context[:, 0].argsort())
    predicted, chances = torch.tensor([[1.0, 5], [2, 4], [0, 1]]), torch.tensor([0.5, 0.25, 0.01])
    # The last row's weight of 100 is clipped to 5 times that of an even choice.
    assert doubly_robust(predicted, rows, chances, 5).tolist() == [[5, 5], [2, -12], [0, 11]]


def test_the_correction_mends_a_wrong_model_and_leaves_a_right_one():
    random, count = np.random.default_rng(0), 1500
    obs, action = random.normal(size=(count, 1)), random.integers(2, size=count)
    log = log_of(obs=obs, action=action, reward=action * obs[:, 0] + random.normal(size=count))
    rows = log.sample
    truth = rows.choices.context * torch.tensor([0.0, 1])

    def corrected(predicted):
        scores = doubly_robust(predicted, rows, torch.full((count,), 0.5), 10)
        blend, gain = DoublyRobust().correction(log, rows, Scored(predicted, scores, scores < 1e9))
        return (predicted + blend(rows.choices)).argmax(1), gain

    chosen, gain = corrected(-truth)
    assert (chosen == truth.argmax(1)).float().mean() > 0.9
    assert gain == pytest.approx(0.8, abs=0.15)  # the mean of |x|
    assert corrected(truth)[1] == 0


def test_the_policys_objective_is_its_mean_score_and_its_entropy():
    target = torch.tensor([[[np.log(3), 4], [0, 8], [9, 100]]]).float()
    mask = torch.tensor([[True, True, False]])
    loss = Objective().loss(torch.zeros(1, 1, 3, 1), mask, None, None, target)
    assert float(loss) == pytest.approx(-(3 + 2 - 0.75 * np.log(0.75) - 0.25 * np.log(0.25)))


def test_a_failure_in_a_contest_is_a_success_of_any_other_action():
    out = torch.tensor([1.0, 3, 4]).log().expand(1, 2, 3).unsqueeze(-1)
    arguments = torch.ones(2, 3).bool(), None, torch.tensor([1, 1]), torch.tensor([1.0, 0])
    chances = (-LINKS["contest"].loss(out, *arguments)).exp()
    assert chances[0].tolist() == pytest.approx([3 / 8, 5 / 8])


def test_a_hurdle_is_a_chance_times_an_amount():
    link = LINKS["hurdle"]
    start = link.start(torch.tensor([0.0, 0, 0, 0, 0, 0, 2, 6]))
    values = link.value(torch.tensor([[0.0, 0], [np.log(3), 1]]).float(), None, start)
    assert values.tolist() == pytest.approx([0.25 * 4, 0.5 * 6])


def test_shares_minimise_the_squared_error_and_drop_useless_parts():
    misses = {"a": [1.0, 0, 0], "b": [0.0, 1, 0], "c": [3.0, 3, 1]}
    tensors = {name: torch.tensor(each) for name, each in misses.items()}
    assert best_shares(tensors, torch.tensor([1.0, 3, 1])) == pytest.approx({"a": 0.75, "b": 0.25})


def test_a_forest_gives_lightgbms_own_predictions():
    random = np.random.default_rng(0)
    table = random.normal(size=(600, 3)).astype(np.float32)
    table[:, 1] = 1 + np.float32(2**-23) * random.integers(4, size=600)  # neighbours in float32
    table[:, 2] = random.integers(-1, 12, 600)
    label = (
        (table[:, 0] > 0).astype(int)
        + (table[:, 1] > 1 + 2**-23)
        + np.isin(table[:, 2], [-1, 4, 7])
    )
    shifted = table + np.float32([0, 0, 1])
    settings = {"objective": "multiclass", "num_class": 4, "max_depth": 5, "verbosity": -1}
    settings |= {"min_data_per_group": 5, "num_threads": 1, "use_missing": False}
    booster = lightgbm.train(
        settings, lightgbm.Dataset(shifted, label, categorical_feature=[2]), 12
    )
    trees = [tree["tree_structure"] for tree in booster.dump_model()["tree_info"]]
    loaded = Forest()
    loaded.load_state_dict(Forest().of(trees, {2: 12}, 4).state_dict())
    assert set(loaded.column.unique().tolist()) == {0, 1, 2} and len(loaded.goes_right) > 1
    expected = booster.predict(shifted, raw_score=True)
    np.testing.assert_allclose(loaded.sums(torch.tensor(table)), expected, atol=1e-5)


@pytest.mark.parametrize("kind", ["linear", "trees"])
def test_a_row_is_scored_by_a_copy_that_did_not_see_its_fold(kind):
    log = random_log(400)
    rows = log.sample
    rows.target.copy_(rows.choices.context[:, 0] * (1 + rows.fold))  # each fold has its own slope
    fit = (
        TreesFit(log, rows, True)
        if kind == "trees"
        else SmoothFit(Linear(LINKS["plain"]), log, rows, [0.1])
    )
    found, x = fit.held_out(rows).mean(1), rows.choices.context[:, 0]
    slopes = [
        float((found * x)[rows.fold == n].sum() / (x * x)[rows.fold == n].sum()) for n in (0, 1)
    ]
    assert slopes[0] == pytest.approx(2 * slopes[1], rel=0.15) and slopes[1] > 0.3


def test_copies_of_a_case_share_a_fold_but_a_segment_spans_them_all():
    for contexts, folds_of_one in [(200, 1), (3, 2)]:
        rows = random_log(600, obs=np.arange(600.0)[:, None] % contexts).sample
        for context in range(3):
            assert len(rows.fold[rows.choices.context[:, 0] == context].unique()) == folds_of_one


def test_a_large_log_is_sampled_evenly_and_then_read_whole(monkeypatch):
    monkeypatch.setattr("offbeat.algos.one_step.fitting.rows._MOST_ROWS", 100)
    log = random_log(1000, windows=4, reward=np.arange(1000.0))
    assert not log.is_whole and np.bincount(log.sample.reward.long() // 250).tolist() == [25] * 4
    pieces = list(log.pieces())
    rewards, folds = (torch.cat([getattr(p, name) for p in pieces]) for name in ("reward", "fold"))
    assert sorted(rewards.tolist()) == list(range(1000)) and max(map(len, pieces)) <= 100
    assert torch.equal(folds[rewards.argsort()][log.sample.reward.long()], log.sample.fold)


def test_support_ends_where_the_tries_no_longer_add_up():
    chances, counts = torch.linspace(0, 0.4, 401), torch.zeros(401)
    counts[::10] = 10  # each try speaks for ten
    assert threshold(chances, counts) < 1e-9
    counts[:200] = 0
    assert float(threshold(chances, counts)) == pytest.approx(0.1995)


@pytest.mark.parametrize(
    ("claimed", "is_sound"),
    [((0.9, 0.1), True), ((0.5, 0.5), False), ((0.9, np.nan), False), ((0.09, 0.01), False)],
)
def test_propensities_have_to_fit_the_actions(claimed, is_sound):
    action = (np.arange(1000) % 10 == 0).astype(int)
    log = random_log(1000, action=action, log_propensity=np.log(claimed)[action])
    assert are_sound(log.sample) == is_sound


def brute_force(bins, kinds, values, worth, least, depth):
    best = worth(values.sum(0)) if values[:, -1].sum() >= least else -np.inf
    for column, at in product(range(bins.shape[1]), range(4)) if depth else ():
        left = (bins[:, column] == at) & (at > 0) if kinds[column] else bins[:, column] <= at
        sides = (
            brute_force(bins[s], kinds, values[s], worth, least, depth - 1) for s in (left, ~left)
        )
        best = max(best, sum(sides))
    return best


def worth_of(search, split, rows, values, worth):
    if split is None:
        return worth(values[rows].sum(0))
    left = search.goes_left(split, rows)
    sides = (split.left, rows[left]), (split.right, rows[~left])
    return sum(worth_of(search, *side, values, worth) for side in sides)


@pytest.mark.parametrize(("worth", "width"), [(best_action, 3), (explained, 1)])
@pytest.mark.parametrize("seed", range(4))
def test_the_search_is_exact_to_depth_two(worth, width, seed):
    random, kinds = np.random.default_rng(seed), np.array([False, True, False])
    bins = random.integers(4, size=(80, 3))
    values = np.hstack([random.normal(size=(80, width)), np.ones((80, 1))])
    search = Search(bins, kinds, values, worth, 6)
    found = [worth_of(search, search.best(n), np.arange(80), values, worth) for n in (1, 2, 3)]
    assert found[:2] == pytest.approx(
        [brute_force(bins, kinds, values, worth, 6, n) for n in (1, 2)]
    )
    assert found[2] >= found[1]


def test_the_search_finds_what_no_single_split_shows():
    bins = np.array(list(product(range(2), repeat=3)) * 5)
    gain = np.where(bins[:, 1] == bins[:, 2], 1, -1) + 0.1 * (2 * bins[:, 0] - 1)  # 0 is a lure
    values = np.stack([0 * gain, gain, np.ones(40)], 1)
    tree = Search(bins, np.zeros(3, bool), values, best_action, 1).best(2)
    assert {split.column for split in tree.all()} == {1, 2}


def test_cuts_are_short_and_part_the_rows_as_printed():
    raw = np.random.default_rng(0).gamma(2, 30, 500).round(1).astype(np.float32)
    cuts = Cuts.of_number((raw - np.float32(61.3)) / np.float32(41.7), 61.3, 41.7)
    for each in (cuts, cuts.around([7])):
        assert (each.shown == each.shown.round(2)).all()
        assert (each.bins() == np.searchsorted(each.shown.astype(np.float32), raw)).all()
