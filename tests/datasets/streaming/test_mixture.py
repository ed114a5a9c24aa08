"""Several logs as one dataset, and weighted rows."""

import numpy as np
import pytest

from offbeat.datasets.logs import Log
from offbeat.datasets.offline_data import OfflineData
from offbeat.errors import InputError
from offbeat.prelearners import OfflinePreLearner
from tests.datasets.episode_logs import flat, loaded, make_episodes, write_rows
from tests.support import write_log


def log_of(tmp_path, rows, first=0, **columns):
    """Two-step episodes, with observations counted from `first`. `columns` repeat their values."""
    made = [
        row | {"obs": row["obs"] + first} | {name: v[n % len(v)] for name, v in columns.items()}
        for n, row in enumerate(
            flat(make_episodes([2] * (rows // 2), ["terminated"] * (rows // 2)))
        )
    ]
    return write_rows(tmp_path, made)


def window(data, **arguments):
    return data.sample(1, prelearner=OfflinePreLearner(data.spec, [], **arguments))[0].load(0, 0)


def test_an_unweighted_log_has_no_weight_column(tmp_path):
    assert "weight" not in window(OfflineData(log_of(tmp_path, 4)))


def test_a_weight_column_is_scaled_to_average_one_and_always_passed_on(tmp_path):
    columns = window(OfflineData(log_of(tmp_path, 4, weight=[0, 10, 20, 50])), columns=["obs"])
    assert columns["weight"][columns["obs"][:, 0].argsort()].tolist() == [0, 0.5, 1, 2.5]


@pytest.mark.parametrize("holdout", [0, 0.3])
def test_each_logs_weights_add_up_to_its_share(tmp_path, holdout):
    small, large = log_of(tmp_path, 40, weight=[1, 4]), log_of(tmp_path, 200, first=1000)
    columns = window(OfflineData([Log(small, 3), large], holdout=holdout))
    weight, in_small = columns["weight"], columns["obs"][:, 0] < 1000
    assert weight.mean() == pytest.approx(1)
    assert weight[in_small].sum() / weight.sum() == pytest.approx(0.75)
    assert weight[in_small].max() / weight[in_small].min() == pytest.approx(4)
    assert len(set(weight[~in_small])) == 1


def test_a_mixture_adds_up_its_logs(tmp_path):
    first = log_of(tmp_path, 2, reward=[1.0], action=[-3.0, 1.0])
    second = log_of(tmp_path, 6, first=2, reward=[3.0], action=[0.0, 5.0])
    data = OfflineData([Log(first), Log(second)])
    assert (data.accounting.rows, data.accounting.episodes, data.return_mean) == (8, 4, 5)
    assert data.spec.statistics.obs.mean + data.spec.statistics.obs.variance == (3.5, 5.25)
    assert data.spec.actions.low + data.spec.actions.high == (-3, 5)
    assert data.digest != OfflineData([Log(first, 2), Log(second)]).digest


def test_each_log_has_options_of_its_own(tmp_path):
    path = write_rows(tmp_path, flat(make_episodes([3])))
    data = OfflineData([Log(path), Log(path, episode_end="truncated")], episode_end="terminated")
    assert [manifest.accounting.transitions for manifest in data.manifests] == [3, 2]


@pytest.mark.parametrize(
    ("first", "second", "labels"),
    [(["up", "down"], ["left", "up"], ("down", "left", "up")), ([7, 2], [5, 9], (2, 5, 7, 9))],
)
def test_action_labels_are_joined(tmp_path, first, second, labels):
    logs = [Log(log_of(tmp_path, 2, action=first)), Log(log_of(tmp_path, 2, 2, action=second))]
    data = OfflineData(logs)
    assert data.spec.actions.labels == labels
    assert [labels[t["action"]] for t in loaded(data)] == first + second


def test_categories_are_joined(tmp_path):
    skies = [["sun", "rain", "sun"], ["fog", "sun", "hail"]]
    logs = [
        Log(
            write_log(tmp_path / f"{n}.parquet", obs_n=[n, n + 1, 9], obs_sky=sky, action=[0, 1, 0])
        )
        for n, sky in zip((0, 2), skies, strict=True)
    ]
    data = OfflineData(logs)
    words, columns = data.spec.observations.vocabularies[1], window(data)
    order = columns["obs"][:, 0].argsort()
    assert words == ("fog", "hail", "rain", "sun")
    assert [words[int(c)] for c in columns["obs"][order, 1]] == ["sun", "rain", "fog", "sun"]
    assert [words[int(c)] for c in columns["next_obs"][order, 1]] == ["rain", "sun", "sun", "hail"]


def test_a_log_without_propensities_gets_nan_beside_one_with_them(tmp_path):
    logs = [Log(log_of(tmp_path, 2, propensity=[0.5])), Log(log_of(tmp_path, 2, first=2))]
    columns = window(OfflineData(logs))
    found = np.exp(columns["log_propensity"][columns["obs"][:, 0].argsort()])
    np.testing.assert_allclose(found, [0.5, 0.5, np.nan, np.nan])


@pytest.mark.parametrize(
    ("columns", "cause"),
    [
        ({"obs": [[1.0, 2.0]], "action": [1]}, "observations differ"),
        ({"action": [0.5]}, "actions differ"),
        ({"action": ["up"]}, "text"),
    ],
)
def test_logs_that_do_not_fit_together_are_refused(tmp_path, columns, cause):
    logs = [Log(log_of(tmp_path, 2, action=[0, 1])), Log(log_of(tmp_path, 2, **columns))]
    with pytest.raises(InputError, match=f"cannot be mixed: .*{cause}"):
        OfflineData(logs)
