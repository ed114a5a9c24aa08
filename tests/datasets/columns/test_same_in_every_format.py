"""One log, however it is stored, cut up or shuffled, prepares to the same transitions."""

import bz2
import gzip
import json
import zipfile
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import h5py
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.feather as feather
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.datasets.logs import prepared, refusal, transitions


def table(columns):
    return pa.table({name: values.tolist() for name, values in columns.items()})


def as_csv(columns, separator=","):
    return pd.DataFrame(table(columns).to_pydict()).to_csv(sep=separator).encode()


def as_jsonl(columns):
    return "".join(json.dumps(row) + "\n" for row in table(columns).to_pylist()).encode()


def as_sample_batch(columns):
    names = {"episode_id": "eps_id", "step": "t", "action": "actions", "reward": "rewards"}
    names |= {"next_obs": "new_obs", "terminated": "terminateds", "truncated": "truncateds"}
    batch = {names.get(name, name): values.tolist() for name, values in columns.items()}
    return json.dumps({"type": "SampleBatch", **batch}).encode()


def saving(encode, compress=bytes):
    return lambda columns, path: path.write_bytes(compress(encode(columns)))


def write_zip(columns, path):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("log.csv", as_csv(columns))


def write_npz(columns, path):
    with path.open("wb") as file:
        np.savez(file, **columns)


def write_hdf5(columns, path):
    names = {"obs": "observations", "action": "actions", "reward": "rewards"}
    names |= {"next_obs": "next_observations", "terminated": "terminals", "truncated": "timeouts"}
    with h5py.File(path, "w") as file:
        for name, values in columns.items():
            file[names.get(name, name)] = values


WRITERS = {
    "parquet": lambda columns, path: pq.write_table(table(columns), path, row_group_size=3),
    "arrow": lambda columns, path: feather.write_feather(table(columns), path, chunksize=3),
    "csv": saving(as_csv),
    "tsv.bz2": saving(partial(as_csv, separator="\t"), bz2.compress),
    "csv.zip": write_zip,
    "jsonl": saving(as_jsonl),
    "jsonl.gz": saving(as_jsonl, gzip.compress),
    "jsonl.zst": saving(as_jsonl, partial(pa.compress, codec="zstd", asbytes=True)),
    "json": saving(lambda columns: json.dumps(table(columns).to_pylist(), indent=1).encode()),
    "samplebatch": saving(as_sample_batch),
    "npz": write_npz,
    "hdf5": write_hdf5,
}


def make_log(lengths, random, discrete):
    """Columns whose numbers are exact in float32, and the transitions that they stand for."""
    rows, episode = sum(lengths), np.repeat(np.arange(len(lengths)), lengths)
    states = random.integers(-99, 99, (rows + len(lengths), 3)) / 8
    states[:, 0] = np.arange(len(states))
    last = np.append(np.diff(episode) > 0, True)
    terminated = last & (random.random(rows) < 0.5)
    columns = {
        "episode_id": episode,
        "step": np.concatenate([np.arange(length) for length in lengths]),
        "obs": states[np.arange(rows) + episode],
        "action": random.choice([2, 5, 9], rows)
        if discrete
        else random.integers(-8, 8, (rows, 2)) / 4,
        "reward": random.integers(-8, 8, rows) / 4,
        "next_obs": states[np.arange(rows) + episode + 1],
        "terminated": terminated,
        "truncated": last & ~terminated,
    }
    return columns, [
        (row["obs"], row["action"], row["reward"], None if ends else row["next_obs"], ends)
        for row, ends in zip(table(columns).to_pylist(), terminated.tolist(), strict=True)
    ]


@pytest.mark.parametrize("kind", WRITERS)
@settings(max_examples=8)
@given(
    lengths=st.lists(st.integers(1, 9), min_size=1, max_size=6),
    seed=st.integers(0, 2**32),
    discrete=st.booleans(),
    shuffled=st.booleans(),
    files=st.integers(1, 4),
)
def test_same_transitions(kind, lengths, seed, discrete, shuffled, files):
    random = np.random.default_rng(seed)
    columns, expected = make_log(lengths, random, discrete)
    order = random.permutation(len(expected)) if shuffled else np.arange(len(expected))
    cuts = np.sort(random.integers(len(order), size=files - 1))
    with TemporaryDirectory() as folder:
        for number, rows in enumerate(filter(len, np.split(order, cuts))):
            piece = {name: values[rows] for name, values in columns.items()}
            WRITERS[kind](piece, Path(folder) / f"part-{number}")
        store = prepared(folder)
    assert transitions(store) == expected


@pytest.mark.parametrize("damage", ["cut", "overwritten"])
@pytest.mark.parametrize("kind", WRITERS)
def test_a_damaged_file_is_named(tmp_path, kind, damage):
    columns, _ = make_log([20, 20], np.random.default_rng(0), discrete=False)
    for name in ("a-sound", "b-damaged"):
        WRITERS[kind](columns, tmp_path / name)
    whole = (tmp_path / "b-damaged").read_bytes()
    kept = len(whole) * 2 // 3 + 1
    tail = b"" if damage == "cut" else b"\x01\xff" * (len(whole) - kept)
    # HDF5 has no checksums: only its structure, which comes first, can be seen to be damaged.
    head = whole[: 100 if (kind, damage) == ("hdf5", "overwritten") else kept]
    (tmp_path / "b-damaged").write_bytes(head + tail)

    message = refusal([tmp_path / "a-sound", tmp_path / "b-damaged"])
    assert str(tmp_path / "b-damaged") in message
    assert message.isprintable()
