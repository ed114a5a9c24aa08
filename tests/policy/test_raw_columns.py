"""Policies that derive, fill and clip their observations, in every way of using one."""

import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from offbeat import InputError, OfflineData, Policy, TorchLearner, export_policy, load_policy
from offbeat.core.environments import EnvFacts
from offbeat.core.preprocessing import Derivation, Filling
from offbeat.core.scalers import Scalers, standardise_observations, unit_actions
from offbeat.core.spaces import Continuous, Discrete, Field, ObservationSpace
from offbeat.core.spec import DataSpec
from offbeat.datasets.streaming.blocks import blocks_of
from offbeat.deployment.predicting import predict
from offbeat.deployment.requests import Responder
from offbeat.evaluation.candidates import Trained
from offbeat.evaluation.rollouts import policy_controller, roll_out
from offbeat.policy.export import expectations
from offbeat.prelearners.episodes import Episodes
from offbeat.prelearners.refilling import Refilling
from tests.algos.toys import small
from tests.policy.policies import assert_same_actions, policy_of

ROWS, LENGTH = 120, 12
OPTIONS = {
    "columns": {"obs": "temp,dose,night,spend,-cost,request.size,lab,promo"},
    "derive": {
        "dose": "dose / kilos",
        "night": "hour(seen) >= 12",
        "spend": "(share > 0.1)::INT * request.items[1]",
        "reward": "gain * 2",
    },
    "on_missing": {"temp": "median", "lab": 7.0},
}


def records(seed=0):
    random = np.random.default_rng(seed)

    def maybe(value):
        return None if random.random() < 0.25 else value

    rows = [
        {
            "episode_id": row // LENGTH,
            "temp": maybe(round(random.normal(20), 2)),
            "dose": maybe(round(random.uniform(1, 9), 2)),
            "kilos": int(random.integers(50, 90)),
            "seen": f"2024-01-31T{random.integers(24):02d}:30:00",
            "share": [0.1, 0.05, 0.3][row % 3],
            "cost": round(random.uniform(), 2),
            "request": {"size": round(random.normal(), 2), "items": [row % 5, 2]},
            "lab": maybe([round(random.normal(), 2), 1.0]),
            "promo": maybe("ab"[row % 2]),
            "action": round(random.uniform(-1, 1), 2),
            "gain": round(random.normal(), 2),
            "terminated": row % LENGTH == LENGTH - 1,
        }
        for row in range(ROWS)
    ]
    rows[30]["temp"] = -9999.0
    return rows


def written(path, rows):
    if path.suffix == ".jsonl":  # a sparse one
        lines = ({key: cell for key, cell in row.items() if cell is not None} for row in rows)
        path.write_text("".join(f"{json.dumps(line)}\n" for line in lines))
    elif path.suffix == ".csv":
        pd.DataFrame(rows).map(lambda c: json.dumps(c) if isinstance(c, dict) else c).to_csv(
            path, index=False
        )
    else:
        table = pa.Table.from_pylist(rows)
        own = {"share": pa.float32(), "seen": pa.timestamp("us")}
        pq.write_table(
            table.cast(pa.schema((f.name, own.get(f.name, f.type)) for f in table.schema)), path
        )
    return str(path)


def policy_for(spec, name="bc", history=1):
    spec = replace(spec, observations=replace(spec.observations, history=history))
    learner = TorchLearner(small(name), spec)
    acting = {name: learner.networks[name] for name in learner.algorithm.acts_with(spec)}
    obs = standardise_observations(spec) if spec.statistics.obs.count else None
    action = unit_actions(spec.actions) if isinstance(spec.actions, Continuous) else None
    return Policy(learner.algorithm, spec, acting, Scalers(obs, action))


def judged(policy, data):
    """Its actions on the prepared rows, by the position of each in the file."""
    [episodes] = (block.load() for block in blocks_of(data.members, data.spec, False))
    found = Trained(policy, data.spec, False, "it").choose(episodes, "", None)
    cost = [field.name for field in data.spec.observations.fields].index("-cost")
    return episodes["obs"][:, cost : cost + 2], unit_actions(data.spec.actions).invert(found)


def assert_judged_as(policy, data, rows, expected):
    keys, found = judged(policy, data)
    given = np.float32([[-row["cost"], row["request"]["size"]] for row in rows])
    assert_same_actions(found[np.lexsort(keys.T)], expected.reshape(-1, 1)[np.lexsort(given.T)])


def predicted(policy, file, **options):
    result = predict(policy, [file], f"{file}.out.parquet", **options)
    return pq.read_table(result["out"])["predicted_action"].to_pylist()


def asked(responder, **request):
    return responder.answer([responder.parse(json.dumps(request).encode())])[0]


@pytest.fixture
def data(tmp_path):
    return OfflineData(written(tmp_path / "log.parquet", records()), **OPTIONS)


def test_every_way_of_acting_agrees_with_the_prepared_rows(tmp_path, data):
    policy_for(data.spec).save(tmp_path / "policy")
    policy, rows = load_policy(tmp_path / "policy"), records()
    assert json.loads((tmp_path / "policy/policy.json").read_text())["format_version"] == 2
    assert policy.scalers.obs.fences
    expected = policy.act(rows)
    assert len(np.unique(expected)) == ROWS
    assert_judged_as(policy, data, rows, expected)
    assert_same_actions(policy.act(pd.DataFrame(rows)), expected)
    assert_same_actions(policy.act(pd.read_parquet(tmp_path / "log.parquet")), expected)
    episode = policy.episode()
    sparse = [{key: cell for key, cell in row.items() if cell is not None} for row in rows[:LENGTH]]
    assert_same_actions([episode.act(row) for row in sparse], expected[:LENGTH])
    tomorrow = [{k: c for k, c in row.items() if k not in ("gain", "action")} for row in rows]
    for suffix, options in ((".parquet", OPTIONS), (".csv", OPTIONS), (".jsonl", {})):
        file = written(tmp_path / f"tomorrow{suffix}", tomorrow)
        assert_same_actions(np.ravel(predicted(policy, file, **options)), expected.ravel())

    log = tmp_path / "decisions.jsonl"
    assert_same_actions(asked(Responder(policy, False, log), obs=tomorrow)["action"], expected)
    derive = OPTIONS["derive"] | {"reward": "1"}
    again = OfflineData(log, one_step=True, **OPTIONS | {"derive": derive})
    assert_judged_as(policy, again, rows, expected)


def test_derived_columns_may_be_given_but_a_replaced_name_means_the_raw_one(data):
    policy, row = policy_for(data.spec), records()[1] | {"dose": 6.0, "kilos": 60, "temp": 20.0}
    row |= {"lab": [0.5, 1.0], "promo": "a", "seen": "2024-01-31 13:00", "share": 0.3}
    array = [20.0, 0.1, 1, 1, -row["cost"], row["request"]["size"], 0.5, 1.0, "a"]
    direct = {key: cell for key, cell in row.items() if key != "seen"} | {"night": True}
    assert_same_actions(policy.act(row), policy.act(array))
    assert_same_actions(policy.act(pd.Series(row)), policy.act(array))
    assert_same_actions(policy.act(direct), policy.act(array))
    assert_same_actions(policy.act(row | {"temp": 1e9}), policy.act(row | {"temp": 1e5}))
    for blank in ("", np.nan, pd.NA):
        assert policy.act(row | {"promo": blank}) == policy.act(row | {"promo": None})
    with pytest.raises(InputError, match="--derive dose fails: Division by zero"):
        policy.act(row | {"kilos": 0})
    with pytest.raises(InputError, match="'noon' in the column seen is not an ISO 8601 time"):
        policy.act(row | {"seen": "noon"})
    with pytest.raises(InputError, match="kilos holds lists"):
        policy.act(row | {"kilos": [[60, 70], None]})
    with pytest.raises(InputError, match="has only other"):
        policy.act({"other": 1})
    with pytest.warns(UserWarning, match="lacks temp.*much like it"):
        policy.act({key.replace("temp", "Temp"): cell for key, cell in row.items()})


def test_predict_takes_other_names_new_expressions_and_a_filter(tmp_path, data):
    policy, rows = policy_for(data.spec), records()
    expected = policy.act(rows).ravel()
    renamed = {"temp": "heat", "kilos": "half"}
    other = [{renamed.get(k, k): c / 2 if k == "kilos" else c for k, c in r.items()} for r in rows]
    options = OPTIONS | {
        "columns": {"obs": OPTIONS["columns"]["obs"].replace("temp", "heat")},
        "derive": OPTIONS["derive"] | {"kilos": "half * 2"},
        "where": "episode_id > 0",
    }
    file = written(tmp_path / "other.csv", other)
    result = predict(policy, [file], str(tmp_path / "out"), **options)
    assert (result["rows"], result["dropped"]) == (ROWS - LENGTH, LENGTH)
    table = pq.read_table(tmp_path / "out")
    assert table.column_names == [*other[0], "predicted_action"]
    assert_same_actions(np.ravel(table["predicted_action"].to_pylist()), expected[LENGTH:])
    with pytest.raises(InputError, match=r"other\.csv, row \d+, column .*empty"):
        predicted(policy, file, **options | {"on_missing": "error"})
    with pytest.raises(InputError, match="needs a column for each of temp, dose"):
        predicted(policy, file, **options | {"columns": {"obs": "heat"}})


@pytest.mark.parametrize("history", [1, 3])
def test_the_last_known_value_is_carried_wherever_there_is_an_episode(tmp_path, data, history):
    rules = {"on_missing": {"temp": "last", "lab": "last"}}
    own = OfflineData(tmp_path / "log.parquet", **OPTIONS | rules)
    policy, rows = policy_for(own.spec, history=history), records()
    responder, expected = Responder(policy, False, None), []
    for at, row in enumerate(rows):
        if not (step := at % LENGTH):
            episode, state = policy.episode(), {}
        expected.append(episode.act(row))
        if at < 2 * LENGTH:
            window = rows[at - min(step, history - 1) : at + 1]
            answer = asked(responder, obs=window if history > 1 else row, state=state)
            state = json.loads(json.dumps(answer["state"], allow_nan=False))
            assert_same_actions(answer["action"], expected[-1])
    assert_judged_as(policy, own, rows, np.array(expected))
    assert_judged_as(policy, data, rows, np.array(expected))  # which was filled otherwise
    alone = rows[0] | {"temp": None}
    alone = [alone] * history if history > 1 else alone
    with pytest.warns(UserWarning, match=r"temp.* is missing.*policy\.episode"):
        policy.act(alone)
    with pytest.raises(InputError, match='needs "state"'):
        asked(responder, obs=alone)


@pytest.mark.parametrize("seed", range(5))
def test_refilled_rows_are_those_that_the_other_rules_would_have_given(seed):
    random, lengths = np.random.default_rng(seed), [7, 1, 12]
    raw = np.where(random.random((2, 20, 3)) < 0.4, np.nan, random.normal(size=(2, 20, 3)))

    def filled(filling):
        known = pd.DataFrame(raw[0]).groupby(np.repeat([0, 1, 2], lengths)).ffill().to_numpy()
        return {"obs": filling.apply(raw[0], known), "next_obs": filling.apply(raw[1], known)}

    def some():
        return tuple(np.flatnonzero(random.random(3) < 0.5).tolist())

    own, wanted = Filling((1.0, 2.0, 3.0), some(), (0, 1, 2)), Filling((7.0,) * 3, some(), some())
    found = Refilling(own, wanted, (0, 1, 2)).apply(Episodes.of(lengths, **filled(own)))
    np.testing.assert_equal(dict(found.columns), filled(wanted))


def test_mixed_logs_take_the_first_filling_and_need_the_same_marks(tmp_path):
    from offbeat import Log

    def log(name, x):
        table = pa.table(
            {"obs": pa.array(x, pa.float64()), "action": [0, 1] * 2, "reward": [1] * 4}
        )
        pq.write_table(table, tmp_path / name)
        return Log(tmp_path / name)

    first, other = log("a.parquet", [1, 1, 1, None]), log("b.parquet", [5, 5, 5, None])
    data = OfflineData([first, other], one_step=True, on_missing="fill")
    obs = np.vstack([block.load()["obs"] for block in blocks_of(data.members, data.spec, False)])
    assert obs[obs[:, 1] == 1].tolist() == [[1, 1]] * 2
    whole = log("c.parquet", [5, 5, 5, 6])
    with pytest.raises(InputError, match=r"cannot be mixed.*on_missing"):
        OfflineData([first, whole], one_step=True, on_missing="fill")
    assert (
        OfflineData([first, whole], one_step=True, on_missing={"obs": 0}).spec.observations.size
        == 2
    )


def test_a_run_from_another_keeps_its_filling_and_its_marks(tmp_path, make_job):
    from offbeat import Trainer

    def trained(name, rows, **settings):
        log = {"source": written(tmp_path / f"{name}.parquet", rows), **OPTIONS}
        Trainer(make_job(name, data=log, updates=2, **settings)).fit()
        return load_policy(tmp_path / name)

    first = trained("first", records())
    rows = [row | {"dose": 1.5, "cost": None if row["gain"] > 1 else 1.0} for row in records(1)]
    later = trained("later", rows, init_from=str(tmp_path / "first"), holdout=0.3)
    assert (later.spec.observations, later.scalers) == (first.spec.observations, first.scalers)


@pytest.mark.parametrize("kind", ["pt2", pytest.param("onnx", marks=pytest.mark.slow)])
@pytest.mark.parametrize("history", [1, pytest.param(3, marks=pytest.mark.slow)])
def test_an_export_fills_carries_clips_and_says_what_it_expects(tmp_path, data, kind, history):
    space = data.spec.observations
    space = replace(space, filling=replace(space.filling, carried=(0, 6)))
    policy = policy_for(replace(data.spec, observations=space), history=history)
    metadata = export_policy(policy, kind, tmp_path / f"p.{kind}")  # which checks that they agree
    assert list(metadata["inputs"]) == ["obs", "state.last_known"]
    assert metadata["inputs"]["obs"]["shape"][-1] == 9
    assert "  dose = dose / kilos" in expectations(
        json.loads(json.dumps(metadata, allow_nan=False))
    )


def mlflow_model(policy, folder):
    import mlflow

    from offbeat.tracking.sinks.mlflow_model import log_policy

    policy.save(folder)
    client = mlflow.MlflowClient()
    run = client.create_run(client.create_experiment(folder.name, f"{folder}-artifacts"))
    return mlflow.pyfunc.load_model(log_policy(client, run, folder, 0))


@pytest.mark.slow
def test_the_mlflow_model_takes_raw_columns_or_none(tmp_path, data):
    policy, rows = policy_for(data.spec), records()[:20]
    frame = pd.DataFrame(rows).assign(**{"request.size": [r["request"]["size"] for r in rows]})
    model = mlflow_model(policy, tmp_path / "derived")
    assert_same_actions(model.predict(frame), policy.act(rows))
    assert_same_actions(model.predict(frame[:1]), policy.act(rows[:1]))
    blind = policy_for(DataSpec(ObservationSpace(()), Discrete(("a", "b"))))
    assert mlflow_model(blind, tmp_path / "blind").predict(frame).tolist() == [blind.act({})] * 20


def test_a_rollout_derives_from_what_the_environment_gives():
    plain = policy_for(DataSpec(ObservationSpace.vector(4), Discrete((0, 1))))
    derivation = Derivation((("obs", "list_reverse(obs)"),), (("obs", '["float32"]'),))
    space = ObservationSpace((Field("obs", (4,)),), derivation=derivation)
    policy = Policy(plain.algorithm, DataSpec(space, plain.spec.actions), plain.networks, Scalers())
    env = EnvFacts.read("CartPole-v1")
    [rollout] = roll_out(env, policy_controller(policy, env, sample=True, seed=0), 1, 0)
    seen = np.array(rollout.observations[:-1])[:, ::-1]
    assert_same_actions(rollout.log_probs, plain.log_prob(seen, rollout.actions))


@pytest.mark.parametrize("actions", [Discrete(("a", "b")), Continuous.unit(2)], ids=str)
def test_a_policy_with_no_context_acts(tmp_path, actions):
    policy = policy_for(DataSpec(ObservationSpace(()), actions))
    one = policy.act({})
    for obs in (None, [], np.zeros(0), {"other": 1}):
        assert_same_actions(policy.act(obs), one)
    assert_same_actions(policy.episode().act(None), one)
    for batch in ([{}, {}], np.zeros((2, 0)), pd.DataFrame({"id": [1, 2]})):
        assert_same_actions(policy.act(batch), [one, one])
    assert_same_actions(asked(Responder(policy, False, tmp_path / "log"))["action"], one)
    assert_same_actions(predicted(policy, written(tmp_path / "t.csv", records()[:2])), [one, one])
    if isinstance(actions, Continuous):
        export_policy(policy, "pt2", tmp_path / "p.pt2")
        program = torch.export.load(tmp_path / "p.pt2").module()
        assert_same_actions(program(torch.zeros(2, 0)).numpy(), [one, one])


def test_the_pair_that_reset_returns_is_named(data):
    for policy, obs in [
        (policy_of("bc", "discrete"), np.zeros(4)),
        (policy_for(data.spec), records()[0]),
    ]:
        for act in (policy.act, policy.episode().act):
            with pytest.raises(InputError, match=r"\(obs, info\) pair that env\.reset\(\)"):
                act((obs, {}))
        assert len(policy.act((obs, obs))) == 2


def test_a_policy_that_needs_nothing_new_is_stored_as_before(tmp_path):
    policy_of("bc", "words").save(tmp_path / "policy")
    text = (tmp_path / "policy/policy.json").read_text()
    assert json.loads(text)["format_version"] == 1
    assert not any(key in text for key in ("fences", "filling", "derivation"))


@pytest.mark.parametrize("derive", [{}, {"open": "{'go': x > 0, 'stay': x < 2}"}], ids=str)
def test_a_mask_may_leave_keys_out_or_be_derived(tmp_path, derive):
    masks = {0: {"stay": True}, 1: {"go": True, "stay": True}, 2: {"go": True}}
    rows = [{"x": x} | ({} if derive else {"open": masks[x]}) for x in (1, 0, 2, 1)]
    log = [
        row | {"action": a, "reward": 1} for row, a in zip(rows, ["go", "stay"] * 2, strict=True)
    ]
    options = {"columns": {"obs": "x", "mask": "open"}, "derive": derive, "one_step": True}
    policy = policy_for(OfflineData(written(tmp_path / "log.jsonl", log), **options).spec)
    assert [policy.act(row) for row in rows[1:3]] == ["stay", "go"]
    assert policy.act(pd.DataFrame(rows))[1:3].tolist() == ["stay", "go"]
    assert asked(Responder(policy, False, None), obs=rows[1:3])["action"] == ["stay", "go"]
    assert predicted(policy, written(tmp_path / "new.jsonl", rows))[1:3] == ["stay", "go"]
