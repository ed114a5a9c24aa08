"""A log that gains files holds what it would if it were prepared afresh."""

import logging
import os
import pickle
import shutil
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from offbeat import InputError, OfflineData, Sweep, Trainer
from offbeat.datasets import cache
from offbeat.datasets.prepare import preparation
from offbeat.datasets.prepare.staging import Piece
from offbeat.datasets.storage.store import read_shard
from offbeat.datasets.streaming.blocks import blocks_of
from offbeat.tracking.run_files import RunFiles


def log_of(episodes, seed=0, steps=(2, 7)):
    """Each episode has a few more words to choose from than the one before."""
    random = np.random.default_rng(seed)
    lengths = random.integers(*steps, episodes)
    episode = np.repeat(np.arange(episodes), lengths)
    step = np.concatenate(list(map(np.arange, lengths)))
    known = 2 + 3 * episode // episodes
    return pd.DataFrame(
        {
            "episode_id": episode,
            "step": step,
            "obs_x": random.normal(size=len(step)).round(3),
            "obs_age": random.integers(18, 90, len(step)),
            "obs_word": np.array(["web", "app", "tv", "call"])[random.integers(known)],
            "action": np.array(["none", "small", "big", "mid"])[random.integers(known)],
            "reward": random.normal(size=len(step)).round(3),
            "terminated": step == lengths[episode] - 1,
            "user": episode // 3,
        }
    )


def add(folder, rows):
    folder.mkdir(exist_ok=True)
    file = folder / f"day-{len(list(folder.iterdir())):02d}.parquet"
    rows.to_parquet(file, index=False)
    return file


def contents(data):
    """Everything but the order of the episodes."""
    [member], manifest = data.members, data.manifests[0]
    shards = [read_shard(each, ids=True) for each in member.store.shards]
    rows = pa.concat_tables(shards).to_pandas()
    rows["held_out"] = np.concatenate(list(map(member.split.held_out, shards)))
    rows = rows[~rows.pop("overlap")].sort_values(["episode", "step"])
    rows["action"] = rows.action.where(rows.has_action, 0)  # a placeholder
    profile = manifest.profile
    return {
        "rows": listed(rows.fillna(-1).values),
        "accounting": manifest.accounting,
        "spaces": (data.spec.observations, type(data.spec.actions), choices(data.spec.actions)),
        "warnings": manifest.warnings,
        "files": manifest.file_rows,
        "counts": (profile.action_counts, profile.lengths, profile.return_histogram.shares),
        "held out": sum(b.transitions for b in blocks_of(data.members, data.spec, True)),
    }


def listed(cell):
    return [listed(each) for each in cell] if isinstance(cell, np.ndarray) else cell


def choices(space):
    return getattr(space, "labels", None) or getattr(space, "low", None) or space.fields


def figures(data):
    manifest = data.manifests[0]
    every = (*asdict(manifest.statistics).values(), *asdict(data.spec.statistics).values())
    moments = [
        *(each for each in every if isinstance(each, dict)),
        asdict(manifest.profile.returns),
    ]
    return np.hstack([values for each in moments for values in each.values()])


@pytest.fixture
def read(monkeypatch):
    """The names of the files that are decoded. A log's first rows are always looked at."""
    names, tables = [], Piece.tables

    def noted(piece, layout=None):
        names.extend([Path(piece.part.file.path).stem] * bool(layout))
        return tables(piece, layout)

    monkeypatch.setattr(Piece, "tables", noted)
    return names


def assert_as_afresh(folder, **options):
    grown = OfflineData(folder, holdout=0.3, **options)
    fresh = OfflineData(folder, holdout=0.3, increments=(), **options)
    assert len(fresh.increments[0]) == 1
    assert contents(grown) == contents(fresh)
    np.testing.assert_allclose(figures(grown), figures(fresh), rtol=1e-9, atol=1e-12)
    return grown


KINDS = {
    "ids": (lambda log: log, {}),
    "no ids": (lambda log: log.drop(columns="episode_id"), {}),
    "only flags": (lambda log: log.drop(columns=["episode_id", "step"]), {}),
    "reused ids": (lambda log: log.assign(episode_id=log.episode_id % 40), {}),
    "interleaved": (
        lambda log: log.iloc[np.argsort(log.episode_id + 3 * log.step, kind="stable")],
        {},
    ),
    "groups": (lambda log: log, {"columns": {"group": "user"}, "keep": "*"}),
    "one step": (lambda log: log, {"one_step": True, "keep": "*"}),
    "filtered": (lambda log: log, {"where": "obs_x < 1.5", "derive": {"obs_y": "obs_x * 2"}}),
    "shifted": (lambda log: log.assign(action=log.obs_x / 2), {"shift": {"reward": 1}}),
    "bad rows": (
        lambda log: log.assign(reward=log.reward.where(log.obs_x < 2)),
        {"on_bad_rows": "drop-episode"},
    ),
    "next observations": (
        lambda log: log.assign(**{f"next_{n}": np.roll(log[n], -1) for n in log if "obs" in n}),
        {},
    ),
}


@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=2)
@given(seed=st.integers(0, 1000))
def test_it_holds_what_a_fresh_store_does(tmp_path_factory, monkeypatch, kind, seed):
    monkeypatch.setattr(preparation, "SHARD_BYTES", 8000)
    change, options = KINDS[kind]
    log, folder = change(log_of(180, seed)), tmp_path_factory.mktemp("log")
    cuts = np.sort(np.random.default_rng(seed).choice(np.arange(350, len(log)), 3, replace=False))
    for start, stop in zip([0, *cuts], [*cuts, None], strict=True):
        add(folder, log.iloc[start:stop])
        OfflineData(folder, holdout=0.3, **options)
    assert assert_as_afresh(folder, **options).increments == ((1, 1, 1, 1),)


def test_candidates_are_added(tmp_path):
    random = np.random.default_rng(0)
    for _ in range(2):
        lists = [[{"sku": n, "price": random.random()} for n in range(4)] for _ in range(300)]
        rows = {"obs": random.random(300), "items": lists, "reward": random.random(300)}
        add(tmp_path / "log", pd.DataFrame(rows | {"sku": random.integers(4, size=300)}))
        options = {"one_step": True, "columns": {"candidates": "items", "action": "sku"}}
        grown = assert_as_afresh(tmp_path / "log", **options)
    fresh = OfflineData(tmp_path / "log", increments=(), **options)
    assert grown.increments == ((1, 1),)
    assert grown.spec.actions.scale == pytest.approx(fresh.spec.actions.scale)


def test_only_new_files_are_read_and_those_that_they_continue(tmp_path, read):
    log, folder = log_of(300, steps=(4, 5)), tmp_path / "log"
    for start, stop in ((0, 400), (400, 600), (600, 802)):
        add(folder, log[start:stop])
    OfflineData(folder)
    for rows, expected in ((log[802:1000], ["day-03", "day-02"]), (log[1000:], ["day-04"])):
        add(folder, rows)
        read.clear()
        OfflineData(folder)
        assert read == expected  # although new words have changed the old rows' codes
    assert assert_as_afresh(folder).increments == ((3, 1, 1),)


@pytest.mark.parametrize("change", ["rewritten", "removed", "inserted"])
def test_a_file_that_changes_is_noticed(tmp_path, change):
    log, folder = log_of(300, steps=(4, 5)), tmp_path / "log"
    files = [add(folder, log[at : at + 300]) for at in (0, 300, 600)]
    OfflineData(folder)
    add(folder, log[900:1100])
    if change == "rewritten":
        log[300:600].assign(reward=7.0).to_parquet(files[1], index=False)
    elif change == "removed":
        files[1].unlink()
    else:
        log[1100:].to_parquet(folder / "day-00b.parquet", index=False)
    rows = {"rewritten": 1100, "removed": 800, "inserted": 1200}[change]
    assert assert_as_afresh(folder).accounting.rows == rows


@pytest.mark.parametrize(
    ("later", "options", "reason"),
    [
        (lambda log: log.assign(obs_x=log.obs_x.where(log.index != 500, -9999)), {}, "far beyond"),
        (
            lambda log: log.assign(obs_x=log.obs_x.where(log.step != 1)),
            {"on_missing": "fill"},
            "filled",
        ),
    ],
    ids=["a spike", "filling"],
)
def test_what_needs_the_whole_log_gets_it_and_says_why(tmp_path, caplog, later, options, reason):
    log, folder = log_of(200, steps=(4, 5)), tmp_path / "log"
    add(folder, log[:400])
    OfflineData(folder, **options)
    add(folder, later(log[400:]))
    with caplog.at_level(logging.INFO):
        assert assert_as_afresh(folder, **options).increments == ((2,),)
    assert reason in caplog.text


def test_a_bad_new_file_is_named_and_the_next_goes_on_from_the_old_store(tmp_path, read):
    log, folder = log_of(200, steps=(4, 5)), tmp_path / "log"
    add(folder, log[:400])
    OfflineData(folder)
    bad = add(folder, log[400:].assign(reward=log.reward.where(log.index != 403)))
    with pytest.raises(InputError, match=r"day-01.parquet, row 3, column reward"):
        OfflineData(folder)
    bad.write_bytes(bad.read_bytes()[:-50])
    with pytest.raises(InputError, match=r"day-01.parquet: cannot be read"):
        OfflineData(folder)
    bad.unlink()
    add(folder, log[400:])
    read.clear()
    assert (OfflineData(folder).accounting.rows, read) == (800, ["day-01"])


def test_a_log_is_mixed_afresh_once_it_has_grown_often(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "MOST_INCREMENTS", 2)
    log, found = log_of(300, steps=(4, 5)), []
    for at in range(0, 1200, 300):
        add(tmp_path / "log", log[at : at + 300])
        found += OfflineData(tmp_path / "log").increments
    assert found == [(1,), (1, 1), (3,), (3, 1)]


def test_a_ledger_builds_nothing_but_its_own_classes(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "sprung"),)

    log, folder = log_of(200, steps=(4, 5)), tmp_path / "log"
    add(folder, log[:400])
    OfflineData(folder).members[0].store.beside("ledger").write(pickle.dumps(Trap()))
    add(folder, log[400:])
    assert OfflineData(folder).increments == ((2,),)
    assert not (tmp_path / "sprung").exists()


@pytest.mark.parametrize("was_grown", [True, False])
def test_a_run_resumes_exactly_whatever_the_cache_holds_by_then(make_job, tmp_path, was_grown):
    log, folder = log_of(200, steps=(4, 5)), tmp_path / "days"
    add(folder, log[:400])
    add(folder, log[400:])

    def refill_cache(as_grown):
        shutil.rmtree(tmp_path / "cache", ignore_errors=True)
        if as_grown:
            OfflineData(folder / "day-00*")
        assert len(OfflineData(folder).increments[0]) == 1 + as_grown

    refill_cache(was_grown)
    expected = Trainer(make_job("whole", data=folder)).fit()
    with Trainer(job := make_job(data=folder)) as trainer:
        trainer.train()
    refill_cache(not was_grown)
    resumed = Trainer(job.model_copy(update={"resume": True})).fit()
    assert resumed["weights_sha256"] == expected["weights_sha256"]
    add(folder, log[:40].assign(episode_id=log.episode_id + 1000, obs_word="new"))
    with pytest.raises(InputError, match="the data has changed"):
        Trainer(job.model_copy(update={"resume": True})).fit()


def test_a_resumed_sweep_gives_its_late_members_the_same_order(tmp_path):
    log, folder = log_of(200, steps=(4, 5)), tmp_path / "days"
    for rows in (log[:400], log[400:]):
        add(folder, rows)
        OfflineData(folder)
    job = {"data": str(folder), "algo": {"name": "bc", "hidden": [8]}, "updates": 5}
    job |= {"out": tmp_path / "s", "engine": "local", "mlflow": {"enabled": False}}
    job["sweep"] = {"grid": {"batch_size": [32, 64]}}
    late = RunFiles(Path(Sweep(**job).run()["members"][1]["run"]))
    expected = late.result()["weights_sha256"]
    shutil.rmtree(late.path)
    shutil.rmtree(tmp_path / "cache")
    Sweep(**job, resume=True).run()
    assert late.result()["weights_sha256"] == expected


def test_increments_hold_against_a_rival_that_reads_the_log_whole(tmp_path, monkeypatch):
    log, folder = log_of(200, steps=(4, 5)), tmp_path / "days"
    add(folder, log[:400])
    OfflineData(folder)
    add(folder, log[400:])
    one_writer = cache.one_writer

    def after_a_rival(target):
        monkeypatch.setattr(cache, "one_writer", one_writer)
        OfflineData(folder, increments=())
        return one_writer(target)

    monkeypatch.setattr(cache, "one_writer", after_a_rival)
    assert OfflineData(folder, increments=[(1, 1)]).increments == ((1, 1),)


def test_a_file_may_be_part_of_the_episode_id(tmp_path):
    for _ in range(2):
        add(tmp_path / "days", log_of(30))
    assert OfflineData(tmp_path / "days", episode_per_file=True).accounting.episodes == 60


@pytest.mark.parametrize("name", ["_keys-*", "_ledger-*", "shard-*", "_manifest.json"])
def test_a_file_of_the_cache_that_is_cut_short_is_made_again(tmp_path, name):
    log, folder = log_of(200, steps=(4, 5)), tmp_path / "days"
    add(folder, log[:402])
    OfflineData(folder)
    [file] = (tmp_path / "cache").glob(f"*/{name}")
    file.write_bytes(file.read_bytes()[: file.stat().st_size // 2])
    add(folder, log[402:])
    assert assert_as_afresh(folder).accounting.episodes == 200
