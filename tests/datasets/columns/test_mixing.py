"""Actions that are a choice with amounts."""

import re
import shlex

import numpy as np
import pandas as pd
import pytest

from offbeat import Log, OfflineData
from offbeat.core.spaces import Continuous, Discrete, Mixed, MultiDiscrete
from offbeat.datasets.prepare import preparation
from offbeat.errors import InputError
from tests.datasets.logs import inspected, run
from tests.datasets.offer_logs import columns_of


def doses(labels=("none", "b", "a"), count=90, seed=0):
    """Each label has amounts of its own."""
    rng = np.random.default_rng(seed)
    codes = rng.integers(len(labels), size=count)
    drug, dose = [labels[code] for code in codes], codes + rng.integers(1, 64, count) / 64
    return pd.DataFrame({"obs": np.arange(count) / 2, "drug": drug, "dose": dose, "reward": 1.0})


def opened(source, **options):
    return OfflineData(source, **{"one_step": True, "columns": {"action": "drug,dose"}} | options)


def assert_holds(data, frame):
    space, action = data.spec.actions, columns_of(data)["action"]
    [choice] = space.choices
    assert action.dtype == np.float32 and action[:, 1].tolist() == frame["dose"].tolist()
    assert [choice.labels[int(code)] for code in action[:, 0]] == frame["drug"].tolist()
    assert (space.low[0], space.high[0]) == (0, len(choice.labels) - 1)
    for code, label in enumerate(choice.labels):
        own = frame["dose"][frame["drug"] == label]
        assert (choice.low[code], choice.high[code]) == ((code, own.min()), (code, own.max()))


@pytest.mark.parametrize("labels", [("none", "b", "a"), (5, -1, 2**30 + 1), (True, False)])
def test_text_integers_and_truths_beside_floats_are_choices(tmp_path, monkeypatch, labels):
    monkeypatch.setattr(preparation, "SHARD_BYTES", 1500)
    frame = doses(labels)
    frame.to_csv(tmp_path / "log.csv", index=False)
    for source in (frame, tmp_path / "log.csv", tmp_path / "log.csv"):  # the last from the cache
        data = opened(source)
        assert_holds(data, frame)
        assert repr(data.spec.actions.choices[0].labels) == repr(tuple(sorted(labels)))
        assert [field.name for field in data.spec.action_fields] == ["drug", "dose"]
        assert not data.warnings


def test_what_stays_continuous(tmp_path):
    few = doses((0, 1, 2))
    for data in (
        opened(few, action_space="continuous"),
        opened(few, rules=1),
        opened(doses(range(11))),
    ):
        assert type(data.spec.actions) is Continuous and not data.spec.action_fields
    few.to_csv(tmp_path / "log.csv", index=False)
    shown = run("inspect", tmp_path / "log.csv", "--one-step", "--column", "action=drug,dose")
    assert "drug (0, 1, 2), with dose" in shown and "--action-space continuous" in shown
    with pytest.raises(InputError, match="--action-space continuous too"):
        opened(few, normalized_actions=True)


def test_categorical_names_the_choices():
    floats = doses((0.0, 1.0, 2.0))
    assert "--categorical drug" in opened(floats).warnings[0]
    assert_holds(opened(floats, categorical="drug"), floats)
    whole = doses((0, 1, 2)).assign(dose=lambda frame: (frame["dose"] * 2).astype(int))
    assert isinstance(opened(whole).spec.actions, MultiDiscrete)
    assert_holds(data := opened(whole, categorical="drug"), whole)
    assert not data.warnings
    alone = opened(doses((0.5, 2.5)), categorical="drug", columns={"action": "drug"})
    assert alone.spec.actions == Discrete((0.5, 2.5))


@pytest.mark.parametrize("labels", [("none", "b"), (0, 1)])
def test_an_amount_that_a_label_never_has_gets_a_fix_that_works(tmp_path, labels):
    frame, path = doses(labels), tmp_path / "log.csv"
    frame.assign(dose=frame["dose"].where(frame["drug"] != labels[0])).to_csv(path, index=False)
    with pytest.raises(InputError, match=f"always empty where drug is {labels[0]}") as caught:
        opened(path)
    flag = shlex.split(re.search(r'--derive ".*coalesce.*"', str(caught.value))[0])
    facts = inspected(path, "--one-step", "--column", "action=drug,dose", *flag)
    assert facts["actions"]["choices"][0]["high"][labels[0] == "none"][1] == 0


def test_a_spike_does_not_widen_a_labels_range():
    frame = doses((1, 2, 9999))
    frame.loc[5, "dose"] = 1e6
    space = opened(frame).spec.actions
    assert space.choices[0].labels == (1, 2, 9999)
    assert np.max(space.choices[0].high) == space.high[1] < 3


def test_a_holdout_keeps_room_for_every_label():
    frame = doses().assign(time=range(90))
    frame.loc[89, ["drug", "dose"]] = "z", 9.0
    space = opened(frame, holdout_after=80).spec.actions
    assert space.high[0] == 3 and np.max(space.choices[0].high, axis=0)[1] == space.high[1] < 3


def test_a_mixture_has_the_labels_and_ranges_of_all():
    first, other = doses(), doses(("b", "aa"), seed=1).assign(obs=lambda frame: frame["obs"] + 99)
    data = opened([Log(first), Log(other)])
    assert isinstance(data.spec.actions, Mixed)
    assert_holds(data, pd.concat([first, other]))
    with pytest.raises(InputError, match="--categorical NAME"):
        opened([Log(doses((0, 1))), Log(doses((0.0, 1.0)))])


def test_a_dict_action_keeps_its_names_and_shapes():
    rng = np.random.default_rng(0)
    actions = [{"arms": rng.random((2, 3)).tolist(), "grip": [at % 2]} for at in range(9)]
    frame = pd.DataFrame({"obs": np.arange(9.0), "action": actions})
    spec = OfflineData(frame, one_step=True).spec
    assert [(f.keys, f.shape) for f in spec.action_fields] == [
        (("arms",), (2, 3)),
        (("grip",), (1,)),
    ]
    assert [choice.entry for choice in spec.actions.choices] == [6]
    assert not OfflineData(frame, one_step=True, rules=1).spec.action_fields
