import json
import shutil

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.fs as pafs
import pytest

from offbeat.datasets.readers import READERS, reader_for
from offbeat.datasets.readers.base import Declared, SourceFile
from offbeat.datasets.readers.dialects.minari import local_dataset
from offbeat.errors import InputError
from tests.datasets.readers.binary_files import (
    FIXTURES,
    declared,
    format_of,
    listed,
    read,
    shrink,
    true_steps,
)

MINARI = FIXTURES / "minari"


def data_files(folder):
    files = listed(folder)
    sidecars = {file.path for reader in READERS for file in reader.sidecars(files)}
    return [folder / file.path for file in files if file.path not in sidecars]


@pytest.mark.parametrize("small_tables", [False, True])
@pytest.mark.parametrize(
    "dataset", ["cartpole/arrow-v0", "pendulum/parquet-v0", "nested/arrow-v0", "nested/hdf5-v0"]
)
def test_every_storage_gives_the_recorded_steps(monkeypatch, dataset, small_tables):
    if small_tables:
        shrink(monkeypatch)
    columns = read(*data_files(MINARI / dataset))
    del columns["episode"]
    assert columns == true_steps(dataset.split("/")[0])


def test_only_data_files_remain_of_a_namespace():
    formats = [format_of(path) for path in data_files(MINARI / "nested")]
    assert formats == ["Minari Arrow", "Minari Arrow", "Minari HDF5"]


def test_the_time_limit_and_action_space_are_declared():
    cartpole, pendulum = (data_files(MINARI / name)[0] for name in ("cartpole", "pendulum"))
    assert declared(cartpole) == Declared({}, 11, "discrete", layout="Minari")
    assert declared(pendulum) == Declared({}, 3, "continuous", ((-2.0,), (2.0,)), "Minari")


def test_an_older_file_with_raw_frames_and_metadata_in_attributes(tmp_path):
    with h5py.File(tmp_path / "main_data.hdf5", "w") as root:
        root.attrs["env_spec"] = json.dumps({"entry_point": "absent:Env", "max_episode_steps": 5})
        space = {"type": "Box", "dtype": "uint8", "shape": [32, 32]}
        root.attrs["observation_space"] = json.dumps(space)
        for number in (10, 2):
            root.create_group(f"episode_{number}").update(
                observations=np.full((2, 32, 32), number, np.uint8),
                actions=[0],
                rewards=[[1.0]],
                terminations=[[True]],
                truncations=[[False]],
            )
    columns = read(tmp_path / "main_data.hdf5")
    assert columns["episode"] == ["main_data.hdf5#2", "main_data.hdf5#10"]
    assert (columns["obs"][0], columns["reward"]) == ([[2] * 32] * 32, [1.0, 1.0])
    assert declared(tmp_path / "main_data.hdf5").time_limit == 5


def test_an_episode_in_several_batches_loses_only_its_padding(tmp_path, monkeypatch):
    path = data_files(shutil.copytree(MINARI / "cartpole", tmp_path / "copy"))[0]
    whole = read(path)
    table = pa.ipc.open_file(path.read_bytes()).read_all()
    with pa.ipc.new_file(str(path), table.schema) as writer:
        writer.write_table(table, max_chunksize=4)
    shrink(monkeypatch, table_bytes=1000)
    assert read(path) == whole


@pytest.mark.parametrize("dataset", ["arrow-v0", "hdf5-v0"])
def test_frames_need_sound_metadata(tmp_path, dataset):
    folder = shutil.copytree(MINARI / "nested" / dataset, tmp_path / "copy")
    path, metadata = data_files(folder)[0], folder / "data/metadata.json"
    metadata.write_text(metadata.read_text().replace("[32, 32]", "[32, 64]"))
    with pytest.raises(InputError, match=r"a frame is 32x32, not \(32, 64\)"):
        read(path)
    metadata.write_text("{")
    with pytest.raises(InputError, match=r"metadata\.json is damaged"):
        read(path)
    metadata.unlink()
    with pytest.raises(InputError, match=r"needs the dataset's metadata\.json"):
        read(path)


def test_local_ids(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(MINARI))
    assert local_dataset("cartpole/arrow-v0") == MINARI / "cartpole/arrow-v0"
    assert local_dataset("cartpole/arrow-v1") is None
    assert local_dataset("../minari/cartpole/arrow-v0") is None
    monkeypatch.delenv("MINARI_DATASETS_PATH")
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / ".minari/datasets/mine-v2/data").mkdir(parents=True)
    assert local_dataset("mine-v2") == tmp_path / ".minari/datasets/mine-v2"


@pytest.mark.parametrize("path", ["main_data.hdf5", "0/part-0.arrow"])
def test_data_and_metadata_come_through_the_filesystem(path):
    folder = MINARI / "nested" / ("hdf5-v0" if path.endswith("hdf5") else "arrow-v0") / "data"
    filesystem = pafs.SubTreeFileSystem(str(folder), pafs.LocalFileSystem())
    file = SourceFile(filesystem, path, f"s3://bucket/{path}", (folder / path).stat().st_size, 0)
    reader = reader_for(file)
    table = next(reader.read(reader.parts(file)[0]))
    assert table["obs"][0].as_py() == true_steps("nested")["obs"][0]
