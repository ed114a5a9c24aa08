import html
import re
import shutil

import pytest

from offbeat import InputError
from offbeat.tracking.html.report import write_report, write_verdict
from offbeat.tracking.run_files import EVALUATION_FORMAT, RunFiles
from offbeat.tracking.summary import Span
from tests.support import FIXTURES
from tests.tracking import outcomes
from tests.tracking.outcomes import guard, old_outcome, outcome, span, untrusted, with_everything


@pytest.fixture
def page(tmp_path):
    def written(result):
        write_verdict(result, file := tmp_path / "new" / "verdict.html")
        return file.read_text()

    return written


@pytest.fixture
def run(tmp_path):
    return RunFiles(shutil.copytree(FIXTURES / "formats/run-v1-discrete", tmp_path / "run"))


def words(page):
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", page.split("</style>")[-1])).split())


def top(page):
    return words(page[: page.index("</section>")])


def test_the_answer_comes_first_and_the_technical_part_last(page):
    shown = page(with_everything() | {"would_settle": ["More data."]})
    order = "verdict assumptions settle guards checks subgroups outcomes estimates"
    assert " ".join(re.findall(r'id="(\w+)"', shown)) == order
    assert "Gain +0.0120 likely +0.0050 to +0.0190 This policy 0.0520" in top(shown)
    assert "always:coupon 0.0400 likely 0.0310 to 0.0490" in top(shown)
    assert re.search(r"refund 0.0200 0.0500 \+0.0300 \(.*?\) Higher", words(shown))


@pytest.mark.parametrize(
    ("result", "tone", "headline"),
    [
        (outcome(guards=[guard("holds")]), "better", "Better than the logged policy"),
        (outcome(verdict="worse"), "worse", "Worse than the logged policy"),
        (untrusted(), "cannot_tell", "Cannot tell whether it beats the logged policy"),
        (with_everything(), "broken", "Better than always:coupon, but it breaks a guard"),
        (
            outcome(guards=[guard("cannot_tell")]),
            "warning",
            "Better than the logged policy, but a guard may not hold",
        ),
        (
            outcome(is_main=False, measured="nausea"),
            "higher",
            "Higher nausea than under the logged policy",
        ),
    ],
)
def test_the_headline_and_its_colour(page, result, tone, headline):
    found = re.search(r'class="verdict (\w+)".*?<h2>(.*?)</h2>', page(result), re.DOTALL)
    assert found.groups() == (tone, headline)


def test_the_picture_places_the_interval_against_zero(page):
    shown = page(outcome(gain=span(1.0, -1.0, 3.0)))
    zero, low, point = (
        float(re.search(rf'class="{part}" style="left: ([\d.]+)', shown)[1])
        for part in ("zero", "reach", "point")
    )
    assert zero - low == pytest.approx(point - zero, abs=0.2)
    assert 0 < low < zero


def test_a_gain_that_is_only_bounded_gets_no_point_and_the_failed_check_comes_first(page):
    shown = page(untrusted())
    assert "Gain unknown anywhere from -0.04" in top(shown)
    assert 'class="point"' not in shown
    assert re.findall(r'"status (\w+)"', shown) == ["failed", "warning", "passed"]
    assert "What to do: Observe age." in words(shown)


def test_figures_that_a_failed_check_puts_in_doubt_say_so(page):
    doubtful = outcome(verdict="cannot_tell", checks=[outcomes.check("horizon", "failed")])
    assert "may mislead" in top(page(doubtful))
    assert "may mislead" not in top(page(outcome()))


@pytest.mark.parametrize("make", [outcome, old_outcome, untrusted])
def test_one_step_has_each_estimator_once_and_no_plural(page, make):
    one, several = (words(page(make() | {"horizon": steps, "episodes": 1})) for steps in (1, 2))
    assert ("pdis" in one, several.count("pdis)")) == (False, 2)
    assert "model of the reward (fqe)" in one
    assert not re.search(r"\b1 (logged )?(steps|episodes|decisions)", one + several)


def test_an_old_result_shows_its_deciders_gain_and_no_rate_below_zero(page):
    rare = span(0.004, -0.0023, 0.0103) | {"gain": span(0.001, -0.005, 0.007)}
    shown = page(old_outcome(estimates={"wdr": rare}, logged=span(0.003, -0.0011, 0.0071)))
    assert "Gain +0.0010 likely -0.0050 to +0.0070" in top(shown)
    assert "earlier release" in top(shown)
    assert set(re.findall(r"-0\.\d+", words(shown))) == {"-0.0050"}
    costs = old_outcome(logged=span(-2.0, -3.0, -1.0))
    assert "likely -3.0" in top(page(costs))


def test_users_text_stays_text(page):
    text = '"><script>{{ 7 * 7 }}'
    shown = page(
        outcome(
            policy=text,
            measured=text,
            against={"policy": text, "value": None},
            groups={"column": text, "count": 1},
            checks=[outcomes.check("leak", "failed", text, text)],
            subgroups=[outcomes.subgroup(text, span(0, 0, 0), "cannot_tell")],
            outcomes=[outcomes.other_outcome(text) | {"baseline": None, "value": None}],
            guards=[guard("broken", text)],
        )
    )
    assert "<script" not in shown
    assert words(shown).count(text) == 11


def test_a_file_that_cannot_be_written_is_named(tmp_path):
    with pytest.raises(InputError, match=f"{tmp_path}: the report cannot be written"):
        write_verdict(outcome(), tmp_path)


@pytest.mark.parametrize(("points", "is_drawn"), [(2, False), (4, True)])
def test_a_short_curve_is_a_table_and_metrics_have_plain_names(run, points, is_drawn):
    rows = "".join(f"{10 * n}\t{n + 0.25}\n" for n in range(1, points + 1))
    run.progress_file.write_text(f"updates\tq_mean\n{rows}")
    run.write_json(run.evaluation_file, EVALUATION_FORMAT.header() | with_everything())
    write_report(run)
    shown = run.report_file.read_text()
    assert ("<svg" in shown, "10 20 1.25 2.25" in words(shown)) == (is_drawn, not is_drawn)
    assert ("Predicted worth" in shown, "q_mean" in shown) == (True, False)


@pytest.mark.parametrize(
    ("interval", "text"),
    [
        (span(0.5123, 0.00002, 1.0246), "+0.51 (+0.00002 to +1.02)"),
        (span(3e-5, 1e-5, 5e-5), "+0.000030 (+0.000010 to +0.000050)"),
        (span(12345.6, -2000.2, 26691.4), "+12,346 (-2,000 to +26,691)"),
        (span(-5e-17, -0.15, 0.35), "0 (-0.15 to +0.35)"),
        (span(0.0, -0.0, 0.0), "0 (0 to 0)"),
        (span(None, float("-inf"), 1.0), "unknown"),
    ],
)
def test_numbers_are_as_precise_as_their_interval_and_keep_their_sign(interval, text):
    assert str(Span.of(interval, signed=True)) == text
