import gzip
import io
import json
import zlib
from datetime import datetime

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from offbeat import errors
from offbeat.datasets.readers.base import TABLE_BYTES
from offbeat.datasets.storage.sources import list_files
from offbeat.errors import InputError
from tests.datasets import containers
from tests.datasets.containers import dict_feature, tensor_feature, write_examples, write_xlsx
from tests.datasets.logs import prepared, refusal, transitions, write_parquet
from tests.datasets.readers.binary_files import declared, read, tables

EPISODES = containers.known_episodes()
FLAT, TRUTH = containers.flat(EPISODES), containers.true_transitions(EPISODES)


@pytest.mark.parametrize("name", ["{}", "Hopper-v3_0_{}", "{}_train"])
def test_npy_files_named_together_are_one_log(tmp_path, name):
    paths = [tmp_path / f"{name.format(key)}.npy" for key in FLAT]
    for path, array in zip(paths, FLAT.values(), strict=True):
        np.save(path, array)
    assert transitions(prepared(paths)) == TRUTH
    (tmp_path / "config.json").write_text("{}")
    assert list_files([str(tmp_path)]).skipped == ["config.json"]


def test_numbered_npy_files_are_episodes_or_pieces(tmp_path):
    for number, episode in enumerate(EPISODES):
        np.save(tmp_path / f"part-{number}.npy", containers.structured([episode]))
        for key, array in episode.steps().items():
            np.save(tmp_path / f"{key}{number}.npy", array)
    assert transitions(prepared(tmp_path / "part-*")) == TRUTH
    assert transitions(prepared(tmp_path / "[!p]*.npy")) == TRUTH


def test_a_matrix_needs_as_many_names_as_it_has_columns(tmp_path):
    path = containers.write_npy(containers.matrix(EPISODES), tmp_path)
    assert "its 11 columns have no names. Give them with --names" in refusal(path)
    assert "11 columns, but --names gives 2" in refusal(path, names="a,b")


@pytest.mark.parametrize(
    ("container", "member"), [("npy folder", "actions.npy"), ("zarr 2", "actions/0.0")]
)
def test_a_changed_member_is_noticed(tmp_path, container, member):
    path = containers.CONTAINERS[container](FLAT, tmp_path)
    prepared(path)
    (path / member).write_bytes((path / member).read_bytes()[:-9])
    assert "cannot be read as" in refusal(path)


def test_a_sharded_zarr_store_is_read_by_its_own_metadata(tmp_path):
    import zarr

    root = zarr.open_group(tmp_path / "log", mode="w")
    root.create_array("action", data=np.arange(9), chunks=(2,), shards=(4,))
    root.create_array("obs", shape=(9,), dtype=str)[:] = list("abcdefghi")
    with pytest.warns(UserWarning, match="Consolidated"):
        zarr.consolidate_metadata(tmp_path / "log")
    root["action"].append(np.array([9]))
    root["obs"].append(np.array(["j"]))
    assert prepared(tmp_path / "log").manifest.accounting.rows == 10


def test_a_zarr_codec_that_unpickles_is_refused(tmp_path):
    path = containers.write_zarr(FLAT, tmp_path) / "actions" / ".zarray"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"compressor": {"id": "base64"}}))
    assert "'actions' uses the codec base64, which is not allowed" in refusal(path.parents[1])
    path.write_text(path.read_text().replace("base64", "pickle"))
    assert "pickle" in refusal(path.parents[1])


@pytest.mark.parametrize(
    ("extra", "write"),
    [
        ("zarr", lambda folder: containers.write_zarr(FLAT, folder)),
        ("xlsx", lambda folder: write_xlsx(folder / "log", log=[["a"]])),
        ("tfrecord", lambda folder: containers.write_rlds(EPISODES, folder)),
    ],
)
def test_a_missing_extra_gives_its_command(tmp_path, monkeypatch, extra, write):
    path = write(tmp_path)
    monkeypatch.setattr(errors, "find_spec", lambda name: None)
    assert f"pip install '.[{extra}]'" in refusal(path)


def test_a_git_lfs_pointer_is_named(tmp_path):
    folder = containers.write_npy_folder(FLAT, tmp_path)
    pointer = folder / "rewards.npy"
    pointer.write_text("version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n")
    for path in (folder, pointer):
        assert "rewards.npy: this is a Git LFS pointer" in refusal(path)
        assert "git lfs pull" in refusal(path)


def test_a_sheet_with_titles_gaps_and_dates(tmp_path):
    day = datetime(2030, 1, 2, 3, 4)
    log = [
        ["Oven trial"],
        ["Operator", "Kim", None],
        [],
        [None, "time", "obs", "action", "reward"],
        [None, day, 1, "heat", 0.5],
        [],
        [None, day, 2.5, "rest"],
    ]
    path = write_xlsx(tmp_path / "log.xlsx", about=[["key", "value"], *[["a", 1]] * 20], log=log)
    assert read(path) == {
        "Unnamed: 0": [None, None],
        "time": [day, day],
        "obs": [1, 2.5],
        "action": ["heat", "rest"],
        "reward": [0.5, None],
    }
    passed, other = declared(path).notes
    assert passed.startswith("Passed over 2 rows") and other.startswith("The sheet about is not")


def test_like_sheets_are_joined_and_rivals_are_warned_of(tmp_path):
    rows = [["obs", "action"], [1, 0], [2, 1]]
    path = write_xlsx(tmp_path / "log.xlsx", a=rows, b=rows, c=[["state", "action"], [1, 0]])
    assert read(path)["sheet"] == list("aabb")
    rival, joined = declared(path).warnings
    assert "sheet c is not read" in rival and "--column episode=sheet" in joined


def test_a_sheet_without_a_header_takes_names(tmp_path):
    names, *rows = containers.sheet_rows(EPISODES)
    path = write_xlsx(tmp_path / "log.xlsx", log=[["Trial"], *rows])
    assert "--names" in refusal(path)
    assert transitions(prepared(path, names=names)) == TRUTH


def png(pixels):
    Image.fromarray(pixels).save(data := io.BytesIO(), "PNG")
    return data.getvalue()


def test_rlds_with_nested_and_encoded_features(tmp_path):
    frames = np.arange(24, dtype=np.uint8).reshape(2, 2, 2, 3)
    record = {
        "steps/observation/image": list(map(png, frames)),
        "steps/observation/depth": [png(np.zeros((2, 2), np.uint16))] * 2,
        "steps/observation/grid": np.arange(-4, 4),
        "steps/action/arm": [zlib.compress(np.float64([n, 0.1]).tobytes()) for n in (1, 2)],
        "steps/task": [b"lift"] * 2,
        "episode_metadata/path": [b"a"],
    }
    observation = dict_feature(image={"image": {}}, grid=tensor_feature("int32", 2, 2))
    action = dict_feature(arm=tensor_feature("float64", 2, encoding="zlib"))
    containers.write_tfds(tmp_path, [record], observation=observation, action=action)
    [path] = tmp_path.glob("*.tfrecord*")
    grids = np.arange(-4, 4).reshape(2, 2, 2).tolist()
    assert read(path) == {
        "observation": [{"grid": grids[n], "image": frames[n].tolist()} for n in (0, 1)],
        "action": [{"arm": [1, 0.1]}, {"arm": [2, 0.1]}],
        "task": ["lift"] * 2,
        "episode": [f"{path.name}#0"] * 2,
    }
    assert "Left out steps/observation/depth." in declared(path).warnings[0]
    assert "episode_metadata/path" in declared(path).notes[0]


def test_rlds_gzipped_and_without_its_features(tmp_path):
    [path] = containers.write_rlds(EPISODES, tmp_path).glob("*.tfrecord*")
    (tmp_path / "features.json").unlink()
    path.write_bytes(gzip.compress(path.read_bytes()))
    assert transitions(prepared(path)) == TRUTH


def test_an_absent_feature_is_an_empty_cell(tmp_path):
    path = write_examples(tmp_path / "log", [{"obs": [1.0, 2.0], "action": 1}, {"obs": [3.0]}])
    assert read(path) == {"action": [1, None], "obs": [[1, 2], [3]]}


def test_a_damaged_record_is_named(tmp_path):
    path = write_examples(tmp_path / "log", [{"obs": 1.0, "action": [b"mark"]}] * 2)
    data = path.read_bytes()
    for damaged, cause in (
        (data[:-1], "1 is cut short"),
        (data.replace(b"mark", b"dark"), "0 fails"),
    ):
        path.write_bytes(damaged)
        with pytest.raises(InputError, match=f"^log: cannot be read as TFRecord: record {cause}"):
            read(path)


@pytest.mark.parametrize("file", ["episode_000000", "file-000"])
def test_a_lerobot_root_holds_steps_only_in_data(tmp_path, file):
    columns = {"observation.state": [0.0, 1.0, 2.0], "action": [0.5, 0.1, 0.2]}
    write_parquet(tmp_path / f"data/chunk-000/{file}.parquet", columns)
    write_parquet(tmp_path / "meta/episodes/chunk-000/file-000.parquet", {"length": [3]})
    features = {"observation.images.top": {"dtype": "video"}}
    (tmp_path / "meta/info.json").write_text(json.dumps({"features": features}))
    for name in ("videos/top.mp4", "images/0.png"):
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).write_bytes(b"\0")
    manifest = prepared(tmp_path).manifest
    assert (manifest.files, manifest.accounting.rows) == (1, 3)
    assert (
        "Video is not read, so a policy will not see observation.images.top." in manifest.warnings
    )
    assert "Passed over" not in str(manifest.warnings)


@pytest.mark.parametrize("is_nested", [False, True])
def test_a_repeated_long_text_does_not_swell_parquet_tables(tmp_path, is_nested):
    text = pa.DictionaryArray.from_arrays([0] + [1] * 999, ["short", "x" * 100_000])
    text = pa.StructArray.from_arrays([text], ["body"]) if is_nested else text
    table = pa.table({"action": np.arange(1000), "text": text})
    pq.write_table(table, tmp_path / "log", store_schema=False)
    found = tables(tmp_path / "log")
    assert sum(map(len, found)) == 1000
    assert max(table.nbytes for table in found) < 2.1 * TABLE_BYTES
    assert len(tables(tmp_path / "log", ["action"])) == 1
