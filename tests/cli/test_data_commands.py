"""offbeat inspect and offbeat convert."""

import json
import subprocess
import sys

import pyarrow.parquet as pq
import pytest

from offbeat import InputError, OfflineData
from tests.datasets.logs import (
    HEADER,
    inspected,
    prepared,
    refusal,
    run,
    transitions,
    with_cell,
    write_csv,
    write_parquet,
)
from tests.datasets.readers.binary_files import FIXTURES
from tests.support import assert_refused, child_environment, offbeat


def test_inspect_json(tmp_path):
    facts = inspected(write_csv(tmp_path / "log.csv"))
    expected = {
        "rows": 5,
        "episodes": 2,
        "transitions": 5,
        "return_mean": 3.0,
        "terminated_episodes": 2,
        "dropped": {},
        "warnings": [],
        "action_counts": [2, 3],
    }
    assert {key: facts[key] for key in expected} == expected
    assert facts["columns"]["obs"] == ["obs_x", "obs_y"]
    assert (facts["returns"]["min"], facts["returns"]["max"]) == (2, 4)


def test_inspect_text(tmp_path):
    lines = run("inspect", write_csv(tmp_path / "log.csv")).splitlines()
    assert "Rows         5 = 5 transitions + 0 final observations + 0 dropped" in lines
    assert "Returns      mean 3, deviation 1, from 2 to 4" in lines
    assert "  2   50.0%  " + "#" * 40 in lines  # episodes of two steps
    assert "  1   60.0%  " + "#" * 40 in lines  # action 1


def test_inspect_shows_continuous_and_untaken_actions(tmp_path):
    log = {"obs": [[0.0] * 4] * 5, "action": [-1.0, -1.0, -1.0, 1.0, 0.1]}
    path = write_parquet(tmp_path / "amounts", log)
    assert "-1 |#    -   -| 1" in run("inspect", path)
    path = write_parquet(tmp_path / "choices", log | {"action": [0] * 5})
    assert "never taken: 1" in run("inspect", path, "--env", "CartPole-v1")


def test_users_text_cannot_drive_the_terminal(tmp_path):
    log = {"obs_\x1b[2J": ["a", "b"], "action": ["[bold]up", "\x1b[31m"], "\x1b]0;x": [1, 2]}
    shown = run("inspect", write_parquet(tmp_path / "log\x1b[1m", log), "--one-step", "--json")
    assert json.loads(shown)["actions"]["labels"] == ["\x1b[31m", "[bold]up"]
    shown = run("inspect", tmp_path / "log\x1b[1m", "--one-step")
    assert "[bold]up" in shown
    assert "\\x1b[31m" in shown
    assert "\x1b" not in shown


@pytest.mark.parametrize(
    ("arguments", "absent"),
    [("inspect log.csv", "torch ray mlflow"), ("--help", "numpy pyarrow pydantic")],
)
def test_heavy_libraries_stay_unloaded(tmp_path, arguments, absent):
    write_csv(tmp_path / "log.csv")
    process = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "offbeat", *arguments.split()],
        cwd=tmp_path,
        env=child_environment(),
        capture_output=True,
        text=True,
        check=True,
    )
    loaded = {line.rpartition("|")[2].strip() for line in process.stderr.splitlines()}
    assert "click" in loaded
    assert not loaded & set(absent.split())


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("empty", "empty: the folder is empty"),
        ("header.csv", "header.csv: the log is empty: it has zero rows"),
        ("renamed.csv", "renamed.csv: no action column"),
        ("nan.csv", "nan.csv, row 3, column reward: a value is NaN"),
        ("cut.parquet", "cut.parquet: cannot be read as Parquet"),
    ],
)
def test_bad_input_exits_2(tmp_path, name, words):
    (tmp_path / "empty").mkdir()
    write_csv(tmp_path / "header.csv", ())
    write_csv(tmp_path / "renamed.csv", header=HEADER.replace("action", "lever"))
    write_csv(tmp_path / "nan.csv", with_cell(3, "reward", "nan"))
    (tmp_path / "cut.parquet").write_bytes(b"PAR1\x15\x04")
    process = offbeat("inspect", name, "--json", cwd=tmp_path)
    assert_refused(process, words)
    assert process.stdout == ""


def test_convert_writes_plain_parquet_and_nothing_else(tmp_path):
    log, out = write_csv(tmp_path / "log.csv"), tmp_path / "new" / "store"
    assert f"Written to   {out}" in run("convert", log, out)
    assert list(out.parent.iterdir()) == [out]
    rows = pq.read_table(out).sort_by([("episode_id", "ascending"), ("step", "ascending")])
    assert rows["obs"].to_pylist() == [[n + 0.5, n + 10.25] for n in range(5)]
    assert rows["terminated"].to_pylist() == [False, False, True, False, True]
    assert inspected(out) == inspected(log)
    assert "Written to" in run("convert", log, out)  # the same again is no error


def test_convert_never_overwrites_and_leaves_nothing_when_refused(tmp_path):
    log = write_csv(tmp_path / "log.csv")
    bad = write_csv(tmp_path / "bad.csv", with_cell(0, "reward", "x"))
    for arguments, cause in [
        ((log, bad), "already exists"),
        ((log, tmp_path), "already exists"),
        ((bad, tmp_path / "out"), "row 0"),
        ((log, tmp_path / "out", "--normalized-actions"), "needs continuous actions"),
        ((log, log / "out"), "log.csv/out"),
    ]:
        with pytest.raises(InputError, match=cause):
            run("convert", *arguments)
        assert sorted(tmp_path.iterdir()) == [bad, log]


def test_a_store_remembers_its_options(tmp_path):
    log = write_csv(tmp_path / "log.csv", with_cell(0, "action", "0.5"))
    run("convert", log, tmp_path / "out", "--normalized-actions", "--time-limit", 9)
    assert OfflineData(tmp_path / "out").spec.actions.logged_normalized
    assert "prepared with time_limit = 9" in refusal(tmp_path / "out", time_limit=3)


@pytest.mark.slow
def test_train_reads_a_converted_store(tmp_path):
    run("convert", write_csv(tmp_path / "log.csv"), tmp_path / "out")
    (tmp_path / "log.csv").unlink()
    flags = "--algo bc --updates 3 --out run --set mlflow.enabled=false --json"
    process = offbeat("train", "out", *flags.split(), cwd=tmp_path)
    assert process.returncode == 0, process.stderr
    assert json.loads(process.stdout)["updates"] == 3


def test_format_version_1_still_opens():
    store = prepared(FIXTURES / "formats/store-v1")
    assert store.manifest.observations.vocabularies == {1: ("dry", "wet")}
    assert transitions(store) == [
        ([0.5, 1], "stay", 1.0, [1.5, 0], False),
        ([1.5, 0], "go", 2.0, None, True),
        ([2.5, 0], "go", 3.0, [3.5, 1], False),
    ]
    assert inspected(FIXTURES / "formats/store-v1")["return_mean"] == 3.0
