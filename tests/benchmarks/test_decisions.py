import json
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest

from benchmarks.decisions import bandits, contest, scale, sequential


def test_a_bandit_log_has_true_propensities_and_no_fresh_row():
    case = bandits.make("digits", 0)
    log, fresh = case.log.to_pandas(), case.fresh["digits"].rows.to_pandas()
    assert (len(log), len(fresh)) == (898, 540)
    assert sorted(set(log["propensity"].round(6))) == [0.02, 0.82]
    assert (log["propensity"] > 0.5).mean() == pytest.approx(0.82, abs=0.04)
    assert fresh.merge(log).empty


def test_a_peer_is_tuned_on_other_seeds_and_runs_once(tmp_path, monkeypatch):
    def make(seed):  # action 1 is right on the tuning seeds, and 0 on the others
        case = bandits.make("wine", seed)
        right = seed in contest.TUNING_SEEDS
        fresh = contest.Fresh(case.fresh["wine"].rows, lambda chosen: np.mean(chosen == right))
        return contest.Case(case.log, {"wine": fresh}, case.roles)

    def run_peer(library, task, script):
        calls.append(task)
        for runs in task["runs"].values():
            for out, setting in runs.items():
                Path(out).write_text(json.dumps({"version": "1", "chosen": [[setting["action"]]]}))

    calls = []
    monkeypatch.setattr(contest, "KEPT", tmp_path)
    monkeypatch.setattr(contest.peers, "run_peer", run_peer)
    for _ in range(2):
        runs = contest.peer_runs(contest.Peer("vw", contest.grid(action=[0, 1])), make, range(2))
        assert [(run["tuned"], run["score"]) for run in runs] == [(1, 0), (1, 0)]
    assert len(calls) == 2


def test_the_lead_is_paired_with_the_best_peer():
    scores = {"poor": [0.1, 0.9, 0.2], "good": [0.5, 0.6, 0.7], "ours": [0.6, 0.8, 1.0]}
    runs = [
        {"measure": "m", "name": name, "score": score, "is_peer": name != "ours", "seconds": 1}
        for name, each in scores.items()
        for score in each
    ]
    row = contest.standings(runs)["m"]["ours"]
    assert (row["best"], row["interval"]) == ("good", "-0.048 to +0.448")


def test_each_seed_gives_a_script_another_log(tmp_path):
    script, out = tmp_path / "job.py", tmp_path / "log.csv"
    script.write_text(
        "import sys, numpy as np\n"
        "if __name__ == '__main__': np.savetxt(sys.argv[1], np.random.default_rng(1).random(3))"
    )
    logs = [sequential.export(script, out, seed) or out.read_text() for seed in (0, 1, 0)]
    assert logs[0] == logs[2] != logs[1]


def test_the_large_log_offers_each_rows_item_once(tmp_path, monkeypatch):
    monkeypatch.setattr(scale, "PIECE", 40)
    scale.write_log(tmp_path / "log.parquet", 100, 50, 0)
    rows = pq.read_table(tmp_path / "log.parquet").to_pylist()
    assert len(rows) == 100
    for row in rows:
        ids = {item["item_id"] for item in row["candidates"]}
        assert len(ids) == 50 and row["item_id"] in ids
