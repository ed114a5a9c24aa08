"""Spellings that people and their tools vary give the clean file's result."""

import pickle
import unicodedata

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from offbeat.datasets.readers.textual import text
from offbeat.policy.observations import observation_rows
from tests.datasets.logs import (
    HEADER,
    ROWS,
    prepared,
    refusal,
    run,
    transitions,
    warnings_of,
    write_csv,
    write_jsonl,
    write_parquet,
)

CLEAN = "\n".join([HEADER, *ROWS]) + "\n"
EXPECTED = [
    ([0.5, 10.25], 0, 1.5, [1.5, 11.25], False),
    ([1.5, 11.25], 1, 0.5, [2.5, 12.25], False),
    ([2.5, 12.25], 0, 2.0, None, True),
    ([3.5, 13.25], 1, -1.0, [4.5, 14.25], False),
    ([4.5, 14.25], 1, 3.0, None, True),
]


def flags_as(no, yes):
    return CLEAN.replace(",0\n", f",{no}\n").replace(",1\n", f",{yes}\n").encode()


SAVED = {
    "clean": CLEAN.encode(),
    "decimal commas": CLEAN.replace(",", ";").replace(".", ",").encode(),
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "UTF-16": CLEAN.replace(",", "\t").encode("utf-16"),
    "Windows-1252 title": ("Journal d'été\n\n" + CLEAN).encode("cp1252"),
    "CRLF": CLEAN.replace("\n", "\r\n").encode(),
    "blank rows": CLEAN.replace("\n", "\n\n,,,,,,\n").encode(),
    "recased header": CLEAN.replace(HEADER, HEADER.title().replace(",", " , ")).encode(),
    "TRUE": flags_as("FALSE", "TRUE"),
    "yes": flags_as("no", "Yes"),
    "1.0": flags_as("0.0", "1.0"),
    "index": "\n".join([f",{HEADER}", *(f"{n},{row}" for n, row in enumerate(ROWS))]).encode(),
}


@pytest.mark.parametrize("form", SAVED)
def test_csv(tmp_path, form):
    (tmp_path / "log.csv").write_bytes(SAVED[form])
    store = prepared(tmp_path / "log.csv")
    assert transitions(store) == EXPECTED
    assert store.manifest.warnings == ()


def test_a_later_file_may_recase_and_reorder_its_header(tmp_path):
    write_csv(tmp_path / "log/1.csv", ROWS[:2])
    mirrored = [",".join(line.split(",")[::-1]) for line in (HEADER.upper(), *ROWS[2:])]
    write_csv(tmp_path / "log/2.csv", mirrored[1:], mirrored[0])
    assert transitions(prepared(tmp_path / "log")) == EXPECTED


def test_a_units_row_is_one_bad_row(tmp_path):
    rows = ["id,n,[m],text,bool,(choice),bool", "0,0,0.5,red,true,1,0", "0,1,1.5,blue,false,0,1"]
    path = write_csv(tmp_path / "log.csv", rows, "episode,step,obs_x,obs_c,obs_b,action,done")
    assert "log.csv, row 0, column" in refusal(path)
    manifest = prepared(path, on_bad_rows="drop-episode").manifest
    assert manifest.accounting.dropped == {"bad row": 1}
    assert manifest.observations.vocabularies == {1: ("blue", "red")}
    assert manifest.actions.labels == (0, 1)


@pytest.mark.parametrize("ids", [(7, 7.0, "7", " 7.00"), (-3, -3.0, "-3.0", "-3")])
def test_ids_compare_as_text(tmp_path, ids):
    paths = [
        write_parquet(tmp_path / f"{n}.parquet", {"episode": [id], "obs": [n], "action": [0]})
        for n, id in enumerate(ids)
    ]
    assert prepared(paths).manifest.accounting.episodes == 1


def test_a_policy_spells_categories_as_the_log_does():
    words = ["café", unicodedata.normalize("NFD", "café "), "-3.0", "tea"]
    sizes = np.array([0.1, 2, -3, 1e-7], np.float32)
    log = pa.table({"obs_a": words, "obs_b": sizes, "obs_c": [True, False] * 2, "action": [0] * 4})
    store = prepared(log, one_step=True, categorical="obs_b,obs_c")
    space = store.manifest.observations
    assert space.vocabularies[0] == ("-3", "café", "tea")
    rows = observation_rows(
        space, {"obs_a": words, "obs_b": sizes, "obs_c": [True, False] * 2}
    ).numbers
    assert sorted(rows.tolist()) == [transition[0] for transition in transitions(store)]


def test_json_text_is_trimmed_and_blank_text_is_missing(tmp_path):
    rows = [
        {"obs": ["1", " 2.5 "], "action": " left", "reward": "1 ", "done": "no"},
        {"obs": ["3", "4"], "action": "left ", "reward": 2, "done": " no"},
        {"obs": ["5", "6"], "action": "", "reward": " ", "done": "yes"},
    ]
    assert transitions(prepared(write_jsonl(tmp_path / "log.jsonl", rows))) == [
        ([1, 2.5], "left", 1, [3, 4], False),
        ([3, 4], "left", 2, None, True),
    ]


def test_a_key_that_later_json_rows_lack_is_null(tmp_path, monkeypatch):
    monkeypatch.setattr(text, "BLOCK_LENGTH", 10)
    first = write_jsonl(tmp_path / "1.jsonl", [{"obs": 1.0, "action": 0, "reward": 5}])
    final = write_jsonl(tmp_path / "2.jsonl", [{"obs": 2.0}])
    assert transitions(prepared([first, final])) == [([1], 0, 5, [2], False)]


@pytest.mark.parametrize("nothing", [None, {}, {"x": None, "y": None}])
def test_map_keys_match_by_name_and_a_terminal_row_needs_no_next(tmp_path, nothing):
    first = {"obs": {"x": 1, "y": 2}, "next_obs": {"y": 4, "x": 3}, "action": 0, "done": False}
    last = {"obs": {"y": 4, "x": 3}, "next_obs": nothing, "action": 1, "done": True}
    paths = [write_jsonl(tmp_path / f"{n}.jsonl", [row]) for n, row in enumerate([first, last])]
    assert transitions(prepared(paths)) == [
        ([1, 2], 0, 0, [3, 4], False),
        ([3, 4], 1, 0, None, True),
    ]


@pytest.mark.parametrize(
    "cell", ["[1,-2]", "[ 1. -2.]", "(1, -2)", "[1;-2]", "array([1, -2])", "['1', '-2']"]
)
def test_lists_written_as_text(cell):
    assert transitions(prepared({"obs": [cell], "action": [0]}, one_step=True))[0][0] == [1, -2]


@pytest.mark.parametrize("cell", ["[1,5 2,5]", "[1,5; 2,5]", "[1,5, -2,5]", "(5)"])
def test_a_list_with_two_readings_is_refused(cell):
    message = refusal({"obs": [cell], "action": [0]}, one_step=True)
    assert f"row 0, column obs: {cell!r} can be read in two ways" in message


def test_iso_times_order_rows_and_other_dates_are_bad():
    log = {"obs": [2.0, 1.0], "action": [0, 1]}
    times = ["2024-02-01 09:00+00:00", "2024-02-01T10:00:00+02:00"]
    assert transitions(prepared(log | {"timestamp": times})) == [([1], 1, 0, [2], False)]
    message = refusal(log | {"timestamp": ["01/02/2024", "02/01/2024"]})
    assert "row 0, column timestamp: '01/02/2024' is not a number or an ISO 8601 time" in message


def test_text_among_many_numbers_is_announced(tmp_path):
    rows = [f"{cell},0" for cell in ["off"] * 5 + ["1.5", "2.5", "3.5"]]
    path = write_csv(tmp_path / "log.csv", rows, "obs,action")
    assert "taken as categories, but 3 of the 4 are numbers" in warnings_of(path)
    assert "are numbers" not in warnings_of(path, categorical="obs")
    assert "Categories   obs (4)" in run("inspect", path)


def test_amounts_with_units_are_announced():
    log = {"obs": ["12%", "$5.50", "3,5 kg", "north"], "action": [0, 1, 0, 1]}
    assert "3 of the 4 are numbers" in warnings_of(log)


def test_spaced_thousands_and_padding_are_numbers():
    log = {"obs": ["1 158", "\u22122\u202f000.5", "7\0\0"], "action": [0] * 3}
    found = transitions(prepared(log, one_step=True))
    assert [transition[0] for transition in found] == [[-2000.5], [7], [1158]]


@pytest.mark.parametrize("twin", ["IDLE", "idle.", "\uff49dle"])
def test_labels_that_differ_only_in_spelling_are_announced(twin):
    warnings = warnings_of({"obs": [1, 2, 3], "action": ["idle", twin, "heat"]})
    assert repr(twin) in warnings
    assert "differ only in spelling" in warnings


@pytest.mark.parametrize("save", ["to_csv", "to_parquet"])
def test_a_pandas_index_is_no_observation(tmp_path, save):
    frame = pd.DataFrame({"_n": [1.0, 2.0, 3.0], "action": [0, 1, 0]}, index=[7, 3, 4])
    getattr(frame, save)(tmp_path / "log")
    columns = prepared(tmp_path / "log", columns={"obs": "[_u]*"}).manifest.columns
    assert columns["obs"] == ("_n",)


def test_outcomes_are_not_swallowed_by_a_prefix():
    names = ("state_x", "state_value", "action_force", "action_value", "advantages")
    manifest = prepared({name: [0.5, 1.5, 2.5] for name in names}).manifest
    assert manifest.columns == {"obs": ("state_x",), "action": ("action_force",)}
    assert manifest.ignored_columns == ("state_value", "action_value", "advantages")
    assert manifest.warnings[0].startswith("Left out state_value, action_value")


@pytest.mark.parametrize(("name", "role"), [("truncated", "truncated"), ("obs_z", "obs")])
def test_a_role_column_that_only_a_later_file_has_is_refused(tmp_path, name, role):
    columns = {"obs_x": [1.0, 2.0], "action": [0, 1]}
    write_parquet(tmp_path / "log/1.parquet", columns)
    write_parquet(tmp_path / "log/2.parquet", columns | {name: [0, 1], "comment": ["a", "b"]})
    message = refusal(tmp_path / "log")
    assert f"2.parquet: it has the {role} column {name}" in message
    way_out = message.rpartition(f"--column {role}=")[2]
    assert prepared(tmp_path / "log", columns={role: way_out}).manifest.accounting.rows == 4


def test_hive_partitions_and_spark_markers(tmp_path):
    log = tmp_path / "step=9" / "log"  # a folder above the log is not one of its partitions
    files = [
        write_parquet(log / f"episode={n}/part-0.parquet", {"obs": [n, n + 0.5], "action": [0, 1]})
        for n in (2, 10)
    ]
    write_parquet(log / "_temporary/part-1.parquet", {"obs": [5.0], "action": [0]})
    (log / "_SUCCESS").touch()
    (log / "episode=2/.part-0.parquet.crc").write_bytes(b"crc")
    for source in (log, log / "*/*.parquet", files):
        store = prepared(source)
        assert list(store.manifest.columns) == ["obs", "action", "episode"]
        assert transitions(store) == [([2], 0, 0, [2.5], False), ([10], 0, 0, [10.5], False)]


class Tripwire:
    """Unpickling this creates a file."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def write_ray_column(path, name, cells, kind, metadata):
    marks = {"ARROW:extension:name": f"ray.data.{kind}", "ARROW:extension:metadata": metadata}
    fields = [pa.field(name, cells.type, metadata=marks), pa.field("action", pa.int64())]
    pq.write_table(pa.table([cells, [0] * len(cells)], schema=pa.schema(fields)), path)
    return path


@pytest.mark.parametrize("shape", [b"[2, 3]", pickle.dumps((2, 3), protocol=5)])
def test_ray_tensor_columns_keep_their_shape(tmp_path, shape):
    import ray.data  # noqa: F401 - registers the extension types

    cells = pa.array([[1.0, 2, 3, 4, 5, 6]], pa.large_list(pa.float32()))
    path = write_ray_column(tmp_path / "log.parquet", "obs", cells, "arrow_tensor_v2", shape)
    assert prepared(path, one_step=True).manifest.observations.shape == (2, 3)


def test_ray_pickles_are_never_loaded(tmp_path, monkeypatch):
    from ray.data._internal.tensor_extensions import arrow

    monkeypatch.setattr(arrow, "_AUTOLOAD_CLOUDPICKLE_TENSOR_METADATA", True)
    trap = pickle.dumps(Tripwire(tmp_path / "tripped"))
    cells = pa.array([[1.0, 2.0]], pa.large_list(pa.float32()))
    path = write_ray_column(tmp_path / "tensor.parquet", "obs", cells, "arrow_tensor_v2", trap)
    assert prepared(path, one_step=True).manifest.observations.shape == (2,)

    cells = pa.array([trap], pa.large_binary())
    for name, cause in (("obs", "pickled Python objects"), ("item", "no observation column")):
        path = write_ray_column(tmp_path / name, name, cells, "arrow_pickled_object", b"")
        assert cause in refusal(path)
    assert not (tmp_path / "tripped").exists()
