from fractions import Fraction

import numpy as np
import pytest

from offbeat.datasets.readers.binary import npz
from offbeat.errors import InputError
from tests.datasets.readers.binary_files import format_of, read, shrink, tables


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize("order", "CF")
def test_members_are_read_in_runs_of_rows(tmp_path, monkeypatch, save, order):
    path = tmp_path / "log.npz"
    obs = np.array(np.arange(10).reshape(5, 2), order=order)
    save(path, obs=obs, acts=["a", "b", "c"], dones=[0, 1, 1], infos=[{}] * 3, config={"a": 1})
    shrink(monkeypatch)
    assert format_of(path) == "NPZ"
    assert len(tables(path)) == 3
    assert read(path) == {
        "obs": [[0, 1], [2, 3], [4, 5], [6, 7], [8, 9]],
        "acts": ["a", "b", None, "c", None],
        "dones": [0, 1, None, 1, None],
        "episode": ["log.npz#0"] * 3 + ["log.npz#1"] * 2,
    }
    assert tables(path, ["acts"])[0].column_names == ["acts", "episode"]


def test_pickled_steps_are_refused(tmp_path):
    np.savez(tmp_path / "log.npz", obs=[Fraction(1, 2)], acts=[0])
    with pytest.raises(InputError, match=r"log\.npz: .*'obs' holds pickled .*fractions.Fraction"):
        read(tmp_path / "log.npz")


def test_a_changed_value_fails_the_checksum(tmp_path):
    path = tmp_path / "log.npz"
    np.savez(path, acts=np.append(np.zeros(5000, np.uint8), list(b"mark")).astype(np.uint8))
    path.write_bytes(path.read_bytes().replace(b"mark", b"dark"))
    with pytest.raises(InputError, match=r"log\.npz: .*CRC"):
        read(path)


def test_a_large_column_major_array_is_refused(tmp_path, monkeypatch):
    np.savez(tmp_path / "log.npz", obs=np.zeros((3, 2), order="F"))
    monkeypatch.setattr(npz, "COLUMN_MAJOR_BYTES", 47)
    with pytest.raises(InputError, match="Fortran order"):
        read(tmp_path / "log.npz")
