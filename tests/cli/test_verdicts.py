import numpy as np
import pytest
from click.testing import CliRunner

from offbeat import InputError
from offbeat.cli.evaluate import outcome_lines
from offbeat.cli.main import cli
from offbeat.tracking.run_files import RunFiles
from tests.support import FIXTURES, write_log
from tests.tracking.outcomes import check, outcome, span, subgroup, untrusted, with_everything


def titles(lines):
    return [line.split(",")[0] for line in lines if line[:1].strip()]


def test_the_verdict_comes_first_and_the_estimators_last():
    lines = list(outcome_lines(with_everything()))
    assert titles(lines) == [
        "Verdict: better",
        "Checks",
        "Assumptions that no log can test",
        "Subgroups",
        "Other outcomes",
        "Guards",
        "Estimators",
        "Diagnostics",
    ]
    assert lines[2:4] == [
        "  runs/offers: Better than always:coupon, but it breaks a guard.",
        "  Gain: +0.0120, with a 95% interval from +0.0050 to +0.0190.",
    ]
    assert "  - Passed: amount of data, coverage of the policy's actions." in lines
    assert lines[lines.index("Other outcomes") + 2].endswith("higher")


def test_a_failed_check_is_given_with_its_advice_and_long_lines_are_wrapped():
    lines = list(outcome_lines(untrusted() | {"assumptions": ["Many words. " * 40]}))
    assert titles(lines)[:3] == ["Verdict: cannot_tell", "What would settle it", "Checks"]
    assert lines[3].startswith("  Gain: unknown.")
    assert lines[lines.index("Checks") + 1 :][:3] == [
        "  - Failed: Columns left out (left_out).",
        "    age predicts both action and click.",
        "    Observe age.",
    ]
    assert max(map(len, lines)) <= 100


def test_another_column_than_the_reward_is_never_called_better():
    own = {"subgroups": [subgroup("north", span(2, 1, 3), "better")], "measured": "nausea"}
    text = "\n".join(outcome_lines(outcome(is_main=False, **own)))
    assert "Verdict: higher" in text
    assert "better" not in text.lower().replace("need not be better", "")


def test_users_text_cannot_drive_the_terminal():
    text = "\x1b[2J\nVerdict: worse"
    result = with_everything() | {"policy": text, "measured": text, "reasons": [text]}
    result |= {"ranking": [text, text], "scores": [1.0, None]}
    result["checks"] = [check("leak", "failed", text, text)]
    result["subgroups"][0]["label"] = result["guards"][0]["rule"] = text
    assert all(line.isprintable() for line in outcome_lines(result))


def test_a_stored_result_of_version_1_is_printed():
    lines = list(outcome_lines(RunFiles(FIXTURES / "released/sweep").evaluation()))
    assert titles(lines) == ["Verdict: cannot_tell", "Ranking", "Estimators", "Diagnostics"]


@pytest.mark.parametrize(
    "flags",
    [
        "--against uniform",
        "--by region",
        "--outcome cost",
        "--guard cost<=+1",
        "--assume drift",
        "--hidden-odds 2",
        "--report page.html",
        "--require-better",
    ],
)
def test_a_question_about_a_verdict_needs_a_log(flags):
    arguments = ["evaluate", "run", "--env", "CartPole-v1", *flags.split()]
    with pytest.raises(InputError, match=f"{flags.split()[0]} goes with --data"):
        CliRunner().invoke(cli, arguments, catch_exceptions=False)


@pytest.fixture
def judge(tmp_path):
    """On a log in which action 1 brings more clicks, and more refunds."""
    random = np.random.default_rng(0)
    action = random.integers(2, size=2000)
    log = {"obs": random.normal(size=2000), "action": action, "propensity": np.full(2000, 0.5)}
    log |= {name: 1.0 * (random.random(2000) < 0.1 + 0.4 * action) for name in ("reward", "refund")}
    file = write_log(tmp_path / "log.parquet", region=["north", "south"] * 1000, **log)

    def run(line):
        arguments = [*line.split(), "--data", str(file), "--one-step", "--require-better"]
        return CliRunner().invoke(cli, arguments, catch_exceptions=False)

    return run


@pytest.mark.slow
def test_a_broken_guard_exits_3_although_the_verdict_is_better(judge, tmp_path):
    questions = "--against always:0 --by region --outcome refund --hidden-odds 1.1 --assume drift"
    page = tmp_path / "verdict.html"
    result = judge(f"evaluate always:1 {questions} --guard refund<=+0.05 --report {page}")
    assert (result.exit_code, "Verdict: better" in result.stdout) == (3, True)
    assert "region = north" in result.stdout
    assert "Better than always:0, but it breaks a guard" in page.read_text()


@pytest.mark.slow
@pytest.mark.parametrize(("against", "status"), [("", 0), ("--against always:1", 3)])
def test_select_says_what_its_exit_status_compares(judge, against, status):
    policies = "always:0 uniform" if against else "always:0 always:1"
    result = judge(f"select {policies} {against}")
    assert (result.exit_code, "use --against" in result.stderr) == (status, not against)
