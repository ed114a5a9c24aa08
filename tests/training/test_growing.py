"""Under --init-from, new categories and actions get room, and the old keep their weights."""

import numpy as np
import pandas as pd
import pytest
import torch

from offbeat import InputError, Trainer, load_policy
from offbeat.algos.nets.growing import Growth
from offbeat.algos.nets.networks import Critics
from offbeat.algos.nets.observation import Observation
from offbeat.core.spaces import Discrete, Field, MultiDiscrete, ObservationSpace
from offbeat.core.spec import DataSpec
from tests.algos.toys import small

pytestmark = pytest.mark.filterwarnings("ignore:.*plays 2 actions", "ignore:.*action masks")
ROWS = 240


def log_of(space, is_later):
    """The later log has a word that sorts first, lacks an old one, and has a new action."""
    random = np.random.default_rng(is_later)

    def words(*both):
        return random.choice(both[is_later].split(), ROWS)

    log = pd.DataFrame({"episode_id": np.arange(ROWS) // 6, "reward": random.normal(size=ROWS)})
    log["obs_road"], log["obs_x"] = words("dry icy wet", "damp dry wet"), random.normal(size=ROWS)
    log["obs_sky"] = words("fog sun", "fog rain sun")
    choice, amount = words("brake pass", "brake coast pass"), random.uniform(1, 2, ROWS)
    if space in ("few items", "many items"):
        count = {"few items": (3, 20), "many items": (18, 25)}[space][is_later]
        lists = [random.permutation(count)[:3] for _ in range(ROWS)]
        log["items"] = [[{"sku": n, "kind": f"k{n}", "size": n % 2} for n in own] for own in lists]
        return log.assign(sku=[own[0] for own in lists])
    masks = {"action": random.integers(2 + is_later, size=ROWS)}
    return log.assign(
        **{
            "discrete": {"action": choice},
            "masked": masks | {"action_mask": [[1] * (2 + is_later)] * ROWS},
            "multi": {"action_a": choice, "action_b": words("y z", "x y z")},
            "continuous": {"action": amount},
            "mixed": {"action_mg": amount + 3 * (choice == "coast"), "action_form": choice},
        }[space]
    )


CASES = [
    ("iql", "discrete", {}),
    ("iql", "mixed", {}),
    ("cql", "masked", {}),
    ("iql", "few items", {}),
    ("rebrac", "continuous", {"algo__encoder": "offbeat.algos.nets.encoders:Waves"}),
    *(
        pytest.param(*case, marks=pytest.mark.slow)
        for case in [
            *((name, "discrete", {}) for name in ("bc", "marwil", "bcq", "dt", "spibb")),
            *((name, "continuous", {}) for name in ("td3bc", "awac", "cql", "td3awr", "dt")),
            *((name, "continuous", {}) for name in ("flowbc", "ifql", "fql")),
            ("iql", "multi", {"prelearner__history": 2}),
            ("bc", "discrete", {"prelearner__chunk": 2}),
            ("cql", "many items", {}),
        ]
    ),
]


@pytest.mark.parametrize(("name", "space", "more"), CASES)
def test_it_starts_by_acting_as_it_did_and_then_trains(make_job, tmp_path, name, space, more):
    def job(is_later, **settings):
        (log := log_of(space, is_later)).to_parquet(file := tmp_path / f"{is_later}.parquet")
        columns = {"candidates": "items", "action": "sku"} if "items" in space else {}
        data = {"source": str(file), "columns": columns}
        algo = {"name": name, "hidden": [8]}
        return log, make_job(str(is_later), data=data, algo=algo, updates=10, **more, **settings)

    log, first = job(False)
    Trainer(first).fit()
    with Trainer(later := job(True, init_from=first.out)[1]) as trainer:
        before, grown = load_policy(first.out), trainer.policy()
        trainer.fit()
    assert grown.spec.observations.fields[0].categories == ("dry", "icy", "wet", "damp")
    for row in log[:40].to_dict("records") if name != "spibb" else ():  # which counts afresh
        given = [
            {"mask": [1] * each.spec.actions.size} if space == "masked" else {}
            for each in (before, grown)
        ]
        was, now = (
            each.episode().act(row, **own) for each, own in zip((before, grown), given, strict=True)
        )
        assert now == pytest.approx(was, abs=1e-5)
    assert Trainer(later.model_copy(update={"resume": True, "updates": 12})).fit()["updates"] == 12


def test_a_new_word_and_a_new_action_are_learned(make_job, tmp_path):
    def train(out, best, **settings):
        words = np.random.default_rng(0).choice(list(best), 600)
        log = pd.DataFrame({"obs_word": words, "action": [best[each] for each in words]})
        data = {"source": log, "one_step": True}
        Trainer(job := make_job(out, data=data, algo="bc", updates=150, **settings)).fit()
        return load_policy(job.out).act(pd.DataFrame({"obs_word": list(best)})).tolist()

    assert train("first", {"web": "none", "app": "small"}) == ["none", "small"]
    best = {"web": "none", "app": "small", "tv": "big"}
    assert train("later", best, init_from=tmp_path / "first") == ["none", "small", "big"]


def test_a_critic_of_several_choices_keeps_its_values():
    def spec(words, *labels):
        fields = Field("word", categories=tuple(words)), Field("x")
        actions = MultiDiscrete(tuple(Discrete(tuple(each)) for each in labels))
        return DataSpec(ObservationSpace(fields), actions)

    algorithm, before, after = small("iql"), spec("ab", "pq", "yz"), spec("abc", "opq", "yz")
    old, new = (Critics(each, algorithm) for each in (before, after))
    weights = {key: each.numpy() for key, each in old.state_dict().items()}
    growth = Growth(algorithm, before, after)
    grown = {k: growth.grown("critics", k, weights, v.numpy()) for k, v in new.state_dict().items()}
    new.load_state_dict({key: torch.tensor(each) for key, each in grown.items()})
    obs, action = Observation(torch.tensor([[0, 0.5], [1, -2]])), torch.tensor([[0, 1], [1, 0]])
    assert growth.added == ["word=c", "action[0]=o"]
    torch.testing.assert_close(new(obs, action + torch.tensor([1, 0])), old(obs, action))


def test_numbers_cannot_follow_words(make_job, tmp_path):
    log = log_of("discrete", False)
    Trainer(first := make_job("first", data={"source": log})).fit()
    with pytest.raises(InputError, match=r"actions that are .*brake, pass.*but this data has"):
        Trainer(
            make_job(data={"source": log.assign(action=log.index % 2)}, init_from=first.out)
        ).fit()
