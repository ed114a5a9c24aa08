"""The one-step algorithms, from a log to a policy."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from offbeat import Job, OfflineData, TorchLearner, Trainer, load_policy
from offbeat.algos import ONE_STEP
from offbeat.algos.one_step.fitting import descent, rows
from offbeat.algos.registry import from_settings, to_settings
from offbeat.cli.main import cli
from offbeat.errors import InputError
from offbeat.policy.export import export_policy
from offbeat.workflows.sweep import Sweep
from tests.support import random_log, write_log

QUICK = {"folds": 2, "hidden": [8]}
WORDS = np.array(["books", "games", "tools"])


@pytest.fixture(autouse=True)
def _few_steps(monkeypatch):
    monkeypatch.setattr(descent, "_FEWEST_STEPS", 80)
    monkeypatch.setattr(descent, "_MOST_STEPS", 80)


@pytest.fixture
def job_of(tmp_path):
    def make(columns, algo, out="run", data=None, **settings):
        if not (path := tmp_path / "log.parquet").exists():
            write_log(path, **columns)
        algo = {"name": algo} if isinstance(algo, str) else algo
        return Job(
            data={"source": str(path), "one_step": True, **(data or {})},
            algo=QUICK | algo,
            out=tmp_path / out,
            mlflow={"enabled": False},
            **settings,
        )

    return make


@pytest.fixture
def fit(job_of):
    def fitted(*arguments, **settings):
        job = job_of(*arguments, **settings)
        Trainer(job).fit()
        return load_policy(job.out)

    return fitted


def slopes(count=900):
    """Action 1 is best where the first number is above 0, and 0 elsewhere."""
    random = np.random.default_rng(0)
    obs, action = random.normal(size=(count, 2)), random.integers(3, size=count)
    reward = 100 + 10 * np.choose(action, [0, obs[:, 0], -1]) + random.normal(size=count)
    return {"obs": obs, "action": action, "reward": reward}


def shop(count=1200):
    """An item earns its quality, and 3 more if its genre is the customer's taste."""
    random = np.random.default_rng(0)
    quality, genre, taste = (
        random.normal(size=30),
        random.choice(WORDS, 30),
        random.choice(WORDS, count),
    )
    items = [
        {"id": f"sku{n}", "quality": quality[n] if n % 9 else None, "genre": genre[n]}
        for n in range(30)
    ]
    lists = [random.permutation(30)[: random.integers(2, 9)] for _ in range(count)]
    taken = np.array([each[0] for each in lists])
    return {
        "taste": taste,
        "offers": pa.array([[items[n] for n in each] for each in lists]),
        "id": [f"sku{n}" for n in taken],
        "reward": quality[taken] + 3 * (genre[taken] == taste) + random.normal(0, 0.3, count),
    }


@pytest.mark.filterwarnings("ignore:genre was never toys")
@pytest.mark.parametrize("name", ONE_STEP)
@pytest.mark.slow
def test_it_chooses_unseen_items_and_exports(name, fit, tmp_path):
    pq.write_table(pa.table(shop()), tmp_path / "log.parquet")
    roles = {"obs": ["taste"], "action": ["id"], "candidates": ["offers"]}
    models = ["trees"] if name == "regression" else ["linear", "network"]
    policy = fit(
        {}, {"name": name, "models": models}, data={"columns": roles, "on_missing": "fill"}
    )
    offers = [
        {"id": "good", "quality": 0.8, "genre": "books"},
        {"id": "poor", "quality": -0.8, "genre": "games"},
        {"id": "odd", "quality": None, "genre": "toys"},
    ]
    for order in (offers, offers[::-1]):
        chosen = [policy.act({"taste": word}, candidates=order) for word in ("books", "games")]
        assert chosen == ["good", "poor"]
    export_policy(policy, "pt2", tmp_path / "policy.pt2")  # it checks the file against the policy


@pytest.mark.slow
@pytest.mark.parametrize("name", ["dr", "tree"])
def test_onnx_takes_every_kind_of_part(name, fit, tmp_path, monkeypatch):
    def evenly(misses, weight):
        return dict.fromkeys(misses, 1 / len(misses))

    monkeypatch.setattr("offbeat.algos.one_step.fitting.rewards.best_shares", evenly)
    pq.write_table(pa.table(shop()), tmp_path / "log.parquet")
    roles = {"obs": ["taste"], "action": ["id"], "candidates": ["offers"]}
    export_policy(
        fit({}, name, data={"columns": roles, "on_missing": "fill"}), "onnx", tmp_path / "shop.onnx"
    )
    (tmp_path / "log.parquet").unlink()
    export_policy(fit(slopes(), name, "other"), "onnx", tmp_path / "slopes.onnx")


def test_regressions_scores_are_rewards_in_the_logs_units(fit):
    logits = fit(slopes(), "regression").distribution([[1.0, 0]])[0].logits
    assert logits[0].tolist() == pytest.approx([100, 110, 90], abs=1.5)


@pytest.mark.parametrize(("name", "is_logged"), [("regression", 0), ("dr", 1), ("tree", 0)])
def test_it_keeps_off_an_action_where_the_log_never_tries_it(name, is_logged, fit):
    random = np.random.default_rng(0)
    x = random.uniform(-1, 1, 1000)
    action = random.integers(2, size=1000) * (x < 0)
    log = {"obs": x, "action": action, "reward": action * (2 + x) + random.normal(0, 0.3, 1000)}
    log |= {"propensity": np.where(x < 0, 0.5, 1)} if is_logged else {}
    policy = fit(log, name)
    assert policy.act([[-0.8], [-0.2], [0.2], [0.8]]).tolist() == [1, 1, 0, 0]
    assert policy.distribution([0.8])[0].logits.isfinite().all()


@pytest.mark.parametrize("name", ["dr", "tree"])
def test_a_forbidden_action_gives_way_to_the_next_best(name, fit):
    log = slopes()
    mask = np.random.default_rng(1).random((900, 3)) < 0.7
    mask[np.arange(900), log["action"]] = True
    policy = fit(log | {"action_mask": mask}, name)
    masks = np.array([[1, 1, 1], [1, 0, 1], [0, 0, 1]], bool)
    assert policy.act([[1.5, 0]] * 3, masks).tolist() == [1, 0, 2]
    assert (policy.distribution([[1.5, 0]] * 3, masks)[0].logits.isinf().numpy() == ~masks).all()


def test_a_leaf_puts_the_best_action_first_though_it_is_seldom_allowed(fit):
    random, mask = np.random.default_rng(0), np.ones((900, 3), bool)
    mask[:, 0] = random.random(900) < 0.15
    action = (random.random((900, 3)) * mask).argmax(1)
    reward = np.choose(action, [12, 10, 0]) + random.normal(0, 0.3, 900)
    policy = fit(
        {"obs": np.ones(900), "action": action, "action_mask": mask, "reward": reward}, "tree"
    )
    masks = np.array([[1, 1, 1], [0, 1, 1]], bool)
    assert policy.act([[1.0]] * 2, masks).tolist() == [0, 1]


@pytest.mark.parametrize(("name", "level"), [("tree", 0), ("regression", 1e10)])
def test_an_untried_action_does_not_win_a_tie(name, level, fit):
    random = np.random.default_rng(0)
    x = random.uniform(-1, 1, 1000)
    action = np.where(x < 0, random.integers(2, size=1000), 1)
    clicks = (action == 0) & (random.random(1000) < 0.2)
    policy = fit({"obs": x, "action": action, "reward": level + 1.0 * clicks}, name)
    assert policy.act([[-0.8], [-0.2], [0.2], [0.8]]).tolist() == [0, 0, 1, 1]


def test_the_printed_tree_words_a_boolean_and_owns_up_to_limits(job_of):
    member, action = np.arange(200) % 4 < 2, np.arange(200) % 2 * 20
    log = {"member": member, "action": action, "reward": member == (action == 20)}
    roles = {"columns": {"obs": ["member"]}}
    job = job_of(log, "tree", data=roles, actions={"action": {"max": 15}})
    lines = Trainer(job).fit()["policy_text"].splitlines()
    assert lines[:2] == ["if member is false:", "    choose 0  (50% of rows)"]
    assert lines[-1] == "The limits apply on top: the nearest allowed action is taken."


@pytest.mark.parametrize("name", ["regression", "tree"])
def test_weights_count(name, fit):
    action, is_heavy = np.arange(600) % 2, np.arange(600) % 10 < 2
    log = {"obs": np.ones(600), "action": action, "reward": action * np.where(is_heavy, 1.0, -1)}
    policy = fit(log | {"w": 1 + 19.0 * is_heavy}, name, data={"columns": {"weight": ["w"]}})
    assert policy.act([1.0]) == 1


@pytest.mark.parametrize("model", ["linear", "trees"])
def test_a_log_beyond_the_sample_is_learned_whole(model, fit, monkeypatch):
    monkeypatch.setattr(rows, "_MOST_ROWS", 150)
    monkeypatch.setattr(descent, "_MOST_STEPS", 240)
    algo = {"name": "regression", "models": [model], "min_support": 0}
    policy = fit(slopes(3000), algo, window_rows=512, engine="local")
    logits = policy.distribution([[1.0, 0], [-1, 0]])[0].logits.flatten()
    assert logits.tolist() == pytest.approx([100, 110, 90, 100, 90, 90], abs=1.5)


@pytest.mark.parametrize(
    ("name", "log"),
    [
        ("dr", {"obs": [0.0, 1], "action": ["a", "b"], "reward": [0.0, 1]}),
        ("tree", {"obs": np.arange(40.0), "action": ["a"] * 40, "reward": np.arange(40.0)}),
        ("tree", {"obs": np.arange(40.0), "action": ["a", "b"] * 20, "reward": np.zeros(40)}),
        ("dr", {"action": ["a", "b"] * 20, "reward": [0.0, 1] * 20}),
    ],
)
def test_a_bare_log_still_gives_a_policy(name, log, fit):
    policy = fit(log, name)
    assert policy.distribution([0.0] * ("obs" in log))[0].logits.isfinite().all()


def test_a_seed_fixes_the_result_and_a_resume_keeps_it(job_of):
    def weights(out, **settings):
        job = job_of(slopes(300), "regression", out, holdout=0.2, resume=True, **settings)
        result = Trainer(job).fit()
        assert result["updates"] == 1 and "held_out/action_agreement" in result["metrics"]
        return result["weights_sha256"]

    first, state = weights("a"), torch.get_rng_state()
    assert first == weights("a", updates=50) == weights("b") != weights("c", seed=1)
    assert torch.equal(state, torch.get_rng_state())
    with pytest.raises(InputError, match="its fit is done, but seed was 0"):
        weights("a", seed=1)


def test_an_interrupted_fit_is_done_again(job_of, monkeypatch):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    job = job_of(slopes(300), "regression", resume=True)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(descent.SmoothFit, "held_out", interrupt)
        Trainer(job).fit()
    assert json.loads((job.out / "result.json").read_text())["status"] == "stopped"
    assert Trainer(job).fit()["status"] == "finished"


def test_the_tree_is_printed_in_the_logs_names_and_units(tmp_path, capsys):
    random = np.random.default_rng(0)
    age, plan = random.integers(18, 80, 1500), random.choice(["basic", "plus", "pro"], 1500)
    offer = random.choice(["none", "coupon", "call"], 1500)
    best = np.where(plan == "pro", "call", np.where(age <= 37, "coupon", "none"))
    path = write_log(
        tmp_path / "log.parquet", age=age, plan=plan, action=offer, reward=offer == best
    )
    flags = "--one-step --column obs=age,plan --algo tree --updates 9 --set mlflow.enabled=false"
    cli(["train", str(path), "--out", str(tmp_path / "run"), *flags.split()], standalone_mode=False)
    lines = [line.partition("  (")[0] for line in capsys.readouterr().out.splitlines()]
    assert lines[2:9] == [
        "if plan is 'pro':",
        "    choose call",
        "else:",
        "    if age <= 37:",
        "        choose coupon",
        "    else:",
        "        choose none",
    ]


def test_a_sweep_mixes_them_with_other_algorithms(tmp_path):
    result = Sweep(
        data={"source": str(write_log(tmp_path / "log.parquet", **slopes(300))), "one_step": True},
        algo={"models": ["linear"], **QUICK},
        sweep={"grid": [{"algo.name": "tree", "seed": [0, 1]}, {"algo.name": "bc"}]},
        updates=5,
        engine="local",
        out=tmp_path / "sweep",
        mlflow={"enabled": False},
    ).run()
    found = [(member["status"], member["updates"]) for member in result["members"]]
    assert found == [("finished", 1), ("finished", 1), ("finished", 5)]


@pytest.mark.parametrize(
    ("log", "settings", "words"),
    [
        (random_log([5] * 4, discrete=True), {"data": {"one_step": False}}, "pass --one-step"),
        (slopes(20) | {"action": np.linspace(0, 1, 20)}, {}, "takes discrete or candidates"),
        (slopes(20), {"learners": 2}, "cannot take --learners"),
        (slopes(20), {"init_from": "earlier"}, "cannot take --init-from"),
        (slopes(20), {"prelearner": {"history": 2}}, "cannot take prelearner.history"),
    ],
)
def test_what_it_cannot_do_is_refused_at_the_start(log, settings, words, job_of):
    job = job_of(log, "dr", **settings)
    with pytest.raises(InputError, match=words):
        Trainer(job).fit()
    assert not job.out.exists()


@pytest.mark.parametrize("name", ONE_STEP)
def test_settings_round_trip_and_a_torch_learner_declines(name, tmp_path):
    algorithm = from_settings({"name": name, "models": ["trees"], "folds": 3})
    assert from_settings(to_settings(algorithm)) == algorithm
    data = OfflineData(write_log(tmp_path / "log.parquet", **slopes(20)), one_step=True)
    with pytest.raises(InputError, match="no gradient updates"):
        TorchLearner(algorithm, data.spec)
