"""Results of `select`, written by hand."""


def span(value, low, high):
    return {"value": value, "low": low, "high": high}


def check(name, status="passed", message="Nothing is amiss.", advice=""):
    passed = status != "failed"
    return {"name": name, "status": status, "passed": passed, "message": message, "advice": advice}


def guard(status, rule="refund<=+0.01"):
    return {"rule": rule, "column": "refund", "status": status, "message": "It rises by 0.03."}


def subgroup(label, gain, verdict):
    own = {"label": label, "gain": gain, "verdict": verdict}
    return {"column": "region", "episodes": 4000, "baseline": 0.0412} | own


def other_outcome(column="refund"):
    values = {"baseline": span(0.02, 0.018, 0.022), "value": span(0.05, 0.04, 0.06)}
    return {"column": column, **values, "change": span(0.03, 0.02, 0.04), "direction": "higher"}


def old_outcome(**changes):
    """With the keys of format version 1."""
    estimate = span(0.052, 0.046, 0.058) | {"gain": span(0.012, 0.005, 0.019)}
    return {
        "ranking": ["runs/offers"],
        "scores": [None],
        "policy": "runs/offers",
        "verdict": "better",
        "reasons": ["The weighted doubly robust estimator puts the policy's reward at 0.052."],
        "sample": False,
        "gamma": 1.0,
        "horizon": 1,
        "episodes": 12000,
        "logged": span(0.04, 0.0365, 0.0435),
        "estimates": dict.fromkeys(("is", "wis", "pdis", "wpdis", "dr", "wdr", "fqe"), estimate),
        "withheld": {},
        "diagnostics": {"unsupported_share": 0.0, "propensities": "logged", "mean_weight": 1.004},
        "warnings": [],
    } | changes


def outcome(**changes):
    return old_outcome(
        measured="click",
        is_main=True,
        gain=span(0.012, 0.005, 0.019),
        direction="higher",
        value=span(0.052, 0.046, 0.058),
        decided_by="wdr",
        against=None,
        groups=None,
        checks=[check("size"), check("support")],
        assumptions=["Nothing that the log leaves out swayed both the action and the reward."],
        hidden_odds={"assumed": 1.0, "tipping_point": 1.4, "observed": None},
        would_settle=[],
        episodes_needed=None,
        subgroups=[],
        outcomes=[],
        guards=[],
        accepted=True,
    ) | changes  # fmt: skip


def untrusted():
    """A check has failed, and no estimator is left."""
    failed = check("left_out", "failed", "age predicts both action and click.", "Observe age.")
    return outcome(
        verdict="cannot_tell",
        reasons=["A column that the policy does not see swayed the log."],
        gain=span(None, -0.04, 0.96),
        direction="unclear",
        value=None,
        decided_by=None,
        estimates={},
        withheld=dict.fromkeys(old_outcome()["estimates"], "a check has failed."),
        checks=[check("size"), failed, check("drift", "warning", "The gain shrinks.")],
        hidden_odds={"assumed": 1.0, "tipping_point": None, "observed": None},
        would_settle=["A log in which the actions were drawn at random."],
        accepted=False,
    )


def with_everything():
    return outcome(
        against={"policy": "always:coupon", "value": span(0.04, 0.031, 0.049)},
        groups={"column": "user", "count": 800},
        subgroups=[
            subgroup("north", span(0.021, 0.008, 0.034), "better"),
            subgroup("south", span(-0.002, -0.015, 0.011), "cannot_tell"),
            subgroup("islands", span(None, -0.04, 0.1), "cannot_tell"),
        ],
        outcomes=[other_outcome()],
        guards=[guard("broken"), guard("holds", "refund>=-0.5")],
        accepted=False,
    )
