"""What Minari, d3rlpy and RLlib share: stated spaces, and arrays for each episode."""

import json
import shutil

import h5py
import msgpack
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.datasets.logs import prepared, refusal, transitions, write_parquet
from tests.datasets.readers.binary_files import FIXTURES, shrink

DISCRETE = {"type": "Discrete", "dtype": "int64", "start": 0, "n": 16}
BOX = {"type": "Box", "dtype": "float32", "shape": [1], "low": [-9], "high": [9]}


def episode(number, steps=4):
    return {
        "observations": np.arange(steps + 1) + 5 * number,
        "actions": np.arange(steps) % 2,
        "rewards": np.ones(steps),
        "terminations": np.arange(steps) == steps - 1,
        "truncations": np.zeros(steps, bool),
    }


def minari(folder, episodes, space=DISCRETE):
    folder.mkdir(exist_ok=True)
    (folder / "metadata.json").write_text(json.dumps({"observation_space": json.dumps(space)}))
    with h5py.File(folder / "main_data.hdf5", "w") as root:
        for number, arrays in episodes.items():
            root.update({f"episode_{number}/{name}": array for name, array in arrays.items()})
    return folder


def categories(store):
    return {field.name: field.categories for field in store.manifest.observations.fields}


def test_a_discrete_observation_is_a_category(tmp_path):
    folder = minari(tmp_path / "log", {0: episode(0)})
    assert categories(prepared(folder)) == {"obs": tuple("01234")}
    assert categories(prepared(folder, rules=1)) == {"obs": None}
    assert categories(prepared(minari(folder, {0: episode(0)}, DISCRETE | {"n": 10**6}))) == {
        "obs": None
    }


def test_so_is_a_discrete_part_of_one(tmp_path):
    arrays = episode(0)
    values = arrays.pop("observations")
    arrays |= {"observations/count": values, "observations/pair/_index_0": values % 2}
    members = {"count": BOX, "pair": {"type": "Tuple", "subspaces": [DISCRETE]}}
    store = prepared(minari(tmp_path / "log", {0: arrays}, {"type": "Dict", "subspaces": members}))
    assert categories(store) == {"obs.count": None, "obs.pair.0": ("0", "1")}


@pytest.mark.parametrize("is_flattened", [False, True])
def test_rllib_states_its_discrete_observations(tmp_path, is_flattened):
    item = pq.read_table(FIXTURES / "rllib/cartpole-episodes.parquet")["item"][0].as_py()
    state = msgpack.unpackb(item)
    members = {"cell": {"space": "discrete", "n": 2, "start": 0}}
    state["_observation_space"] = {"space": "dict", "spaces": members}
    if not is_flattened:
        state["observations"]["data"] = [{"cell": step % 2} for step in range(7)]
    path = write_parquet(tmp_path / "log", {"item": [msgpack.packb(state)]})
    assert categories(prepared(path)) == (
        {"obs": None} if is_flattened else {"obs.cell": ("0", "1")}
    )


@pytest.mark.parametrize(
    "space", [{"type": "MultiBinary", "n": [2, 2]}, {"type": "MultiDiscrete", "nvec": [[2, 2]] * 2}]
)
def test_arrow_storage_keeps_a_shape_that_the_space_only_implies(tmp_path, space):
    columns = episode(0) | {"observations": pa.array([[0, 1, 1, 0]] * 4, pa.list_(pa.int8(), 4))}
    write_parquet(tmp_path / "0/part-0.parquet", columns)
    (tmp_path / "metadata.json").write_text(json.dumps({"observation_space": space}))
    for rules, shape in ((2, (2, 2)), (1, (4,))):
        [field] = prepared(tmp_path / "0/part-0.parquet", rules=rules).manifest.observations.fields
        assert field.shape == shape


@pytest.mark.parametrize(
    ("name", "kept", "needs"),
    [
        ("observations", [0, 1, 2, 3], "5 observations and has 4"),
        ("observations", [], "5 observations and has 0"),
        ("actions", [0, 1], "4 actions and has 2"),
        ("rewards", [0, 1, 2, 3, 3], "4 rewards and has 5"),
        ("terminations", [2, 3], "4 values of terminated and has 2"),
    ],
)
def test_only_a_faulty_minari_episode_is_left_out(tmp_path, monkeypatch, name, kept, needs):
    shrink(monkeypatch, table_bytes=200, part_bytes=1000)
    sound = {0: episode(0), 2: episode(2)}
    faulty = episode(1) | {name: episode(1)[name][kept]}
    folder = minari(tmp_path / "log", sound | {1: faulty})
    assert f"episode 1 has 4 steps, so it needs {needs}" in refusal(folder)
    store = prepared(folder, on_bad_rows="drop-episode")
    assert (store.manifest.accounting.rows, store.manifest.accounting.episodes) == (12, 2)
    assert [(action, reward, ends) for _, action, reward, _, ends in transitions(store)] == [
        (step % 2, 1, step == 3) for step in range(4)
    ] * 2


def test_only_a_faulty_d3rlpy_episode_is_left_out(tmp_path):
    path = shutil.copyfile(FIXTURES / "d3rlpy/cartpole.h5", tmp_path / "log.h5")
    with h5py.File(path, "a") as root:
        del root["rewards_1"]
        root["rewards_1"] = np.ones((2, 1))
    assert "episode 1 has 11 steps, so it needs 11 rewards and has 2" in refusal(path)
    counts = prepared(path, on_bad_rows="drop-episode").manifest.accounting
    assert (counts.rows, counts.episodes, counts.transitions) == (19, 1, 8)


def test_a_faulty_chunk_leaves_out_its_whole_rllib_episode(tmp_path):
    items = pq.read_table(FIXTURES / "rllib/cartpole-episodes.parquet")["item"].to_pylist()
    state = msgpack.unpackb(items[0])
    state["observations"]["data"].pop()
    path = write_parquet(tmp_path / "log", {"item": [msgpack.packb(state), *items[1:]]})
    counts = prepared(path, on_bad_rows="drop-episode").manifest.accounting
    assert (counts.rows, counts.episodes, counts.transitions) == (19, 1, 11)
