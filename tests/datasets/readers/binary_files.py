"""Shared by the tests of the binary formats."""

import json

import pyarrow as pa
import pyarrow.fs as pafs

from offbeat.datasets.readers import base as decoding
from offbeat.datasets.readers import reader_for
from offbeat.datasets.readers.base import SourceFile
from tests.support import ROOT

FIXTURES = ROOT / "tests" / "fixtures"
ROLLOUTS = json.loads((FIXTURES / "rollouts.json").read_text())


def source(path):
    return SourceFile(
        pafs.LocalFileSystem(), str(path), path.name, path.stat().st_size, 0, path.name
    )


def listed(folder):
    return [source(path) for path in sorted(folder.rglob("*")) if path.is_file()]


def tables(path, columns=None):
    file = source(path)
    reader = reader_for(file)
    return [table for part in reader.parts(file) for table in reader.read(part, columns)]


def read(*paths):
    """The files' columns as lists."""
    return pa.concat_tables(table for path in paths for table in tables(path)).to_pydict()


def format_of(path):
    return reader_for(source(path)).name


def declared(path):
    return reader_for(source(path)).declared(source(path))


def shrink(monkeypatch, table_bytes=1, part_bytes=1):
    """Makes small files need many tables and parts."""
    monkeypatch.setattr(decoding, "TABLE_BYTES", table_bytes)
    monkeypatch.setattr(decoding, "PART_BYTES", part_bytes)


def true_steps(name):
    """A recorded rollout as the columns that the episode formats yield."""
    rows = []
    for episode in ROLLOUTS[name]:
        observations = [_nested(o) if name == "nested" else o for o in episode["observations"]]
        for step, action in enumerate(episode["actions"]):
            last = step == len(episode["actions"]) - 1
            rows.append(
                {
                    "step": step,
                    "obs": observations[step],
                    "action": action,
                    "reward": episode["rewards"][step],
                    "next_obs": observations[step + 1],
                    "terminated": last and episode["terminated"],
                    "truncated": last and episode["truncated"],
                }
            )
    return {column: [row[column] for row in rows] for column in rows[0]}


def _nested(obs):
    return {"frame": [[obs["frame"]] * 32] * 32, "pair": dict(zip("01", obs["pair"], strict=True))}
