"""Small logs, and what they prepare to."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from click.testing import CliRunner

from offbeat.cli.main import cli
from offbeat.datasets.logs import open_log
from offbeat.datasets.options import DataOptions
from offbeat.datasets.storage.store import read_shard, to_episodes, trained_rows
from offbeat.errors import InputError

HEADER = "episode,step,obs_x,obs_y,action,reward,terminated"
ROWS = (
    "0,0,0.5,10.25,0,1.5,0",
    "0,1,1.5,11.25,1,0.5,0",
    "0,2,2.5,12.25,0,2.0,1",
    "1,0,3.5,13.25,1,-1.0,0",
    "1,1,4.5,14.25,1,3.0,1",
)


def write_csv(path, rows=ROWS, header=HEADER):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("\n".join([header, *rows]) + "\n", encoding="utf-8")
    return path


def with_cell(row, column, text):
    """`ROWS` with one cell replaced."""
    rows = [line.split(",") for line in ROWS]
    rows[row][HEADER.split(",").index(column)] = text
    return [",".join(cells) for cells in rows]


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def write_parquet(path, columns):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns), path)
    return path


def prepared(source, **options):
    return open_log(source, DataOptions(**options))


def transitions(store):
    """Sorted (obs, action, reward, next obs, terminated). A terminal row has no next obs."""
    found, labels = [], getattr(store.manifest.actions, "labels", None)
    for shard in map(read_shard, store.shards):
        columns = to_episodes(shard).columns
        for row in np.flatnonzero(trained_rows(shard)):
            obs, action, reward, following, ends = (
                columns[name][row].tolist()
                for name in ("obs", "action", "reward", "next_obs", "terminated")
            )
            action = labels[action] if labels else action
            found.append((obs, action, reward, None if ends else following, ends))
    return sorted(found, key=lambda transition: transition[0])


def refusal(source, **options):
    with pytest.raises(InputError) as caught:
        prepared(source, **options)
    return str(caught.value)


def warnings_of(source, **options):
    return "\n".join(prepared(source, **options).manifest.warnings)


def run(*arguments):
    """A command's standard output, run in this process."""
    result = CliRunner().invoke(cli, list(map(str, arguments)), catch_exceptions=False, color=True)
    assert result.exit_code == 0, result.output
    return result.stdout


def inspected(*arguments):
    return json.loads(run("inspect", *arguments, "--json"))
