import math
import shutil

import pytest

from offbeat.tracking.run_files import EVALUATION_FORMAT, ProgressFile, RunFiles
from offbeat.tracking.sinks.mlflow_verdict import verdict_metrics
from tests.support import FIXTURES
from tests.tracking.outcomes import other_outcome, outcome, untrusted, with_everything


@pytest.mark.slow
def test_mlflow_holds_the_latest_evaluation_and_nothing_of_an_earlier_one(tmp_path):
    from offbeat.tracking.sinks import mlflow_run

    files = RunFiles(shutil.copytree(FIXTURES / "released/sweep/000-bc", tmp_path / "run"))
    shutil.rmtree(files.policy)  # logging the model takes long
    ProgressFile(files.scalars_file).append({"step": 1, "gain/mine": 7.0})
    uri = f"sqlite:///{tmp_path / 'mlflow.db'}"
    client = mlflow_run.client_for(uri)

    def sent(result=None):
        if result:
            files.write_json(files.evaluation_file, EVALUATION_FORMAT.header() | result)
        mlflow_run.Sink(files.path, uri).send(is_running=False)
        data = client.get_run(files.link().run_id).data
        tags = {k.removeprefix("evaluation."): v for k, v in data.tags.items()}
        return {k: v for k, v in data.metrics.items() if not math.isnan(v)}, tags

    metrics, tags = sent()
    assert metrics["estimates/fqe/value"] == files.evaluation()["estimates"]["fqe"]["value"]
    assert (files.evaluation()["format_version"], tags["verdict"]) == (1, "cannot_tell")

    metrics, tags = sent(with_everything())
    numbers = {"gain/value": 0.012, "value/value": 0.052, "hidden_odds/tipping_point": 1.4}
    numbers |= {"against/low": 0.031, "outcomes/refund/change/high": 0.04}
    words = {"against": "always:coupon", "checks.support": "passed", "outcomes.refund": "higher"}
    words |= {"guards.1": "broken: refund<=+0.01", "decided_by": "wdr"}
    assert numbers.items() <= metrics.items()
    assert (words | {"accepted": "false"}).items() <= tags.items()

    for _ in "ab":
        metrics, tags = sent(untrusted())
        assert not metrics.keys() & {*numbers, "estimates/fqe/value"}
        assert not tags.keys() & words.keys()
    assert (metrics["gain/high"], metrics["gain/mine"]) == (0.96, 7)
    assert tags["checks.left_out"] == "failed"
    assert len(client.get_metric_history(files.link().run_id, "gain/value")) == 2

    metrics, tags = sent(outcome())
    assert (metrics["gain/value"], tags["accepted"]) == (0.012, "true")


def test_outcomes_whose_names_mlflow_refuses_stay_apart():
    metrics = verdict_metrics(outcome(outcomes=[other_outcome("a%"), other_outcome("a/")]))
    assert {"outcomes/a_/change/value", "outcomes/a__/change/value"} <= metrics.keys()
