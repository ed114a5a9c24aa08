"""From logs of candidates, mixed actions and set-points to policies, and to verdicts on them."""

import json

import numpy as np
import pandas as pd
import pytest

from offbeat import InputError, Job, Sweep, Trainer, load_policy, select
from offbeat.deployment.predicting import predict
from offbeat.deployment.requests import Responder
from tests.end_to_end.spaces import decisions as worlds
from tests.end_to_end.spaces.decisions import FAME, SIZE

SHOP = {"one_step": True, "columns": {"obs": "taste", "action": "sku", "candidates": "candidates"}}
FEED = {"columns": SHOP["columns"] | {"obs": "interest,turn"}}
WARD = {"one_step": True, "columns": {"obs": "pain", "action": "drug,mg"}}
HEATER = {"columns": {"obs": "turn", "action": "heat"}}
SLOW = pytest.mark.slow


def trained(folder, log, options, name, updates=400, **settings):
    folder.mkdir(exist_ok=True)
    log.to_parquet(folder / "log.parquet")
    rates = {
        "bc": {},
        "bcq": {"lr": 3e-3, "tau": 0.1},
        "cql": {"critic_lr": 3e-3, "tau": 0.1, "penalty": 0.1},
    }
    quick = {"actor_lr": 3e-3, "critic_lr": 3e-3, "tau": 0.1} | (
        {"value_lr": 3e-3, "beta": 10} if name == "iql" else {}
    )
    algo = {"name": name, "hidden": [32, 32], **rates.get(name, quick)}
    data = {"source": folder / "log.parquet", **options}
    job = Job(
        data=data,
        algo=algo,
        updates=updates,
        out=folder / "run",
        mlflow={"enabled": False},
        **settings,
    )
    Trainer(job).fit()
    return load_policy(folder / "run")


def assert_covers(outcome, truth, verdict):
    assert outcome["verdict"] == verdict, outcome["reasons"]
    assert outcome["value"]["low"] <= truth <= outcome["value"]["high"]


def test_a_policy_picks_items_that_no_log_has_and_the_verdict_knows_its_value(tmp_path):
    policy = trained(tmp_path, worlds.shop(3000), SHOP, "iql", holdout=0.4)
    random, values = np.random.default_rng(1), []
    for first in (0, worlds.ITEMS):
        taste, lists = random.uniform(-1, 1, 2000), worlds.offers(random, 2000, first)
        chosen = policy.act(
            pd.DataFrame({"taste": taste}), candidates=list(map(worlds.listed, lists))
        )
        values.append(np.mean(taste * SIZE[[int(sku[1:]) for sku in chosen]]))
        assert values[-1] > 0.95 * np.mean(
            [(t * SIZE[each]).max() for t, each in zip(taste, lists, strict=True)]
        )
    assert_covers(select(tmp_path / "run", tmp_path / "log.parquet"), values[0], "better")
    assert_covers(
        select("rule:-taste * size", tmp_path / "log.parquet", **SHOP), -values[0], "worse"
    )


def test_a_policy_that_cannot_tell_items_apart_gains_nothing_from_the_chosen_being_first():
    outcome = select("rule:0 * size", worlds.shop(3000), **SHOP)
    assert outcome["verdict"] == "cannot_tell"
    assert outcome["diagnostics"]["mean_weight"] == pytest.approx(1, abs=0.1)


@pytest.mark.slow
def test_a_logger_that_favours_items_beyond_their_features_flatters_no_policy():
    """It knows their fame, and the log has no propensities. The rule ignores fame, and so loses."""
    log = worlds.shop(5000, favour=lambda taste, items: FAME[items], fame=1).drop(
        columns="propensity"
    )
    random = np.random.default_rng(1)
    tastes, lists = random.uniform(-1, 1, 9000), worlds.offers(random, 9000)
    best = np.array(
        [each[np.argmax(t * SIZE[each])] for t, each in zip(tastes, lists, strict=True)]
    )
    truth = np.mean(tastes * SIZE[best] + FAME[best])
    assert truth < log["reward"].mean() - 0.1
    outcome = select("rule:taste * size", log, assume="lists", **SHOP)
    assert outcome["verdict"] != "better"
    assert outcome["gain"]["low"] <= truth - log["reward"].mean() <= outcome["gain"]["high"]


@pytest.mark.parametrize("has_propensities", [True, pytest.param(False, marks=SLOW)])
@pytest.mark.slow
def test_a_ranker_that_never_explores_cannot_speak_for_another(has_propensities):
    log = worlds.shop(2000, favour=lambda taste, items: 1e4 * SIZE[items])
    outcome = select(
        "rule:taste * size", log if has_propensities else log.drop(columns="propensity"), **SHOP
    )
    assert outcome["verdict"] == "cannot_tell"
    assert [check["name"] for check in outcome["checks"] if not check["passed"]] == ["support"]


def test_an_item_that_is_seldom_on_offer_is_bounded_and_one_that_never_is_refused():
    log = worlds.shop(1000)
    assert select("always:s3", log, **SHOP)["diagnostics"]["unsupported_share"] == pytest.approx(
        0.9, abs=0.03
    )
    with pytest.raises(InputError, match="never gives the id of a candidate on offer"):
        select("always:s99", log, **SHOP)


@pytest.mark.parametrize(
    "name", ["iql", *(pytest.param(each, marks=SLOW) for each in ("cql", "bcq", "awac"))]
)
@pytest.mark.slow
def test_among_candidates_a_policy_gives_up_a_reward_for_later_ones(tmp_path, name):
    policy = trained(tmp_path, worlds.feed(worlds.any_item, 1500), FEED, name, 600, holdout=0.4)
    played = worlds.feed(lambda obs, lists, random: policy.act(obs, candidates=lists), 3000, seed=1)
    sizes = SIZE[[int(sku[1:]) for sku in played["sku"]]].reshape(3, -1).mean(axis=1)
    assert sizes[0] > 0.4 > -0.2 > sizes[2]
    assert_covers(
        select(tmp_path / "run", tmp_path / "log.parquet"), played["reward"].sum() / 3000, "better"
    )


@pytest.mark.parametrize("name", ["iql", pytest.param("awac", marks=SLOW)])
def test_a_choice_comes_with_its_own_amount_and_the_verdict_knows_their_value(tmp_path, name):
    policy, pain = (
        trained(tmp_path, worlds.ward(4000), WARD, name, 600, holdout=0.4),
        np.linspace(0, 1, 200),
    )
    action = policy.act(pd.DataFrame({"pain": pain}))
    assert action["drug"][[20, 180]].tolist() == ["pill", "drip"]
    assert action["mg"][[20, 180]] == pytest.approx([1.2, 400], rel=0.25)
    outcome = select(tmp_path / "run", tmp_path / "log.parquet")
    truth = worlds.relief(pain, action["drug"], action["mg"]).mean()
    assert_covers(outcome, truth, "better")
    predict(policy, [str(tmp_path / "log.parquet")], str(tmp_path / "out.parquet"))
    [first, *_] = pd.read_parquet(tmp_path / "out.parquet").itertuples()
    assert first.predicted_action == pytest.approx(policy.act({"pain": first.pain}))


@SLOW
def test_a_dose_that_never_went_with_its_drug_is_not_extrapolated():
    log = worlds.ward(2000)
    assert select("always:pill,400", log, **WARD)["diagnostics"]["unsupported_share"] == 1
    outcome = select("always:drip,400", log, by="pain", **WARD)
    assert_covers(outcome, 0.5, "better")
    assert [group["verdict"] for group in outcome["subgroups"]] == ["better"] * 4


@SLOW
def test_a_column_that_sways_the_choice_of_a_mixed_action_is_named():
    """The frail get a drip, and fare badly whatever they get. So never giving one looks good."""
    log = worlds.ward(3000)
    log["frail"] = np.random.default_rng(1).random(len(log)) < np.where(
        log["drug"] == "drip", 0.8, 0.2
    )
    log["reward"] = np.random.default_rng(2).normal(0, 0.3, len(log)) - log["frail"]
    outcome = select("always:none,0", log, **WARD)
    assert outcome["verdict"] == "cannot_tell"
    assert "frail" in " ".join(outcome["reasons"])


def test_an_algorithm_that_cannot_take_the_actions_says_so_and_leaves_no_run(tmp_path):
    with pytest.raises(InputError, match=r"td3bc takes continuous .* bc, marwil, iql, awac"):
        trained(tmp_path, worlds.ward(50), WARD, "td3bc")
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_the_verdict_is_of_the_limited_policy(tmp_path):
    """It pays to start low and then jump, which a max_change of 0.1 slows."""
    log = worlds.heater(lambda turn, previous, random: random.random(len(turn)), 1500)
    limits = {"heat": {"max": 0.8, "max_change": 0.1}}
    policy = trained(tmp_path, log, HEATER, "iql", 600, actions=limits, holdout=0.4)

    def act(turn, previous, random):
        return policy.act(
            pd.DataFrame({"turn": turn}), state={"previous_action": previous[:, None]}
        )

    played = worlds.heater(act, 1)
    assert np.diff(played["heat"]) == pytest.approx([0.1] * 4, abs=1e-5)
    outcome = select(tmp_path / "run", tmp_path / "log.parquet")
    assert outcome["value"]["value"] == pytest.approx(played["reward"].sum(), abs=0.3)
    predict(policy, [str(tmp_path / "log.parquet")], str(tmp_path / "out.parquet"))
    table = pd.read_parquet(tmp_path / "out.parquet")
    before = table["heat"].shift().clip(upper=0.9)
    assert (table["predicted_action"] - before).abs().max() <= 0.1 + 1e-6


@pytest.mark.parametrize(
    ("limits", "cause"),
    [
        ({"haet": {"max": 1}}, r"actions\.haet: the log has no such action\. Did you mean 'heat'"),
        ({"heat": {"min": 0.7, "max": 0.2}}, "is above its max"),
        ({"heat": {"min": 20}}, "in the log's units"),
        ({"heat": {"max": [1, 2]}}, "a list of 1"),
        ({"heat": {"max_change": 0}}, "greater than 0"),
        ({"heat": {"rate": 1}}, "no such setting"),
    ],
)
def test_a_wrong_limit_is_refused(tmp_path, limits, cause):
    log = worlds.heater(lambda turn, previous, random: random.random(len(turn)), 20)
    with pytest.raises(InputError, match=cause):
        trained(tmp_path, log, HEATER, "bc", actions=limits)


@SLOW
def test_the_top_k_are_ranked_and_exploring_decisions_make_a_log_that_supports_a_verdict(tmp_path):
    policy = trained(
        tmp_path, worlds.shop(1500, favour=lambda taste, items: 3 * SIZE[items]), SHOP, "bc", 150
    )
    tomorrow = worlds.shop(3000, seed=1)[["taste", "candidates"]]
    tomorrow.to_parquet(source := tmp_path / "tomorrow.parquet")
    predict(
        policy,
        [str(source)],
        str(tmp_path / "out.parquet"),
        top=3,
        scores=True,
        explore=0.3,
        seed=0,
    )
    table = pd.read_parquet(tmp_path / "out.parquet")
    counts, greedy = table["candidates"].map(len), table["predicted_top"].str[0]
    assert greedy.tolist() == policy.act(tomorrow).tolist()
    assert (table["predicted_top"].map(len) == counts.clip(upper=3)).all()
    assert all((np.diff(each) <= 0).all() for each in table["predicted_scores"])
    expected = 0.3 / counts + 0.7 * (table["predicted_action"] == greedy)
    np.testing.assert_allclose(table["predicted_propensity"], expected)

    responder = Responder(policy.exploring(0.3), False, tmp_path / "served.jsonl", seed=0)
    body = {
        "obs": {"taste": tomorrow["taste"].tolist()},
        "candidates": tomorrow["candidates"].tolist(),
    }
    responder.answer([responder.parse(json.dumps(body).encode())])
    log = pd.read_json(tmp_path / "served.jsonl", lines=True, precise_float=True)
    log["reward"] = log["taste"] * SIZE[log["sku"].str[1:].astype(int)]
    truth = np.mean(
        [max(row.taste * item["size"] for item in row.candidates) for row in log.itertuples()]
    )
    outcome = select("rule:taste * size", log, **SHOP)
    assert outcome["diagnostics"]["propensities"] == "logged"
    assert_covers(outcome, truth, "better")


def test_a_few_clicks_settle_nothing_by_any_estimator_and_the_verdict_says_what_would():
    log = worlds.shop(1500)
    is_best = np.array(
        [row[0]["size"] == max(item["size"] for item in row) for row in log["candidates"]]
    )
    log["reward"] = 1.0 * (~is_best & (np.cumsum(~is_best) <= 6))
    outcome = select("rule:size", log, **SHOP)
    assert outcome["verdict"] == "cannot_tell"
    assert all(outcome["estimates"][name]["gain"]["high"] > 0 for name in ("is", "wdr"))
    assert "some dozens" in outcome["would_settle"][0]


@pytest.mark.parametrize("world", ["feed", "ward"])
@SLOW
def test_ray_a_resume_and_a_sweep_all_give_the_same_policy(tmp_path, world):
    log, options = worlds.feed(worlds.any_item, 100), FEED
    if world == "ward":
        log, options = worlds.ward(300), WARD
    settings = {"algo": {"name": "iql", "hidden": [8]}, "updates": 20, "mlflow": {"enabled": False}}
    log.to_parquet(tmp_path / "log.parquet")
    settings |= {
        "data": {"source": tmp_path / "log.parquet", **options},
        "dataset_num_iters_per_learner": 10,
    }

    def weights(out, **more):
        Trainer(Job(**settings, out=tmp_path / out, **more)).fit()
        return np.concatenate([w.ravel() for w in load_policy(tmp_path / out).weights().values()])

    expected = weights("plain")
    np.testing.assert_array_equal(weights("ray", engine="ray"), expected)
    with Trainer(Job(**settings, out=tmp_path / "resumed")) as halfway:
        halfway.train()
    np.testing.assert_array_equal(weights("resumed", resume=True), expected)
    assert np.isfinite(weights("later", init_from=tmp_path / "plain", learners=2)).all()
    swept = Sweep(**settings, out=tmp_path / "sweep", sweep={"grid": {"seed": [0, 1]}}).run()
    member = load_policy(tmp_path / "sweep" / swept["members"][0]["name"])
    np.testing.assert_allclose(
        np.concatenate([w.ravel() for w in member.weights().values()]), expected, atol=0.01
    )
    assert select(tmp_path / "sweep", tmp_path / "log.parquet", engine="ray", fqe_updates=20)[
        "scores"
    ][1]


def failed(outcome):
    return [check["name"] for check in outcome["checks"] if not check["passed"]]


def test_without_propensities_a_log_that_chooses_the_first_of_its_list_is_doubted():
    log = worlds.shop(1500).drop(columns="propensity")
    outcome = select("rule:taste * size", log, **SHOP)
    assert (outcome["verdict"], failed(outcome)) == ("cannot_tell", ["lists"])
    log["candidates"] = [sorted(row, key=lambda item: item["size"]) for row in log["candidates"]]
    assert select("rule:taste * size", log, **SHOP)["verdict"] == "better"


@SLOW
def test_items_that_are_listed_but_blocked_are_noticed_in_a_long_tail():
    random = np.random.default_rng(0)
    size, lists = random.random(2000), random.random((4000, 2000)).argsort(axis=1)[:, :4]
    lists = lists[(lists % 5 > 0).any(axis=1)]
    chosen = lists[np.arange(len(lists)), ((lists % 5 > 0) + random.random(lists.shape)).argmax(1)]
    offered = [[{"sku": f"s{item}", "size": size[item]} for item in row] for row in lists]
    log = pd.DataFrame({"taste": random.random(len(lists)), "candidates": offered})
    log["sku"], log["reward"] = [f"s{item}" for item in chosen], size[chosen]
    outcome = select("rule:size", log, **SHOP)
    assert outcome["verdict"] == "cannot_tell"
    assert {"lists", "support", "propensities"} & {*failed(outcome)}


@pytest.mark.slow
def test_a_policy_is_judged_by_its_own_table_of_items_unless_it_is_given_the_newer(
    tmp_path, caplog
):
    def write_items(sign):
        pd.DataFrame({"sku": [f"s{n}" for n in range(80)], "size": sign * SIZE}).to_csv(
            items, index=False
        )

    def as_ids(log):
        return log.assign(candidates=[[item["sku"] for item in row] for row in log["candidates"]])

    items, later = tmp_path / "items.csv", as_ids(worlds.shop(1000, seed=1))
    write_items(1)
    trained(tmp_path, as_ids(worlds.shop(1000)), SHOP | {"action_features": items}, "iql", 200)
    write_items(-1)
    assert select(tmp_path / "run", later)["verdict"] == "better"
    assert "80 items altered" in caplog.text
    assert select(tmp_path / "run", later, action_features=items)["verdict"] == "worse"


def test_a_single_decisions_change_is_measured_from_its_column_or_not_judged(tmp_path):
    """The policy wants the highest price, but the logged ones already rose by more than it may."""
    random = np.random.default_rng(0)
    log = pd.DataFrame(
        {"obs": random.random(1500), "previous_price": random.integers(2, size=1500)}
    )
    log["price"] = log["reward"] = random.integers(6, size=1500)
    options = {"one_step": True, "columns": {"action": "price"}}
    policy = trained(
        tmp_path, log, options, "iql", 200, actions={"price": {"max_change": 1}}, holdout=0.5
    )
    assert_covers(select(tmp_path / "run", tmp_path / "log.parquet"), 1.5, "worse")
    assert failed(select(tmp_path / "run", log.drop(columns="previous_price"))) == ["limits"]
    (table := tmp_path / "in.csv").write_text("obs,last\n0.5,2\n0.5,\n")
    predict(policy, [str(table)], str(tmp_path / "out.parquet"), derive={"previous_price": "last"})
    assert pd.read_parquet(tmp_path / "out.parquet")["predicted_action"].tolist() == [3, 5]
    table.write_text("obs,previous_price\n0.5,2\n0.5,two\n")
    with pytest.raises(InputError, match="row 1, column previous_price"):
        predict(policy, [str(table)], str(tmp_path / "bad.parquet"))


@pytest.mark.parametrize("unit", [1, pytest.param(1000, marks=SLOW)])
@pytest.mark.slow
def test_the_chance_of_a_choice_reveals_a_hidden_cause_whatever_the_amounts_unit(unit):
    random = np.random.default_rng(0)
    is_fit = random.random(3000) < 0.5
    chance = np.where(is_fit, 0.85, 0.15)
    is_a = random.random(3000) < chance
    log = pd.DataFrame({"pain": random.random(3000), "drug": np.where(is_a, "a", "b")})
    log["mg"], log["propensity"] = (
        unit * random.uniform(0.1, 0.5, 3000),
        np.where(is_a, chance, 1 - chance),
    )
    log["reward"] = 2.0 * is_fit - 0.4 * is_a + random.normal(0, 0.1, 3000)
    outcome = select(f"always:a,{0.3 * unit}", log, **WARD)
    assert (outcome["verdict"], failed(outcome)) == ("cannot_tell", ["propensities"])


def test_what_predict_draws_is_a_log_that_the_runs_options_read(tmp_path):
    """The ids could be taken for positions, and the run names its own propensity column."""

    def numbered(log):
        lists = [
            [item | {"sku": int(item["sku"][1:])} for item in row] for row in log["candidates"]
        ]
        return log.assign(candidates=lists, sku=log["sku"].str[1:].astype(int))

    options = SHOP | {"columns": SHOP["columns"] | {"propensity": "p"}}
    log = numbered(worlds.shop(1000)).rename(columns={"propensity": "p"})
    policy = trained(tmp_path, log, options, "iql", 150)
    numbered(worlds.shop(1000, seed=1))[["taste", "candidates"]].to_parquet(
        tmp_path / "next.parquet"
    )
    predict(
        policy,
        [str(tmp_path / "next.parquet")],
        str(tmp_path / "out.parquet"),
        explore=0.6,
        top=2,
        seed=0,
    )
    drawn = pd.read_parquet(tmp_path / "out.parquet")
    drawn["reward"] = drawn["taste"] * SIZE[drawn["sku"]]
    outcome = select(tmp_path / "run", drawn)
    assert (outcome["verdict"], outcome["diagnostics"]["propensities"]) == ("better", "logged")


@pytest.mark.parametrize("name", ["tree", pytest.param("dr", marks=SLOW)])
def test_a_one_step_learner_takes_the_best_label_within_its_limits(tmp_path, name):
    random = np.random.default_rng(0)
    log = pd.DataFrame({"obs": random.random(300), "action": 10 * random.integers(3, size=300)})
    log["reward"] = log["action"].map({0: 1, 10: 0, 20: 2}) + random.normal(0, 0.1, 300)
    data, algo = {"source": log, "one_step": True}, {"name": name, "models": ["linear"]}
    settings = {"actions": {"action": {"max": 15}}, "mlflow": {"enabled": False}}
    Trainer(Job(data=data, algo=algo, out=tmp_path / "run", **settings)).fit()
    assert set(load_policy(tmp_path / "run").act(log[["obs"]])) == {0}
