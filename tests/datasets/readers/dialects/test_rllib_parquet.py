import msgpack
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from offbeat.datasets.readers.base import FAULT_COLUMN, Declared
from offbeat.errors import InputError
from tests.datasets.readers.binary_files import (
    FIXTURES,
    declared,
    format_of,
    read,
    shrink,
    true_steps,
)

RLLIB = FIXTURES / "rllib"
PICKLED = {b"nd": True, b"type": "|O", b"kind": b"O", b"shape": [1], b"data": b"\x80\x04N."}


def edited_episode(tmp_path, edit):
    state = msgpack.unpackb(pq.read_table(RLLIB / "cartpole-episodes.parquet")["item"][0].as_py())
    edit(state)
    pq.write_table(pa.table({"item": [msgpack.packb(state)]}), tmp_path / "log.parquet")
    return tmp_path / "log.parquet"


@pytest.mark.parametrize(
    ("file", "lengths"),
    [("cartpole-episodes", (8, 11)), ("nested-episodes", (3, 3)), ("nested-stacked", (3, 3))],
)
def test_episodes_give_the_recorded_steps(file, lengths):
    path, name = RLLIB / f"{file}.parquet", file.split("-")[0]
    truth = true_steps(name)
    assert format_of(path) == "RLlib episodes"
    assert read(path) == truth | {
        "episode": [f"{name}0"] * lengths[0] + [f"{name}1"] * lengths[1],
        "action_logp": [-1.0 - step for step in truth["step"]],
    }


def test_episodes_declare_their_action_space():
    assert declared(RLLIB / "cartpole-episodes.parquet") == Declared(
        action_space="discrete", layout="RLlib episodes"
    )
    assert declared(RLLIB / "nested-episodes.parquet").action_bounds == ((-2.0,), (2.0,))


@pytest.mark.parametrize(
    "array", [PICKLED, PICKLED | {b"kind": b""}, PICKLED | {b"kind": b"V", b"type": [["a", "<f4"]]}]
)
def test_object_and_record_arrays_are_refused(tmp_path, array):
    path = edited_episode(tmp_path, lambda state: state["actions"].update(data=[array]))
    with pytest.raises(InputError, match=r"log\.parquet: .*pickled objects or records"):
        read(path)


def test_pickled_infos_are_left_alone(tmp_path):
    path = edited_episode(tmp_path, lambda state: state["infos"].update(data=PICKLED))
    assert read(path)["step"] == [0, 1, 2, 3, 4, 5]


@pytest.mark.parametrize("series", ["observations", "actions", "rewards"])
def test_a_short_series_makes_a_bad_row(tmp_path, series):
    path = edited_episode(tmp_path, lambda state: state[series]["data"].pop())
    count = 6 + (series == "observations")
    fault = f"episode cartpole0 has 6 steps, so it needs {count} {series} and has {count - 1}"
    assert read(path)[FAULT_COLUMN] == [fault] + [None] * 5


def test_packed_columns_are_unpacked(monkeypatch):
    shrink(monkeypatch)
    columns, truth = read(RLLIB / "pendulum-packed.parquet"), true_steps("pendulum")
    assert format_of(RLLIB / "pendulum-packed.parquet") == "RLlib packed Parquet"
    assert columns["eps_id"] == ["pendulum0"] * 3 + ["pendulum1"] * 3
    assert [columns[name] for name in ("obs", "actions", "new_obs", "rewards")] == [
        truth[name] for name in ("obs", "action", "next_obs", "reward")
    ]


def test_an_absent_packed_cell_is_null_and_a_damaged_one_is_refused(tmp_path):
    path, cell = (
        tmp_path / "log",
        pq.read_table(RLLIB / "pendulum-packed.parquet")["obs"][0].as_py(),
    )
    pq.write_table(pa.table({"obs": [cell, None]}), path)
    assert read(path) == {"obs": [true_steps("pendulum")["obs"][0], None]}
    pq.write_table(pa.table({"obs": [cell, cell[:60]]}), path)
    with pytest.raises(InputError, match="log: a cell of column obs is not a packed"):
        read(path)


def test_other_parquet_is_not_taken_for_rllib(tmp_path):
    pq.write_table(pa.table({"item": [b"hat"], "obs": ["sunny"]}), tmp_path / "log")
    assert format_of(tmp_path / "log") == "Parquet"
