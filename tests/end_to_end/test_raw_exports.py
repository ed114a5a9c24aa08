"""From a raw export to a policy that acts on its columns, with flags alone."""

import shlex

import numpy as np
import pandas as pd
import pytest

from offbeat import load_policy
from offbeat.runtime import engines, pipelines
from tests.datasets.episode_logs import small_pieces
from tests.datasets.logs import inspected, run

QUICKLY = "--batch-size 64 --set algo.hidden=[32,32] --set mlflow.enabled=false"
RATES = {"bc": ["lr"], "cql": ["critic_lr"], "iql": ["actor_lr", "critic_lr", "value_lr"]}
PLANT = """
    --column obs=error,level --column action=steam --derive error=temp-80
    --derive 'reward=-abs(coalesce(error, 0)) - 0.02 * steam' --where "mode = 'auto'"
    --shift reward=1 --max-gap 15min --on-missing fill
"""


@pytest.fixture
def trained(tmp_path):
    """Trains the run `tmp_path / "run"`, and gives its policy."""

    def train(log, flags, algo, updates=300):
        rates = " ".join(f"--set algo.{name}=0.003" for name in RATES[algo])
        job = f"--algo {algo} --updates {updates} {rates} {QUICKLY} {flags}"
        run("train", log, *shlex.split(job), "--out", tmp_path / "run")
        return load_policy(tmp_path / "run")

    return train


def counts(log, flags):
    facts = inspected(log, *shlex.split(flags))
    names = ("transitions", "final_observations", "episodes", "terminated_episodes")
    return *(facts[name] for name in names), sum(facts["dropped"].values())


def predicted(folder, log):
    run("predict", folder / "run", log, "--out", folder / "scored.parquet")
    return pd.read_parquet(folder / "scored.parquet")


def test_a_recommenders_log_with_missing_ages_and_empty_categories(tmp_path, trained):
    random, rows, items = np.random.default_rng(0), 1200, np.array(["comic", "novel", "voucher"])
    age, taste = random.uniform(18, 70, rows), random.choice(["books", "games", None], rows)
    is_hidden, shown = random.random(rows) < 0.2, random.choice(items, rows)
    wanted = np.where(is_hidden, "voucher", np.where(pd.isna(taste), "comic", "novel"))
    log = pd.DataFrame(
        {
            "user_id": random.integers(200, size=rows),
            "age": np.where(is_hidden, np.nan, age),
            "taste": taste,
            "candidates": [[{"item_id": item, "price": 9.5} for item in items]] * rows,
            "item_id": shown,
            "propensity": 1 / 3,
            "revenue": 9.5 * (shown == wanted),
        }
    )
    log.to_parquet(path := tmp_path / "log.parquet")
    flags = "--one-step --column obs=age,taste --column action=item_id --column reward=revenue"
    flags += " --on-missing fill"
    assert counts(path, flags) == (rows, 0, rows, rows, 0)

    policy = trained(path, flags, "cql")
    median = float(log["age"].median())  # only the mark tells this age from a filled one
    assert policy.act({"age": median, "taste": "games"}) == "novel"
    assert policy.act({"age": None, "taste": "games"}) == "voucher"
    assert policy.act({"age": median, "taste": ""}) == "comic"
    log[["user_id", "age", "taste"]].to_csv(tomorrow := tmp_path / "tomorrow.csv", index=False)
    assert (predicted(tmp_path, tomorrow)["predicted_action"] == wanted).mean() > 0.95


def plant_log():
    """Six days of 100 rows, each of which begins with five in test mode."""
    random, row = np.random.default_rng(0), np.arange(600)
    temp, is_test = 80 + 3 * np.sin(row / 7) + random.normal(0, 0.3, 600), row % 100 < 5
    minutes = pd.to_timedelta(1440 * (row // 100) + 10 * (row % 100), "min")
    return pd.DataFrame(
        {
            "timestamp": pd.Timestamp("2026-03-01") + minutes,
            "mode": np.where(is_test, "test", "auto"),
            "temp": np.where(row % 37 == 9, np.nan, temp),
            "level": np.where(row % 23 == 8, np.nan, 50 + 5 * np.cos(row / 11)),
            "steam": np.where(is_test, 0, 55 - 4 * (temp - 80)),
        }
    ).round({"temp": 2, "level": 2, "steam": 2})


def test_a_plants_log_with_outages_drop_outs_and_no_reward(tmp_path, trained):
    log = plant_log()
    log.to_csv(path := tmp_path / "plant.csv", index=False)
    assert counts(path, PLANT) == (6 * 94, 6, 6, 0, 6 * 5)
    rewards = -(log["temp"] - 80).abs().fillna(0) - 0.02 * log["steam"]
    facts = inspected(path, *shlex.split(PLANT))
    assert facts["return_mean"] == pytest.approx(rewards[log.index % 100 > 5].sum() / 6)
    assert facts["warnings"] == []

    policy = trained(path, PLANT, "iql")
    assert policy.act({"temp": 78, "level": 50}) == pytest.approx(63, abs=2)
    assert policy.act({"temp": 82, "level": None}) == pytest.approx(47, abs=2)
    actions = np.hstack(predicted(tmp_path, path)["predicted_action"])
    assert len(actions) == len(log) and np.isfinite(actions).all()
    assert np.median(np.abs(actions - (55 - 4 * (log["temp"].fillna(80) - 80)))) < 1


def test_a_clinics_log_with_rare_lab_values_and_an_outcome_at_discharge(tmp_path, trained):
    """Treating helps where the creatinine, which is measured on admission, is low."""
    random, rows = np.random.default_rng(0), []
    for patient in range(300):
        creatinine = random.choice([0.8, 1.8]) + random.normal(0, 0.05)
        sex, treatments = random.choice(["F", "M"]), random.choice(["none", "high"], 2)
        outcome = (treatments[1] == "high") * (1 if creatinine < 1.3 else -1)
        rows += [
            [patient, 0, sex, creatinine, treatments[0], 0, 0],
            [patient, 1, sex, None, treatments[1], outcome, 1],
        ]
    names = ["patient", "day", "sex", "creatinine", "treatment", "outcome", "discharged"]
    pd.DataFrame(rows[::-1], columns=names).to_csv(path := tmp_path / "ward.csv", index=False)
    flags = """
        --column episode=patient --column step=day --column obs=sex,creatinine
        --column action=treatment --column reward=outcome --column terminated=discharged
        --on-missing creatinine=last
    """
    assert counts(path, flags) == (600, 0, 300, 300, 0)

    policy = trained(path, flags, "cql")
    for creatinine, right in ((0.8, "high"), (1.8, "none")):
        stay = policy.episode()
        stay.act({"sex": "F", "creatinine": creatinine})
        assert stay.act({"sex": "F", "creatinine": None}) == right


def test_a_log_in_a_folder_for_each_date(tmp_path, trained):
    """Offers paid in the app for three days, and on the web after that."""
    random, sessions = np.random.default_rng(0), 100
    for day in range(1, 6):
        step, channel = np.repeat([0, 1], sessions), random.choice(["web", "app"], sessions)
        action = random.choice(["none", "offer"], 2 * sessions)
        pays = np.tile(channel == ("app" if day <= 3 else "web"), 2)
        columns = {
            "episode_id": 1000 * day + np.tile(np.arange(sessions), 2),
            "step": step,
            "channel": np.tile(channel, 2),
            "interest": random.normal(size=2 * sessions),
            "action": action,
            "reward": (action == "offer") * np.where(pays, 1, -1),
            "terminated": step == 1,
        }
        (folder := tmp_path / f"log/date=2026-03-0{day}").mkdir(parents=True)
        pd.DataFrame(columns).to_parquet(folder / "part-0.parquet")
    (tmp_path / "log/_SUCCESS").touch()
    flags = """--column obs=channel,interest --where "date > '2026-03-03'" """
    assert counts(tmp_path / "log", flags) == (400, 0, 200, 200, 600)

    policy = trained(tmp_path / "log", flags, "cql")
    assert policy.act({"channel": "web", "interest": 0.0}) == "offer"
    scored = predicted(tmp_path, tmp_path / "log")
    assert len(scored) == 1000
    assert ((scored["predicted_action"] == "offer") == (scored["channel"] == "web")).mean() > 0.95


def test_cql_learns_to_wait_from_a_shuffled_buffer(tmp_path, trained):
    """Action 0 pays 0.5 at once, and action 1 pays 2 a step later."""
    random = np.random.default_rng(0)
    first, start = random.integers(2, size=400), np.zeros((400, 3))
    middle = np.column_stack([np.ones(400), first, random.normal(0, 0.1, 400)])
    arrays = {
        "obs": [start, middle],
        "action": [first, random.integers(2, size=400)],
        "reward": [0.5 * (1 - first), 2.0 * first],
        "next_obs": [middle, middle + 1],
        "done": [np.zeros(400, bool), np.ones(400, bool)],
    }
    order, path = random.permutation(800), tmp_path / "buffer.npz"
    np.savez(path, **{name: np.concatenate(steps)[order] for name, steps in arrays.items()})
    assert counts(path, "") == (800, 0, 400, 400, 0)
    assert trained(path, "", "cql", updates=1000).act([0, 0, 0]) == 1


@pytest.mark.parametrize(
    ("value", "rows"), [(1e6, [246]), (-9999, range(246, 1000, 25))], ids=["spike", "sentinel"]
)
def test_cloning_is_not_ruined_by_a_faulty_sensor(tmp_path, trained, value, rows):
    random = np.random.default_rng(0)
    temp, load = random.normal(20, 2, 1000), random.uniform(size=1000)
    log = pd.DataFrame({"obs_temp": temp, "obs_load": load, "action": (temp > 20) * 1})
    log.loc[list(rows), "obs_temp"] = value
    log.assign(episode=log.index // 50).to_csv(path := tmp_path / "rig.csv", index=False)
    assert any("row 246" in warning for warning in inspected(path)["warnings"])
    trained(path, "", "bc")
    assert (predicted(tmp_path, path)["predicted_action"] == log["action"]).mean() >= 0.95


@pytest.mark.slow
@pytest.mark.parametrize("rule", ["", "--on-missing level=last"])
def test_both_engines_prepare_the_same_store(tmp_path, monkeypatch, ray_running, rule):
    log, folder = plant_log(), tmp_path / "plant"
    folder.mkdir()
    for number, part in log.groupby(log.index // 130):  # so that days span files
        part.to_csv(folder / f"part-{number}.csv", index=False)
    flags = shlex.split(PLANT.replace("--on-missing fill", rule) if rule else PLANT)
    monkeypatch.setattr(engines, "IN_PROCESS_BYTES", 0)
    with small_pieces(shard_rows=60):
        received = pipelines.blocks_received
        here = inspected(folder, *flags, "--engine", "local")
        assert pipelines.blocks_received == received
        monkeypatch.setenv("OFFBEAT_CACHE", str(tmp_path / "another cache"))
        on_ray = inspected(folder, *flags, "--engine", "ray")
        assert pipelines.blocks_received > received
    assert (here["transitions"], here["episodes"]) == (6 * 94, 6)
    for fact in ("digest", "transitions", "final_observations", "dropped", "options", "warnings"):
        assert on_ray[fact] == here[fact]
