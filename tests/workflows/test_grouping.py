import pytest

from offbeat.workflows.grouping import by_setting
from tests.support import ROOT, offbeat


def members(**returns):
    return [
        {"name": f"{algo}{seed}", "settings": {"algo": algo, "seed": seed}, "return_mean": score}
        for algo, scores in returns.items()
        for seed, score in enumerate(scores)
    ]


def test_a_setting_gets_students_interval_over_its_seeds_and_names_those_without_a_score():
    best, lone, none = by_setting(members(a=[None, None], b=[1.0, None], c=[2.0, 4.0, 9.0]), {})
    assert best["settings"] == {"algo": "c"}
    assert [best[key] for key in ("value", "low", "high")] == pytest.approx(
        [5, -3.956686, 13.956686]
    )
    assert (lone["value"], lone["low"], lone["unscored"]) == (1, None, ["b1"])
    assert (none["value"], none["unscored"]) == (None, ["a0", "a1"])


def test_without_an_environment_the_selections_scores_count():
    selection = {"ranking": ["/sweep/a1", "/sweep/a0"], "scores": [3.0, 1.0]}
    [group] = by_setting(members(a=[None, None]), selection)
    assert (group["measure"], group["scores"]) == ("selection score", [1, 3])


def test_there_are_no_groups_without_scores_or_without_seeds():
    assert (
        by_setting(members(a=[None, None]), {}) == by_setting(members(a=[1.0], b=[2.0]), {}) == []
    )


@pytest.mark.slow
def test_the_command_and_the_report_show_the_groups(tmp_path):
    grid = "sweep.grid={algo.lr: [0.001, 0.01], seed: [0, 1]}"
    flags = "--algo", "bc", "--updates", 20, "--env", "CartPole-v1", "--set", "mlflow.enabled=false"
    log = ROOT / "examples/demo/cartpole.parquet"
    done = offbeat("sweep", log, *flags, "--set", grid, "--out", "sweep", cwd=tmp_path)
    assert done.stdout.count("2 seeds   algo.lr=") == 2
    assert "Settings, over their seeds" in (tmp_path / "sweep/report.html").read_text()
