import shutil

import h5py
import numpy as np
import pytest

from offbeat.errors import InputError
from tests.datasets.readers.binary_files import (
    FIXTURES,
    declared,
    format_of,
    read,
    shrink,
    tables,
    true_steps,
)


def write(path, arrays, **options):
    with h5py.File(path, "w", **options) as root:
        root.update(arrays)
    return path


@pytest.mark.parametrize("userblock_size", [0, 512])
def test_d4rl(tmp_path, monkeypatch, userblock_size):
    arrays = {
        "observations": [[0.0, 1.0], [2.0, 3.0]],
        "actions": [[0.5], [1.5]],
        "rewards": [[1.0], [2.0]],
        "terminals": [False, False],
        "timeouts": [False, True],
        "mode": ["walk", "run"],
        "infos/qpos": np.zeros((2, 3)),
        "metadata/policy/fc0/weight": np.zeros((9, 9)),
    }
    path = write(tmp_path / "log.hdf5", arrays, userblock_size=userblock_size)
    shrink(monkeypatch)
    assert format_of(path) == "HDF5"
    assert len(tables(path)) == 2
    assert read(path) == {name: a for name, a in arrays.items() if "/" not in name} | {
        "rewards": [1.0, 2.0]
    }


@pytest.mark.parametrize("kind", ["external link", "soft link", "external storage", "virtual"])
def test_other_files_are_never_read(tmp_path, kind):
    other = str(write(tmp_path / "other.h5", {"data": np.zeros(2)}))
    with h5py.File(tmp_path / "log.h5", "w") as root:
        root["actions"] = np.zeros(2)
        if kind == "external link":
            root["observations"] = h5py.ExternalLink(other, "data")
        elif kind == "soft link":
            root["infos/out"] = h5py.ExternalLink(other, "/")
            root["observations/x"] = h5py.SoftLink("/infos/out/data")
        elif kind == "external storage":
            root.create_dataset("observations", (2,), "f8", external=[(other, 0, 16)])
        else:
            layout = h5py.VirtualLayout((2,), "f8")
            layout[:] = h5py.VirtualSource(other, "data", (2,))
            root.create_virtual_dataset("observations", layout)
    with pytest.raises(InputError, match=r"log\.h5: .*are not (followed|opened)"):
        read(tmp_path / "log.h5")


def test_a_group_that_holds_itself_is_refused(tmp_path):
    with h5py.File(tmp_path / "log.h5", "w") as root:
        root["observations/again"] = root.create_group("observations")
    with pytest.raises(InputError, match="nested more than 16 deep"):
        read(tmp_path / "log.h5")


def test_d3rlpy_v1_terminates_only_at_episode_ends(tmp_path, monkeypatch):
    arrays = {
        "observations": [[0.0], [1.0], [2.0], [3.0]],
        "actions": [0, 1, 0, 1],
        "rewards": [1.0, 2.0, 3.0, 4.0],
        "terminals": [1.0, 1.0, 0.0, 0.0],
        "episode_terminals": [0.0, 1.0, 0.0, 1.0],
        "discrete_action": True,
    }
    path = write(tmp_path / "log.h5", arrays)
    shrink(monkeypatch)
    assert (format_of(path), declared(path).action_space) == ("d3rlpy v1", "discrete")
    assert read(path) == {
        "obs": [[0.0], [1.0], [2.0], [3.0]],
        "action": [0, 1, 0, 1],
        "reward": [1.0, 2.0, 3.0, 4.0],
        "terminated": [False, True, False, False],
        "truncated": [False, False, False, True],
    }


@pytest.mark.parametrize("small_tables", [False, True])
def test_d3rlpy_v2(monkeypatch, small_tables):
    if small_tables:
        shrink(monkeypatch)
    truth = true_steps("cartpole")
    del truth["next_obs"]
    assert format_of(FIXTURES / "d3rlpy/cartpole.h5") == "d3rlpy v2"
    assert read(FIXTURES / "d3rlpy/cartpole.h5") == truth | {
        "action": [[action] for action in truth["action"]],
        "episode": ["cartpole.h5#0"] * 8 + ["cartpole.h5#1"] * 11,
    }


def test_d3rlpy_v2_tuple_observations():
    expected = [obs["pair"] for obs in true_steps("nested")["obs"]]
    assert read(FIXTURES / "d3rlpy/nested.h5")["obs"] == expected


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("num_episodes", 1, "does not hold the 1 episodes"),
        ("num_episodes", 3, "observations_2"),
    ],
)
def test_d3rlpy_v2_that_contradicts_itself(tmp_path, name, value, message):
    path = shutil.copyfile(FIXTURES / "d3rlpy/cartpole.h5", tmp_path / "log.h5")
    with h5py.File(path, "a") as root:
        del root[name]
        root[name] = value
    with pytest.raises(InputError, match=f"^log.h5: .*{message}"):
        read(path)
