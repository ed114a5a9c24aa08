import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from offbeat import Trainer, explain, select
from tests.evaluation.explaining.logs import importance_of

GENRES = ["books", "kids' games", "tools"]
OPTIONS = {
    "one_step": True,
    "on_missing": "fill",
    "columns": {"obs": "income,taste", "candidates": "offers", "action": "item"},
}


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    """Lists of 1 to 30 items, of which the log takes the cheapest."""
    random = np.random.default_rng(0)
    items = [
        {
            "item": f"sku{number}",
            "price": random.uniform(5, 50),
            "the quality": random.uniform(1, 5),
            "genre": GENRES[number % 3],
            "stock": None if number % 5 == 0 else float(random.integers(100)),
        }
        for number in range(60)
    ]
    rows = []
    for count in random.choice([1, 3, 6, 30], 900, p=[0.05, 0.45, 0.45, 0.05]):
        offers = [items[at] for at in random.choice(60, count, replace=False)]
        context = {"income": random.uniform(0, 100), "taste": GENRES[random.integers(3)]}
        item = min(offers, key=lambda each: each["price"])["item"]
        rows.append(context | {"offers": offers, "item": item, "reward": 1, "propensity": 1.0})
    pq.write_table(pa.Table.from_pylist(rows), log := tmp_path_factory.mktemp("a") / "shop.parquet")
    return log


@pytest.mark.parametrize(
    ("score", "text"),
    [
        ('price * "the quality"', "always: highest candidate.the quality * candidate.price"),
        ("-price", "always: lowest candidate.price"),
        (
            "if(taste = 'tools', \"the quality\", -price)",
            "if taste is tools: highest candidate.the",
        ),
        ("if(genre = taste, 100, 0) - price", "(1 if candidate.genre is the row's taste)"),
        ("0 * price", "always: the first candidate"),
    ],
)
def test_a_known_score_is_recovered(shop, score, text):
    found = explain(f"rule:{score}", shop, **OPTIONS)
    assert found["fidelity"] > 0.99 > 0.5 > found["constant_fidelity"]
    assert text in found["text"]
    json.dumps(found, allow_nan=False)


def test_it_says_how_the_picks_differ_and_which_features_matter(shop, tmp_path):
    found = explain(
        "rule:price - coalesce(stock, 0) / 9", shop, report=tmp_path / "p.html", **OPTIONS
    )
    first = found["departures"]["features"][0]
    assert first["feature"] == "candidate.price" and first["policy"] > first["logged"] + 10
    heeded = [name for name, share in importance_of(found).items() if share]
    assert heeded == ["candidate.price", "candidate.stock"]
    assert "The candidate with the most points" in (tmp_path / "p.html").read_text()
    assert explain("rule:-price", shop, **OPTIONS)["departures"]["share"] == 0


def test_a_policy_that_names_an_id_is_said_to_miss_the_list(shop):
    found = explain("always:sku1", shop, **OPTIONS)
    assert found["fidelity"] < 0.3
    assert "an id that is not on offer" in found["notes"][0]


def test_candidates_with_only_ids_get_an_order_of_preference(tmp_path):
    random = np.random.default_rng(0)
    lists = [[f"s'{n}" for n in random.choice(12, 4, replace=False)] for _ in range(900)]
    columns = {"x": random.random(900), "offers": lists, "item": [each[0] for each in lists]}
    pq.write_table(pa.table(columns), log := tmp_path / "ids.parquet")
    roles = OPTIONS["columns"] | {"obs": "x"}
    rule = "rule:substr(item, 3)::INT * if(x > 0.5, 1, -1)"
    found = explain(rule, log, one_step=True, columns=roles)
    assert found["fidelity"] > 0.98
    assert "if x > 0.5: the first candidate.item on offer of s'11, s'10, s'9" in found["text"]


def test_with_one_catalogue_for_all_rows_the_baseline_is_the_favourite_item(tmp_path):
    items = {"item": list("abcd"), "size": [1.0, 2.0, 3.0, 4.0]}
    pq.write_table(pa.table(items), table := tmp_path / "items.parquet")
    columns = {"x": np.arange(600) % 10, "item": list("abcd") * 150}
    pq.write_table(pa.table(columns), log := tmp_path / "log.parquet")
    options = {"columns": {"obs": "x", "action": "item"}, "action_features": table}
    found = explain("rule:if(x >= 8, size, -size)", log, one_step=True, **options)
    assert (found["fidelity"], found["constant_fidelity"]) == (1, pytest.approx(0.8, abs=0.06))


def test_a_trained_policy(shop, make_job):
    data = {"source": str(shop), **OPTIONS}
    Trainer(job := make_job(data=data, algo="bc", algo__lr=0.02, batch_size=64)).fit()
    found = explain(job.out, shop, depth=1)
    assert found["fidelity"] > 0.7
    assert found["importance"][0]["feature"] == "candidate.price"


@pytest.mark.slow
def test_the_rule_goes_through_evaluate(shop):
    found = explain("rule:if(genre = taste, 100, 0) - price", shop, **OPTIONS)
    assert select(found["rule"], shop, fqe_updates=5, **OPTIONS)["policy"] == found["rule"]
