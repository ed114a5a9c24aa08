"""Candidates, named actions, limits and exploration, in every form that a policy takes."""

import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from offbeat import InputError, TorchLearner, export_policy, load_policy
from offbeat.core.spaces import CandidateSet, Field, ObservationSpace
from offbeat.core.spec import DataSpec, Limit
from offbeat.deployment.requests import Responder
from offbeat.policy import deciding
from offbeat.policy.naming import each_row
from tests.algos.toys import raw_items, raw_observations, small
from tests.policy.policies import SHIPPING_SPECS, policy_of

OBS = np.random.default_rng(0).normal(size=(200, 4)).astype(np.float32)
ROWS = [{"speed": float(row[0]), "road": "wet", "at": row[1:3].tolist()} for row in OBS]


@pytest.mark.parametrize("name", ["bc", "iql", "cql", "bcq"])
@given(seed=st.integers(0, 999))
def test_the_order_of_a_list_changes_nothing_even_among_equals(name, seed):
    policy, random = policy_of(name, "candidates"), np.random.default_rng(seed)
    items = raw_items(random, 5)
    items += [item | {"sku": item["sku"] + " again"} for item in items]
    shuffled = [items[at] for at in random.permutation(10)]
    assert policy.act(OBS[0], candidates=items) == policy.act(OBS[0], candidates=shuffled)
    assert policy.rank(OBS[0], candidates=items) == policy.rank(OBS[0], candidates=shuffled)


def test_a_row_gets_the_same_candidate_however_it_is_asked(monkeypatch):
    policy, rows = policy_of("iql", "candidates"), raw_observations("candidates", 12)
    obs, lists = [row["obs"] for row in rows], [row["items"] for row in rows]
    expected = [policy.act(*row[:1], candidates=row[1]) for row in zip(obs, lists, strict=True)]
    monkeypatch.setattr(deciding, "_PLACES_AT_ONCE", 7)
    for found in (
        policy.act(obs, candidates=lists),
        policy.act(obs, candidates=list(map(json.dumps, lists))),
        policy.act(rows),
        policy.act(pd.DataFrame(rows)),
        [policy.episode().act(row) for row in rows],
        [policy.act(row, candidates=pd.DataFrame(row["items"])) for row in rows],
    ):
        assert list(found) == expected


def test_a_table_supplies_features_and_a_new_item_brings_its_own():
    policy, new = policy_of("bc", "ids"), {"sku": 99, "price": 4.0, "genre": "b"}
    ranked, chances = policy.rank(ROWS[0], candidates=[3, 11, new])
    assert sorted(ranked) == [3, 11, 99]
    assert chances[ranked.index(99)] == pytest.approx(chances[ranked.index(11)])
    assert np.exp(policy.log_prob(ROWS[0], 3, candidates=[3, 11, new])) == pytest.approx(
        chances[ranked.index(3)]
    )
    assert policy.log_prob(ROWS[0], 7, candidates=[3, 11]) == -np.inf
    whole = policy_of("bc", "catalogue")
    assert whole.act(ROWS).tolist() == whole.act(ROWS, candidates=[3, 5, 7, 11]).tolist()


@pytest.mark.parametrize(
    ("space", "candidates", "cause"),
    [
        ("ids", None, "under items in the observation"),
        ("ids", [], "from 1 to 1,000 candidates, not 0"),
        ("ids", list(range(1001)), "not 1,001"),
        ("ids", [3, 3.0], "same id twice"),
        ("ids", [3, 4], "4 is not in the policy's table"),
        ("ids", [{"price": 1}], "needs its sku"),
        ("ids", [{"sku": 3, "price": "dear"}], "price should be a finite number"),
        ("ids", [[3], [5]], "2 lists of candidates for 1 observations"),
        ("ids", 3, "are a list, not 3"),
        ("candidates", ["s1"], "lacks price"),
        ("words", [3], "takes no candidates"),
    ],
)
def test_a_wrong_list_is_refused(space, candidates, cause):
    with pytest.raises(InputError, match=cause):
        policy_of("bc", space).act(
            OBS[0] if space == "candidates" else ROWS[0], candidates=candidates
        )


@pytest.mark.parametrize("name", ["bc", "iql", "awac"])
@pytest.mark.parametrize("greedy", [True, False])
def test_an_amount_stays_within_what_was_logged_with_its_choice(name, greedy):
    action = policy_of(name, "dose").act(3 * OBS, deterministic=greedy, seed=0)
    assert list(action) == ["pace", "form", "mg"]
    ranges = {"off": (0, 0), "pill": (1, 3), "drip": (4, 10)}
    low, high = np.array([ranges[form] for form in action["form"]]).T
    assert ((low <= action["mg"]) & (action["mg"] <= high)).all()
    assert greedy or set(action["form"]) == set(ranges)


def test_a_mixed_actions_density_is_its_choices_chance_times_a_normal_in_the_logs_units():
    policy = policy_of("bc", "dose")
    head = policy.networks["actor"].head
    for weights in head.parameters():
        weights.zero_()
    pace = stats.norm(0, 1).logpdf(0.5)
    for form, mg, expected in [
        ("pill", 2.5, stats.norm(2, 1).logpdf(2.5)),
        ("drip", 5, stats.norm(7, 3).logpdf(5) + stats.norm(0.5, 0.5).logpdf(0.5) - pace),
        ("off", 0, 0),
        ("off", 1, -np.inf),
        ("patch", 0, -np.inf),
    ]:
        found = policy.log_prob(OBS[0], {"pace": 0.5, "form": form, "mg": mg})
        assert found == pytest.approx(np.log(1 / 3) + pace + expected, rel=1e-5)


def test_a_dict_action_has_its_leaves_shapes():
    policy = policy_of("td3bc", "dict")
    one, many = policy.act(OBS[0]), policy.act(OBS[:5])
    assert {name: each.shape for name, each in one.items()} == {"arms": (2, 3), "grip": (1,)}
    np.testing.assert_array_equal(many["arms"].reshape(5, 6), policy.unnamed.act(OBS[:5])[:, :6])
    assert policy.log_prob(OBS[:5], many) == pytest.approx(policy.log_prob(OBS[:5], each_row(many)))


@pytest.mark.parametrize("greedy", [True, False])
@pytest.mark.parametrize("start", [[50, 1000.5], [0, 990]])
def test_no_limit_is_ever_broken_not_even_by_rounding(greedy, start):
    episode = policy_of("bc", "set-points").episode(previous_action=start)
    rows = [row | {"speed": 9 * row["speed"]} for row in ROWS]
    actions = [episode.act(row, deterministic=greedy, seed=at) for at, row in enumerate(rows)]
    actions = np.array([start, *actions], np.float64)
    assert 20.1 <= actions[1:, 0].min() <= actions[1:, 0].max() <= 60.7
    # From below its min, the first step goes straight to that.
    changes = np.abs(np.diff(actions[int(start[0] < 20) :], axis=0)).max(0)
    assert (changes <= [3, 0.01]).all()
    assert changes == pytest.approx([3, 0.01], rel=0.05)


def test_the_observation_may_tell_the_previous_action_and_without_one_the_policy_warns():
    policy = policy_of("bc", "set-points")
    told = [row | {"previous_steam": 24, "previous_valve": 1000.2} for row in ROWS]
    assert (np.abs(policy.act(told) - [24, 1000.2]) <= [3, 0.01]).all()
    assert abs(policy.episode(previous_action=[55, 1000]).act(told[0])[0] - 24) <= 3
    with pytest.warns(UserWarning, match="previous_steam, previous_valve"):
        assert policy.act(ROWS)[:, 0].max() <= 60.7


def test_a_sample_on_its_limit_has_the_chance_of_all_that_are_clipped_to_it():
    policy = policy_of("bc", "set-points").with_spec(limits=(Limit(0, change=3.0),))
    state = {"previous_action": [50, 1000]}
    drawn = policy.act(ROWS[:1] * 20_000, deterministic=False, seed=0, state=state)
    on_both = (drawn[:, 0] > 52.999) & (drawn[:, 1] == 1001)
    chance = np.exp(policy.log_propensity(ROWS[0], drawn[on_both][0], state=state))
    assert chance == pytest.approx(on_both.mean(), abs=0.01)
    assert policy.log_propensity(ROWS[0], [54, 1000.5], state=state) == -np.inf


def test_limits_on_a_choice_forbid_labels():
    policy = policy_of("cql", "levels").exploring(1)
    for previous, allowed in {0: {0, 10}, 20: {10, 20, 30}, 30: {20, 30}, 90: {30}}.items():
        state = {"previous_action": [previous]}
        assert set(policy.act(ROWS, deterministic=False, seed=0, state=state)) == allowed
    with pytest.raises(InputError, match="no action that lies within"):
        policy.act(ROWS[0], [0, 0, 0, 0, 1], state={})


@pytest.mark.parametrize(
    ("name", "space", "given", "options"),
    [
        ("bcq", "discrete", {}, 3),
        ("bc", "masked", {"mask": [1, 0, 1]}, 2),
        ("bc", "multi-discrete", {}, 6),
        ("cql", "candidates", {"candidates": raw_items(np.random.default_rng(0), 5)}, 5),
    ],
)
def test_exploring_takes_its_share_at_random_and_states_each_chance(name, space, given, options):
    policy, obs = policy_of(name, space).exploring(0.3), np.tile(OBS[0], (8000, 1))
    drawn = policy.act(obs, deterministic=False, seed=0, **given)
    is_greedy = (drawn == policy.act(OBS[0], **given)).reshape(len(obs), -1).all(axis=1)
    expected = 0.3 / options + 0.7 * is_greedy
    np.testing.assert_allclose(np.exp(policy.log_propensity(obs, drawn, **given)), expected)
    assert is_greedy.mean() == pytest.approx(0.3 / options + 0.7, abs=0.015)
    assert len(np.unique(drawn, axis=0)) == options


def test_amounts_are_not_explored_at_random():
    with pytest.raises(InputError, match="Use --sample"):
        policy_of("bc", "dose").exploring(0.1)


@pytest.mark.parametrize("name", ["bc", "cql"])
def test_a_choice_steps_towards_the_label_that_it_cannot_reach_at_once(name):
    policy = policy_of(name, "levels")
    wanted = policy.with_spec(limits=()).act(ROWS).clip(max=30)
    for start in (0, 30):
        taken = policy.act(ROWS, state={"previous_action": [start]})
        np.testing.assert_array_equal(taken, wanted.clip(start - 10, start + 10))


@pytest.mark.parametrize(
    ("limit", "previous", "forms"),
    [
        (Limit(2, low=2), None, {"pill", "drip"}),
        (Limit(2, high=3.5), None, {"off", "pill"}),
        (Limit(2, change=1.5), 0, {"off", "pill"}),
    ],
)
def test_a_limit_never_pairs_a_choice_with_an_amount_that_the_log_did_not(limit, previous, forms):
    policy = policy_of("bc", "dose").with_spec(limits=(limit,))
    state = {} if previous is None else {"previous_action": [0, 0, previous]}
    action = policy.act(OBS / 3, deterministic=False, seed=0, state=state)
    assert set(action["form"]) == forms
    assert ((action["mg"] == 0) == (action["form"] == "off")).all()


def test_with_a_history_the_latest_previous_action_counts():
    spec = SHIPPING_SPECS["set-points"]
    spec = replace(
        spec, observations=replace(ObservationSpace((Field("previous_steam"),)), history=2)
    )
    policy = TorchLearner(small("bc"), spec).policy()
    windows = {"previous_steam": [[55, 25], [25, 55]], "previous_valve": 1000}
    assert np.abs(policy.act(windows)[:, 0] - [25, 55]).max() <= 3


def test_candidates_may_be_plain_vectors():
    space = CandidateSet((Field("features", (2,)),), "items", None, 3, first_position=1)
    policy = TorchLearner(small("bc"), DataSpec(ObservationSpace.vector(4), space)).policy()
    items = OBS[:3, :2].tolist()
    chosen = policy.act(OBS[0], candidates=[{"features": each} for each in items])
    assert policy.act(OBS[0], candidates=items) == chosen
    assert policy.act(OBS[[0, 0]], candidates=[items, items[::-1]]).tolist() == [chosen, 4 - chosen]


def asked_of(space):
    """Rows as a caller has them, and as an exported file takes them."""
    if space == "candidates":
        rows = raw_observations(space, 9)
        features, mask = np.zeros((9, 5, 3), np.float32), np.zeros((9, 5), bool)
        for at, items in enumerate(row["items"] for row in rows):
            coded = [(i["price"], i["genre"] == "b", 19 * (i["brand"] == "v")) for i in items]
            features[at, : len(items)], mask[at, : len(items)] = coded, True
        return rows, {
            "obs": np.float32([r["obs"] for r in rows]),
            "mask": mask,
            "candidates": features,
        }
    if space in ("dose", "dict", "staged"):
        return 3 * OBS[:9], {"obs": 3 * OBS[:9]}
    inputs = {"obs": np.insert(OBS[:9, :3], 1, 1, axis=1)}
    previous = {"set-points": {"steam": 30.0, "valve": 1000.5}, "levels": {"level": 10.0}}.get(
        space, {}
    )
    if previous:
        inputs["state.previous_action"] = np.float32([list(previous.values())] * 9)
    return [row | {f"previous_{k}": v for k, v in previous.items()} for row in ROWS[:9]], inputs


def leaves(actions):
    """Of one action for each row, whether it is named or not."""
    rows = [list(each.values()) if isinstance(each, dict) else [each] for each in actions]
    return [value for row in rows for part in row for value in np.ravel(part).tolist()]


@pytest.mark.parametrize(
    ("name", "space"),
    [
        ("iql", "candidates"),
        ("iql", "dose"),
        ("td3bc", "set-points"),
        pytest.param("bc", "staged", marks=pytest.mark.slow),
        pytest.param("bcq", "candidates", marks=pytest.mark.slow),
        pytest.param("cql", "catalogue", marks=pytest.mark.slow),
        pytest.param("td3bc", "dict", marks=pytest.mark.slow),
        pytest.param("bcq", "levels", marks=pytest.mark.slow),
    ],
)
@pytest.mark.slow
def test_every_form_of_the_policy_gives_the_same_actions(tmp_path, name, space):
    import mlflow
    import onnxruntime

    from offbeat.tracking.sinks.mlflow_model import log_policy

    policy, (rows, inputs) = policy_of(name, space), asked_of(space)
    policy.save(tmp_path / "policy")
    expected = [
        v if isinstance(v, str) else pytest.approx(v, 1e-5, 1e-5)
        for v in leaves(each_row(policy.act(rows)))
    ]
    assert json.loads((tmp_path / "policy" / "policy.json").read_text())["format_version"] == 3
    assert load_policy(tmp_path).spec == policy.spec
    assert leaves(each_row(load_policy(tmp_path).act(rows))) == expected

    responder, listed = (
        Responder(policy, False, None),
        rows if isinstance(rows, list) else rows.tolist(),
    )
    queries = [
        responder.parse(json.dumps({"obs": obs}).encode()) for obs in (listed[0], listed[1:])
    ]
    one, rest = responder.answer(queries)
    assert leaves([one["action"], *rest["action"]]) == expected

    mlflow.set_tracking_uri(uri := f"sqlite:///{tmp_path / 'mlflow.db'}")
    client = mlflow.MlflowClient(uri)
    run = client.create_run(client.create_experiment("models", str(tmp_path / "artifacts")))
    model = mlflow.pyfunc.load_model(log_policy(client, run, tmp_path / "policy", 0))
    mlflow.set_tracking_uri(None)
    found = model.predict(pd.DataFrame(rows) if isinstance(rows, list) else rows)
    assert leaves(found.to_dict("records") if policy.spec.names_actions else found) == expected

    metadata = export_policy(policy, "onnx", tmp_path / "p.onnx")
    export_policy(policy, "pt2", tmp_path / "p.pt2")
    by_torch = torch.export.load(tmp_path / "p.pt2").module()(*map(torch.tensor, inputs.values()))
    by_torch = by_torch if isinstance(by_torch, tuple) else [by_torch]
    for outputs in (onnxruntime.InferenceSession(tmp_path / "p.onnx").run(None, inputs), by_torch):
        pairs = zip(metadata["outputs"], map(np.asarray, outputs), strict=True)
        parts = {key: values for key, values in pairs if key.startswith("action")}
        if space == "candidates":
            parts["action"] = np.array(
                [r["items"][at]["sku"] for r, at in zip(rows, parts["action"], strict=True)]
            )
        for key in metadata.get("outputs_of_positions", ()):
            assert key == "action.form"
            parts["action.form"] = np.take(
                metadata["actions"]["choices"][-1]["labels"], parts["action.form"]
            )
        assert leaves(each_row(parts)) == expected


def test_a_server_needs_to_know_what_a_change_is_measured_from():
    responder = Responder(policy_of("bc", "set-points"), False, None)
    with pytest.raises(InputError, match='needs "state"'):
        responder.parse(json.dumps({"obs": ROWS[0]}).encode())
    state, steam = {}, []
    for row in ROWS[:30]:
        body = {"obs": row | {"speed": 9 * row["speed"]}, "state": state}
        [answer] = responder.answer([responder.parse(json.dumps(body).encode())])
        state, steam = answer["state"], [*steam, answer["action"][0]]
    assert 2.9 < np.abs(np.diff(steam)).max() <= 3


def test_a_policy_with_none_of_these_is_still_written_for_earlier_releases(tmp_path):
    policy = policy_of("bc", "set-points")
    policy.with_spec(**dict.fromkeys(("limits", "action_fields"), ())).save(tmp_path / "policy")
    stored = json.loads((tmp_path / "policy" / "policy.json").read_text())
    assert (stored["format_version"], "limits" in stored["spec"]) == (1, False)
    assert load_policy(tmp_path).spec == replace(policy.spec, limits=(), action_fields=())
