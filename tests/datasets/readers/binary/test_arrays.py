import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from offbeat.datasets.readers.binary.arrays import tables_from_arrays
from offbeat.errors import InputError
from tests.datasets.readers.binary_files import shrink

ACTIONS = np.array([5, 6, 7])


def rows(arrays, **options):
    return pa.concat_tables(tables_from_arrays(arrays, "log", label="log", **options)).to_pydict()


def test_cells_keep_their_shape_and_notes_are_left_out():
    assert rows(
        {
            "obs": {"grid": np.arange(8).reshape(2, 2, 2), "name": np.array([b"a", b"b"])},
            "actions": np.array([[0.5], [1.5]], ">f2"),
            "rewards": np.array([[1.0], [np.inf]]),
            "label": pd.Series(["x", "y"], index=[7, 3]),
            "mixed": [1, "two"],
            "record": np.array([(1, 2.0), (3, 4.0)], "i4,f4"),
            "gamma": np.float64(0.99),
            "obs_mean": np.zeros(1),
            "infos": [{}, {}],
        }
    ) == {
        "obs": [{"grid": [[0, 1], [2, 3]], "name": "a"}, {"grid": [[4, 5], [6, 7]], "name": "b"}],
        "actions": [[0.5], [1.5]],
        "rewards": [1.0, np.inf],
        "label": ["x", "y"],
        "mixed": ["1", "two"],
        "record": [{"f0": 1, "f1": 2.0}, {"f0": 3, "f1": 4.0}],
    }


def test_dicts_with_different_keys_are_one_struct():
    assert rows({"obs": [{}, {1: 0.5}, None], "act": ACTIONS})["obs"] == [
        {"1": None},
        {"1": 0.5},
        None,
    ]


def test_one_more_observation_is_a_final_row():
    assert rows({"obs": np.arange(4), "u": ACTIONS, "r": ACTIONS}) == {
        "obs": [0, 1, 2, 3],
        "u": [5, 6, 7, None],
        "r": [5, 6, 7, None],
    }


def test_imitation_trajectories():
    arrays = {"obs": np.arange(5), "acts": ACTIONS, "indices": [2], "terminal": [True, False]}
    assert rows(arrays) == {
        "obs": [0, 1, 2, 3, 4],
        "acts": [5, 6, None, 7, None],
        "done": [False, True, None, False, None],
        "episode": ["log#0", "log#0", "log#0", "log#1", "log#1"],
    }


@pytest.mark.parametrize(
    "split",
    [
        {"indices": [2]},
        {"episode_ends": [2, 3]},
        {"episode_ends": [1, 2]},
        {"episode_lengths": [2, 1], "episode_returns": [0.0, 0.0]},
        {"episode_starts": [0, 2]},
    ],
)
def test_split_indices_become_episode_ids(split):
    assert rows({"act": ACTIONS, **split}) == {
        "act": [5, 6, 7],
        "episode": ["log#0", "log#0", "log#1"],
    }


@pytest.mark.parametrize(
    "column",
    [
        {"episode_starts": [True, False, True]},
        {"episode_starts": [1, 0, 1]},
        {"episode_lengths": [2, 2, 1]},
        {"indices": [0, 1, 2]},
    ],
)
def test_a_split_name_with_an_entry_a_step_is_a_plain_column(column):
    assert rows({"act": ACTIONS, **column}) == {"act": [5, 6, 7], **column}


def test_final_observations_are_placed_by_ids_or_flags():
    arrays = {"obs": np.arange(5), "act": ACTIONS}
    assert rows(arrays | {"episode_id": [8, 9, 9]})["episode_id"] == [8, 8, 9, 9, 9]
    assert rows(arrays | {"dones": [1, 0, 0]})["act"] == [5, None, 6, 7, None]


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"obs": np.arange(1)}, "act has 3, obs has 1"),
        ({"speed": np.arange(9)}, "act has 3, speed has 9"),
        ({"obs": {"a": np.arange(3), "b": np.arange(2)}}, "'obs' does not hold one entry"),
        ({"episode_lengths": [1, 1]}, "'episode_lengths' does not divide the 3 steps"),
        ({"indices": [2, 1]}, "'indices' does not divide"),
        ({"obs": np.broadcast_to(0, (3, 1001, 1000))}, "1,001,000 numbers"),
    ],
)
def test_arrays_that_do_not_line_up_are_refused(arrays, message):
    with pytest.raises(InputError, match=f"^log: .*{message}"):
        rows({"act": ACTIONS, **arrays})


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.lists(st.integers(1, 5), min_size=1, max_size=6), st.integers(1, 90), st.integers(0, 30))
def test_any_cut_gives_the_same_rows(lengths, table_bytes, cut):
    steps = sum(lengths)
    arrays = {
        "obs": np.arange(steps + len(lengths)),
        "act": np.zeros(steps, int),
        "episode_lengths": np.array(lengths),
        "terminated": np.ones(len(lengths), bool),
    }
    with pytest.MonkeyPatch.context() as monkeypatch:
        shrink(monkeypatch, table_bytes)
        halves = (range(steps)[:cut], range(steps)[cut:])
        pieces = [
            t for half in halves for t in tables_from_arrays(arrays, "log", label="log", steps=half)
        ]
    assert pa.concat_tables(pieces).to_pydict() == {
        "obs": list(range(steps + len(lengths))),
        "act": [cell for n in lengths for cell in [0] * n + [None]],
        "terminated": [cell for n in lengths for cell in [False] * (n - 1) + [True, None]],
        "episode": [f"log#{i}" for i, n in enumerate(lengths) for _ in range(n + 1)],
    }
