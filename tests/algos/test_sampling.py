"""Algorithms that make their own batches from a window of episodes."""

import json
from dataclasses import dataclass
from itertools import groupby

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from offbeat import InputError, OfflineData, OfflinePreLearner, Sweep, TorchLearner, Trainer
from offbeat.algos import BC
from offbeat.algos.base import Column, Loss, Window
from offbeat.datasets.prepare import preparation
from tests.algos.toys import SPECS, Wide, random_batches
from tests.support import random_log, write_log

LENGTHS = [1, 7, 3, 20, 20, 2, 11] * 4


@dataclass(frozen=True, kw_only=True)
class Hindsight(BC):
    """The first number of an observation is its row in the log."""

    hidden: tuple[int, ...] = (8,)
    source: str = "obs"

    def extra_columns(self, spec):
        return {"raw": Column((3,), source=self.source)}

    def sample(self, window, index, rng):
        room = window.last[index] - index + 1
        later = index + (torch.rand(len(index), generator=rng) * room).long()
        places = {"first": window.first[index], "later": later, "last": window.last[index]}
        return window.rows(index) | {name: window["raw"][at, 0] for name, at in places.items()}

    def actor_loss(self, nets, batch, step):
        ahead = batch["later"] - batch["raw"][:, 0]
        return Loss(ahead * super().actor_loss(nets, batch, step).per_row, {"ahead": ahead})


def batches_of(tmp_path, algorithm, transforms=(), **options):
    data = OfflineData(write_log(tmp_path / "log.parquet", **random_log(LENGTHS)), engine="local")
    prelearner = OfflinePreLearner.for_algorithm(algorithm, data.spec, transforms=transforms)
    learner = TorchLearner(algorithm, data.spec)
    batches = list(learner.attach(data.sample(16, prelearner=prelearner, **options)).take(None))
    learner.close()
    return {name: np.concatenate([each[name] for each in batches]) for name in batches[0]}


@given(st.lists(st.tuples(st.integers(0, 1), st.integers(0, 3)), min_size=1, max_size=30))
def test_a_rows_bounds_are_those_of_its_run_of_consecutive_steps(rows):
    episode, step = torch.tensor(rows).T
    window = Window({"obs": step, "episode_number": episode, "step_number": step})
    runs = [
        list(run) for _, run in groupby(range(len(rows)), lambda n: (rows[n][0], rows[n][1] - n))
    ]
    assert window.first.tolist() == [run[0] for run in runs for _ in run]
    assert window.last.tolist() == [run[-1] for run in runs for _ in run]


def test_a_resident_log_gives_each_row_the_bounds_of_its_episode(tmp_path, monkeypatch):
    monkeypatch.setattr(preparation, "SHARD_BYTES", 4000)
    seen, ends = batches_of(tmp_path, Hindsight()), np.cumsum(LENGTHS)
    row = seen["raw"][:, 0]
    episode = np.searchsorted(ends, row, "right")
    assert set(row) == set(range(ends[-1]))
    np.testing.assert_array_equal(seen["last"], ends[episode] - 1)
    np.testing.assert_array_equal(seen["first"], (ends - LENGTHS)[episode])
    assert (seen["later"] > row).mean() > 0.6


def without_fifth_steps(episodes, spec):
    return episodes.filter(episodes.step != 5)


def test_no_bound_crosses_a_windows_edge_or_a_filtered_row(tmp_path):
    seen = batches_of(tmp_path, Hindsight(), [without_fifth_steps], window_rows=32)
    ends = np.cumsum(LENGTHS)
    first, last = (np.searchsorted(ends, seen[name], "right") for name in ("first", "last"))
    np.testing.assert_array_equal(first, last)
    steps = [seen[name] - (ends - LENGTHS)[first] for name in ("first", "last")]
    np.testing.assert_array_equal(steps[0] < 5, steps[1] < 5)


def test_a_source_that_is_not_kept_is_named(tmp_path):
    with pytest.raises(InputError, match=r"column raw, 'rewards', is not kept.*'reward'"):
        batches_of(tmp_path, Hindsight(source="rewards"))


def test_plain_batches_do_not_pass_for_episodes():
    batches = [each | {"raw": np.ones((8, 3))} for each in random_batches("continuous", 1)]
    del batches[0]["episode_number"]
    with pytest.raises(InputError, match="need episode_number and step_number"):
        TorchLearner(Hindsight(), SPECS["continuous"]).update_from_iterator(batches)


def test_a_sampler_keeps_the_row_weights_and_has_to_keep_the_rows():
    def first_batch(keep):
        sample = lambda self, window, index, rng: {  # noqa: E731
            name: window[name][index[keep]] for name in ("obs", "action")
        }
        learner = TorchLearner(type("Own", (BC,), {"sample": sample})(), SPECS["continuous"])
        [batch] = random_batches("continuous", 1)
        return next(learner.attach([batch | {"weight": np.arange(8)}]).take(1))

    assert first_batch(slice(None))["weight"].tolist() == list(range(8))
    with pytest.raises(InputError, match="sample has to give obs, action a row for each of the 8"):
        first_batch(slice(4))


@pytest.mark.parametrize("window_rows", [None, 32])
def test_a_job_that_samples_resumes_exactly_and_assesses_held_out_episodes(make_job, window_rows):
    def job(out, **own):
        settings = {"window_rows": window_rows, "holdout": 0.3, "engine": "local"}
        return make_job(out, algo=Hindsight(), **settings, **own)

    whole = Trainer(job("whole")).fit()
    with Trainer(job("cut")) as trainer:
        trainer.train()
    assert Trainer(job("cut", resume=True)).fit()["weights_sha256"] == whole["weights_sha256"]
    assert whole["metrics"]["ahead"] > 1 < whole["metrics"]["held_out/actor_loss"]


@pytest.mark.parametrize(("algorithm", "is_batched"), [(Hindsight(), True), (Wide(), False)])
def test_a_member_of_a_sweep_trains_as_it_would_alone(
    tmp_path, make_job, caplog, algorithm, is_batched
):
    job = make_job(algo=algorithm, seed=1, data_seed=0, holdout=0.2, engine="local")
    settings = job.to_dict() | {"out": tmp_path / "sweep", "grid": {"seed": [0, 1]}}
    member = Sweep(**settings).run()["members"][1]
    found = json.loads((tmp_path / "sweep" / member["name"] / "result.json").read_text())["metrics"]
    assert found["actor_loss"] == pytest.approx(Trainer(job).fit()["metrics"]["actor_loss"], 1e-4)
    assert ("train in turn" not in caplog.text) == is_batched
