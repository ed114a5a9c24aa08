from offbeat.evaluation.design.returns import ReturnDefinition
from offbeat.evaluation.importance import Interval
from offbeat.evaluation.judging.results import Estimates
from offbeat.evaluation.judging.wording import would_settle


def advice(reach):
    found = Estimates(ReturnDefinition(1, 1), 1000, Interval(0.01, 0.005, 0.015))
    found.gain = found.plain_gain = Interval(0, -reach, reach)
    found.hidden_odds = {"assumed": 1}
    return " ".join(would_settle(found))


def test_an_interval_wider_than_the_baseline_is_not_called_a_tie():
    assert "may well be equal" in advice(0.002)
    assert "Up to 99,000 more judged decisions" in advice(0.0499)
