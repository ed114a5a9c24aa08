"""Logs given as Python objects and as Minari ids, and logs that move."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import offbeat
from offbeat.datasets.readers import base as decoding
from tests.datasets.logs import prepared, refusal, transitions
from tests.datasets.readers.binary_files import FIXTURES

ARRAYS = {
    "episode": np.array([0, 0, 0, 1, 1]),
    "obs": np.arange(20.0).reshape(5, 2, 2),
    "action": np.array(["up", "down", "up", "up", "down"]),
    "reward": np.arange(5.0),
    "done": np.array([0, 0, 1, 0, 1], bool),
}
EXPECTED = [
    ([0, 1, 2, 3], "up", 0, [4, 5, 6, 7], False),
    ([4, 5, 6, 7], "down", 1, [8, 9, 10, 11], False),
    ([8, 9, 10, 11], "up", 2, None, True),
    ([12, 13, 14, 15], "up", 3, [16, 17, 18, 19], False),
    ([16, 17, 18, 19], "down", 4, None, True),
]


def frame():
    return pd.DataFrame(ARRAYS | {"obs": list(ARRAYS["obs"])})


def table():
    return pa.table({name: values.tolist() for name, values in ARRAYS.items()})


SOURCES = {
    "arrays": lambda: ARRAYS,
    "table": table,
    "batch": lambda: table().to_batches()[0],
    "frame": frame,
    "indexed frame": lambda: frame().astype({"action": "category"}).set_index("episode"),
}


@pytest.mark.parametrize("table_bytes", [1, decoding.TABLE_BYTES])
@pytest.mark.parametrize("kind", SOURCES)
def test_in_memory(tmp_path, monkeypatch, kind, table_bytes):
    monkeypatch.setattr(decoding, "TABLE_BYTES", table_bytes)
    store = prepared(SOURCES[kind]())
    assert transitions(store) == EXPECTED
    assert store.manifest.observations.shape == (2, 2)
    assert "episode" in store.manifest.columns
    assert prepared(SOURCES[kind]()).place.path == store.place.path
    assert list((tmp_path / "cache").iterdir()) == [Path(store.place.path)]


def test_changed_content_is_noticed():
    means = [
        prepared(ARRAYS | {"reward": np.full(5, reward)}).manifest.profile.returns.mean
        for reward in (1.0, 2.0)
    ]
    assert means == [(2.5,), (5.0,)]


def test_a_bad_cell_in_memory_is_named(monkeypatch):
    monkeypatch.setattr(decoding, "TABLE_BYTES", 1)
    message = refusal(frame().assign(reward=[1, 2, 3, "oops", 5]))
    assert "<DataFrame in memory>, row 3, column reward: 'oops' is not a number" in message


def test_unusable_objects():
    assert "not int" in refusal(5)
    assert "at least one path" in refusal([])
    assert "zero rows" in refusal(frame()[:0])
    assert "several columns are named obs" in refusal(frame().rename(columns={"done": "obs"}))


@pytest.mark.slow
def test_a_ray_dataset_keeps_its_order(ray_running):
    import ray.data

    def steps(batch):
        number = batch["id"]
        return {"obs": np.stack([number, -number], 1)[:, None] * 1.0, "action": number % 2}

    dataset = ray.data.range(60, override_num_blocks=6).map_batches(steps)
    before = dataset.context.execution_options.preserve_order
    store = prepared(dataset)
    assert transitions(store) == [([n, -n], n % 2, 0, [n + 1, -n - 1], False) for n in range(59)]
    assert store.manifest.observations.shape == (1, 2)
    assert dataset.context.execution_options.preserve_order == before


def test_logs_mix_from_the_top_level_package():
    data = offbeat.OfflineData([offbeat.Log(table(), 3), offbeat.Log(frame(), one_step=True)])
    assert (data.accounting.rows, data.accounting.episodes) == (10, 7)


def test_a_minari_id(monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(FIXTURES / "minari"))
    manifest = prepared("cartpole/arrow-v0").manifest
    assert manifest.sources == (str(FIXTURES / "minari/cartpole/arrow-v0"),)
    assert (manifest.accounting.episodes, manifest.accounting.transitions) == (2, 19)


@pytest.mark.parametrize(
    "name", ["d3rlpy/cartpole.h5", "minari/cartpole/arrow-v0", "minari/nested/hdf5-v0"]
)
def test_the_digest_does_not_depend_on_where_the_log_is(tmp_path, monkeypatch, name):
    copy = shutil.copytree if (FIXTURES / name).is_dir() else shutil.copy
    copy(FIXTURES / name, tmp_path / "moved")
    monkeypatch.chdir(tmp_path)
    moved = prepared("./moved").manifest
    assert moved.digest == prepared(FIXTURES / name).manifest.digest
    assert moved.sources == (str(tmp_path / "moved"),)


def test_files_with_the_same_name_keep_their_episodes_apart(tmp_path):
    for folder in ("monday", "tuesday"):
        (tmp_path / folder).mkdir()
        shutil.copy(FIXTURES / "d3rlpy/cartpole.h5", tmp_path / folder)
    manifest = prepared([tmp_path / "monday", tmp_path / "tuesday"]).manifest
    assert manifest.accounting.episodes == 4
    assert not any("used again" in warning for warning in manifest.warnings)
