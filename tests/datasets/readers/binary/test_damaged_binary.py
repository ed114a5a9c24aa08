import shutil
import subprocess
import sys

import h5py
import numpy as np
import pyarrow as pa
import pytest

from offbeat.errors import InputError
from tests.datasets.readers.binary_files import FIXTURES, read

FILES = [
    "log.npz",
    "log.arrow",
    "log.arrows",
    "d4rl.h5",
    "d3rlpy/cartpole.h5",
    "minari/nested/hdf5-v0/data/main_data.hdf5",
    "minari/nested/arrow-v0/data/0/part-0.arrow",
    "minari/pendulum/parquet-v0/data/0/part-0.parquet",
    "rllib/cartpole-episodes.parquet",
    "rllib/pendulum-packed.parquet",
]


@pytest.fixture
def folder(tmp_path):
    arrays = {"observations": np.arange(99.0), "actions": np.arange(99)}
    folder = shutil.copytree(FIXTURES, tmp_path / "logs")
    np.savez_compressed(folder / "log.npz", **arrays)
    with h5py.File(folder / "d4rl.h5", "w") as root:
        root.update(arrays)
    for name, new_writer in (("log.arrow", pa.ipc.new_file), ("log.arrows", pa.ipc.new_stream)):
        with new_writer(str(folder / name), pa.table(arrays).schema) as writer:
            writer.write_table(pa.table(arrays))
    return folder


@pytest.mark.parametrize("name", FILES)
def test_a_truncated_or_overwritten_file_is_named(folder, name):
    path = folder / name
    data = path.read_bytes()
    cut = [data[:size] for size in (60, len(data) // 2, len(data) - 1)]
    noise = np.random.default_rng(0).bytes(len(data) - 68)
    for damaged in [*cut, data[:60] + noise + data[-8:]]:
        path.write_bytes(damaged)
        with pytest.raises(InputError, match=f"^{path.name}: cannot be read as"):
            read(path)


def test_importing_the_readers_loads_no_heavy_library():
    code = "import sys, offbeat.datasets.readers; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], cwd=FIXTURES.parent.parent)
    assert not {"h5py", "msgpack", "PIL", "ray", "torch"} & set(loaded.decode().split())
