"""`inspect --against` names the columns that have moved, and no others."""

import numpy as np
import pandas as pd
import pytest
from scipy.signal import lfilter
from scipy.stats import norm

from offbeat import InputError, Trainer
from offbeat.core.distributions import Distribution
from tests.datasets.logs import inspected, run


def day(seed, rows=3000):
    random = np.random.default_rng(seed)
    columns = {name: random.normal(size=rows) for name in ("age", "spend", "visits", "gain")}
    words = {"channel": ["app", "web"], "region": ["n", "s", "w"], "offer": ["none", "big"]}
    return pd.DataFrame(columns | {name: random.choice(each, rows) for name, each in words.items()})


@pytest.fixture
def trained(make_job, tmp_path):
    (tmp_path / "logs").mkdir()
    day(0).to_parquet(tmp_path / "logs" / "0.parquet")
    columns = {"obs": "age,spend,visits,channel,region", "action": "offer", "reward": "gain"}
    data = {"source": tmp_path / "logs", "columns": columns, "one_step": True, "on_missing": "fill"}
    Trainer(job := make_job(data=data, updates=1)).fit()
    return job.out


def test_it_names_what_moved_in_the_new_rows_alone(trained, tmp_path):
    new = day(1)
    new.to_parquet(tmp_path / "same.parquet")
    assert "none of 7 columns has moved" in run(
        "inspect", tmp_path / "same.parquet", "--against", trained
    )
    new["age"] += 0.5
    new["spend"] *= 2
    new.loc[:5, "channel"] = "tv"
    new.loc[new.index % 5 == 0, "visits"] = np.nan
    new.to_parquet(tmp_path / "logs" / "1.parquet")
    found = inspected(tmp_path / "logs", "--against", trained)["drift"]
    assert sorted(found["moved"]) == ["age", "channel", "spend", "visits (missing)"]
    distances = {each["column"]: each["distance"] for each in found["columns"]}
    assert distances["age"] == pytest.approx(2 * norm.cdf(0.25) - 1, abs=0.03)
    assert (found["rows"], distances["visits (missing)"]) == (3000, pytest.approx(0.2))
    assert "new: tv" in run("inspect", tmp_path / "logs", "--against", trained)


def test_a_run_without_the_record_is_compared_by_its_log_while_that_lasts(trained, tmp_path):
    (trained / "distributions.json").unlink()
    day(1).assign(gain=lambda log: log.gain + 1).to_parquet(new := tmp_path / "logs" / "1.parquet")
    assert inspected(new, "--against", trained)["drift"]["moved"] == ["gain"]
    (tmp_path / "logs" / "0.parquet").unlink()
    with pytest.raises(InputError, match="no longer as it was"):
        inspected(new, "--against", trained)


@pytest.mark.parametrize("memory", [0, 0.99])
def test_chance_alone_seldom_names_a_column_even_if_rows_are_alike(memory):
    series = lfilter([1], [1, -memory], np.random.default_rng(0).normal(size=(200, 2, 5000)))
    alarms = [Distribution.of("x", old).move(new, (), 1)["moved"] for old, new in series]
    assert np.mean(alarms) <= 0.01


@pytest.mark.parametrize("now", [4.0, 6.0])
def test_a_constant_that_changes_has_moved_altogether(now):
    assert Distribution.of("x", np.full(99, 5.0)).move(np.full(99, now), (), 1)["distance"] == 1
