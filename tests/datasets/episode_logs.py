"""Making logs from known episodes, and reading back what was prepared of them."""

import tempfile
from contextlib import contextmanager
from itertools import count, pairwise
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from offbeat.datasets.offline_data import OfflineData
from offbeat.datasets.prepare import numbering, preparation, staging
from offbeat.datasets.streaming.blocks import blocks_of
from tests.datasets import reference


def make_episodes(lengths, ends=None, *, next_obs=False, state_only=None, seed=0):
    """Episodes with `episode_id`, `step` and `timestamp`.

    `ends` names the flag that each raises, or None. `state_only` adds a final row that holds no
    action, and says whether the flag is on the last "step", on that "final" row or on "both".
    """
    random, names = np.random.default_rng(seed), count()
    ends = ends or [None] * len(lengths)
    lowered = dict.fromkeys(sorted(filter(None, set(ends))), False)
    episodes = []
    for number, (length, end) in enumerate(zip(lengths, ends, strict=True)):
        rows = []
        for step in range(length + bool(state_only)):
            name = next(names)
            row = {"episode_id": number, "step": step, "timestamp": 100.0 + name}
            row |= {"obs": float(name), "action": name + 0.5, **lowered}
            row["reward"] = int(random.integers(-8, 9)) / 4
            rows.append(row | ({"next_obs": name + 1.0} if next_obs else {}))
        if state_only:
            kept = ("episode_id", "step", "timestamp", "obs")
            rows[-1] = {name: rows[-1][name] if name in kept else None for name in rows[-1]}
        flagged = {None: [-1], "final": [-1], "step": [-2], "both": [-2, -1]}[state_only]
        for index in flagged if end else ():
            rows[index][end] = True
        episodes.append(rows)
    return episodes


def flat(episodes):
    return [row for episode in episodes for row in episode]


def interleaved(episodes, random):
    """Rows mixed at random, except that each id's keep their order."""
    queues = {}
    for row in flat(episodes):
        queues.setdefault(row["episode_id"], []).append(row)
    turns = random.permutation([row["episode_id"] for row in flat(episodes)])
    return [queues[turn].pop(0) for turn in turns]


def shuffled(rows, random):
    return [rows[index] for index in random.permutation(len(rows))]


def write_rows(parent, rows, *, without=(), files=1):
    """A new folder of Parquet files that share out the rows."""
    folder = Path(tempfile.mkdtemp(dir=parent))
    table = pa.Table.from_pylist(rows).drop_columns(list(without))
    edges = np.linspace(0, len(rows), files + 1).astype(int)
    for index, (start, stop) in enumerate(pairwise(edges)):
        pq.write_table(table[start:stop], folder / f"part-{index:03d}.parquet")
    return folder


@contextmanager
def small_pieces(shard_rows):
    """Shards of about this many rows, and a run for every file."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(preparation, "SHARD_BYTES", 52 * shard_rows)
        patch.setattr(staging, "PART_BYTES", 2)
        patch.setattr(numbering, "SORTED_AT_ONCE", 32)
        yield


def prepared(parent, rows, *, without=(), files=1, shard_rows=100_000, engine="local", **options):
    with small_pieces(shard_rows):
        log = write_rows(parent, rows, without=without, files=files)
        return OfflineData(log, engine=engine, **options)


def stored_episodes(data):
    """The store's own rows, read as any Parquet reader would, an episode a list."""
    episodes = {}
    for shard in data.members[0].store.shards:
        for row in pq.read_table(shard.path).to_pylist():
            if not row["overlap"]:
                episodes.setdefault(row["episode"], []).append(row)
    return sorted(episodes.values(), key=lambda rows: rows[0]["obs"])


def loaded(data, held_out=False):
    """Every transition that a pre-learner would be given, by observation."""
    found = []
    for block in blocks_of(data.members, data.spec, held_out):
        episodes = block.load()
        assert episodes.keep.sum() == block.transitions
        for row in np.flatnonzero(episodes.keep):
            cells = {name: values[row].item() for name, values in episodes.columns.items()}
            found.append(cells | {"step": episodes.step[row]})
    return sorted(found, key=lambda cells: cells["obs"])


def assert_holds(data, episodes, *, dropped=0, **options):
    """The prepared log has just these episodes, and accounts for every row."""
    by_episode = [reference.transitions(episode, **options) for episode in episodes]
    expected = flat(by_episode)
    assert [
        (t["obs"], t["action"], t["reward"], t["step"], None if t["terminated"] else t["next_obs"])
        for t in loaded(data)
    ] == [(t.obs, t.action, t.reward, t.step, t.next_obs) for t in expected]

    stored = stored_episodes(data)
    assert [[row["obs"][0] for row in rows] for rows in stored] == [
        [row["obs"] for row in rows] for rows in episodes
    ]
    assert [row["obs"][0] for row in flat(stored) if row["truncated"]] == [
        steps[-1].obs for steps in by_episode if steps and not steps[-1].terminated
    ]

    counts, rows = data.accounting, len(flat(episodes))
    assert (counts.rows, sum(counts.dropped.values())) == (rows + dropped, dropped)
    assert (counts.transitions, counts.final_observations) == (len(expected), rows - len(expected))
    assert counts.episodes == len(episodes)
    assert counts.terminated_episodes == sum(t.terminated for t in expected)
    returns = [reference.episode_return(episode) for episode in episodes]
    assert data.return_mean == pytest.approx(np.mean(returns))
    assert data.manifests[0].profile.returns.variance[0] == pytest.approx(np.var(returns))
