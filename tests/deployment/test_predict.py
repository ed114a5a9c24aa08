import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from offbeat import InputError
from offbeat.deployment import predicting
from offbeat.deployment.predicting import predict
from tests.algos.toys import raw_observations
from tests.policy.policies import assert_same_actions, policy_of

CSV = 'Note;Speed;road;at\n=1+1;1,5;wet;"[3, 4]"\nb;-2;dry;"[0, -1]"\nc;0;icy;"[1, 1]"\n'


@pytest.mark.filterwarnings("ignore:road was never")
def test_a_csv_keeps_its_other_columns_and_an_unknown_category_is_warned_of(tmp_path, caplog):
    (tmp_path / "in.csv").write_text(CSV)
    policy = policy_of("iql", "words")
    assert predict(policy, [str(tmp_path / "in.csv")], str(tmp_path / "out.parquet"))["rows"] == 3
    table = pq.read_table(tmp_path / "out.parquet").to_pydict()
    assert table["Note"] == ["=1+1", "b", "c"]
    assert_same_actions(
        table["predicted_action"],
        policy.act([[1.5, "wet", 3, 4], [-2, "dry", 0, -1], [0, "icy", 1, 1]]),
    )
    assert "road was never icy" in caplog.text


@pytest.mark.parametrize(("name", "space"), [("td3bc", "continuous"), ("cql", "discrete")])
@pytest.mark.slow
def test_many_files_go_through_ray_in_order(tmp_path, monkeypatch, ray_running, name, space):
    monkeypatch.setattr(predicting, "IN_PROCESS_BYTES", 0)
    obs, policy = np.random.default_rng(0).normal(size=(60, 4)), policy_of(name, space)
    for n in range(3):
        ids = np.arange(20 * n, 20 * n + 20)
        pq.write_table(
            pa.table({"id": ids * (1.0 if n else 1), "obs": list(obs[ids])}),
            tmp_path / f"in-{n}.parquet",
        )
    predict(policy, [str(tmp_path / "in-*")], str(tmp_path / "out"))
    table = pq.read_table(tmp_path / "out").to_pydict()
    assert table["id"] == list(range(60))
    assert_same_actions(table["predicted_action"], policy.act(obs))


def test_with_a_history_each_cell_holds_the_window(tmp_path):
    policy, windows = policy_of("bc", "images"), raw_observations("images", 5)
    columns = {
        key: [[frame[key].tolist() for frame in each] for each in windows] for key in ("at", "view")
    }
    pq.write_table(pa.table(columns), tmp_path / "in.parquet")
    predict(policy, [str(tmp_path / "in.parquet")], str(tmp_path / "out"))
    assert_same_actions(
        pq.read_table(tmp_path / "out")["predicted_action"].to_pylist(), policy.act(windows)
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CSV.replace("-2", "fast"), "in.csv, row 1, column speed: 'fast' is not a number"),
        (CSV.replace("dry", ""), "in.csv, row 1, column road: the cell is empty"),
        (CSV.replace("road", "roads"), "lacks the column road.*Did you mean 'roads'"),
    ],
)
def test_a_bad_table_is_named_and_leaves_nothing(tmp_path, text, message):
    (tmp_path / "in.csv").write_text(text)
    with pytest.raises(InputError, match=message):
        predict(policy_of("iql", "words"), [str(tmp_path / "in.csv")], str(tmp_path / "out"))
    assert [file.name for file in tmp_path.iterdir()] == ["in.csv"]
