"""Images, nested observations and histories, from the file to the policy."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from offbeat import InputError, OfflineData, OfflinePreLearner, TorchLearner, load_policy
from offbeat.algos import BC, IQL
from offbeat.algos.nets.encoders import Convolutions
from offbeat.core.environments import EnvFacts
from offbeat.core.spaces import Field
from offbeat.evaluation import recording
from offbeat.evaluation.rollouts import evaluate_in_env
from offbeat.learners.feeding.batches import ToTensors
from tests.datasets.episode_logs import flat, make_episodes, prepared
from tests.end_to_end.spaces.logs import policy_from, streamed


@pytest.mark.parametrize("shape", [(12, 10), (12, 10, 3), (3, 12, 10)])
def test_images_stay_uint8_and_are_learned_from(tmp_path, shape):
    random = np.random.default_rng(0)
    is_left, frames = (
        random.integers(2, size=200),
        random.integers(60, size=(200, *shape), dtype=np.uint8),
    )
    frames.reshape(200, -1)[np.arange(200), is_left * 70] = 255
    np.savez(tmp_path / "log.npz", observations=frames, actions=is_left, rewards=np.ones(200))
    data = OfflineData(tmp_path / "log.npz")
    assert (str(data.spec.observations), data.warnings) == (f"an image of shape {shape}", [])
    tensors = ToTensors(IQL(), data.spec, torch.device("cpu"))(streamed(data))
    assert tensors["pixels"].dtype == tensors["next_pixels"].dtype == torch.uint8
    np.testing.assert_array_equal(tensors["next_pixels"], frames[1:].reshape(199, -1))
    policy_from(data, BC(hidden=(16,)), 80).save(tmp_path / "policy")
    policy = load_policy(tmp_path)
    np.testing.assert_array_equal(policy.act(frames[:-1]), is_left[:-1])
    assert policy.act(frames[0].tolist()) == is_left[0]
    with pytest.raises(InputError, match="whole numbers from 0 to 255"):
        policy.act(frames[0] / 255)


def test_channels_may_come_first_or_last():
    frames = torch.randint(256, (5, 2, 12, 10, 3), dtype=torch.uint8)
    last, first = (Convolutions(Field("x", shape), 2) for shape in ((12, 10, 3), (3, 12, 10)))
    first.load_state_dict(last.state_dict())
    torch.testing.assert_close(last(frames), first(frames.permute(0, 1, 4, 2, 3)))


@given(
    lengths=st.lists(st.integers(1, 150), min_size=1, max_size=3),
    k=st.integers(2, 5),
    shard_rows=st.sampled_from([70, 10_000]),
)
def test_no_history_crosses_an_episode_and_none_is_cut_by_a_shard(tmp_path, lengths, k, shard_rows):
    episodes = make_episodes(lengths, ["truncated"] * len(lengths), next_obs=True)
    data = prepared(tmp_path, flat(episodes), shard_rows=shard_rows)
    windows = [
        [
            [rows[0]["obs"] + max(step - back, 0) for back in reversed(range(k))]
            for step in range(len(rows) + 1)
        ]
        for rows in episodes
    ]
    columns = streamed(data, history=k)
    assert columns["obs"].tolist() == flat(each[:-1] for each in windows)
    assert columns["next_obs"].tolist() == flat(each[1:] for each in windows)
    final = flat([each[-1]] * (len(each) - 1) for each in windows)
    assert streamed(data, "marwil", history=k)["final_obs"].tolist() == final


def test_a_history_tells_what_one_observation_cannot(tmp_path):
    """The action is the cue that was shown two steps before."""
    cue = np.random.default_rng(0).integers(2, size=100)
    words = np.column_stack([np.where(cue, "red", "blue"), ["dark"] * 100, ["dark"] * 100])
    log = {"obs": words.ravel(), "action": np.repeat(cue, 3), "done": np.tile([0, 0, 1], 100)}
    policy_from(log, BC(hidden=(16,), lr=0.01), 60, history=3).save(tmp_path / "policy")
    policy = load_policy(tmp_path)
    assert policy.act([["red", "dark", "dark"], ["blue", "dark", "dark"]]).tolist() == [1, 0]
    for word, expected in (("red", 1), ("blue", 0)):
        episode = policy.episode()
        assert [episode.act({"obs": each}) for each in (word, "dark", "dark")] == [expected] * 3
    assert policy.log_prob(["red", "dark"], 1) == policy.log_prob(["red", "red", "dark"], 1)
    for obs in ("red", ["red"] * 4):
        with pytest.raises(InputError, match="window of the last 3 observations"):
            policy.act(obs)


def test_a_learner_built_without_the_history_is_refused():
    data = OfflineData({"obs": np.arange(3.0), "action": np.arange(3)})
    streams = data.sample(2, prelearner=OfflinePreLearner.for_algorithm(BC(), data.spec, history=2))
    with pytest.raises(InputError, match=r"from prelearner\.spec"):
        TorchLearner(BC(), data.spec).update_from_iterator(streams, 1)


class Nested(gym.Env):
    """Pays for repeating a number that the observation holds, and one that its image shows."""

    action_space = gym.spaces.MultiDiscrete([2, 2], start=[0, 5])

    def __init__(self, as_tuple):
        image, box = gym.spaces.Box(0, 255, (8, 8), np.uint8), gym.spaces.Box(0, 1, (2,))
        inner = gym.spaces.Dict(z=gym.spaces.Discrete(2), a=box)
        self.observation_space = (
            gym.spaces.Tuple([image, inner])
            if as_tuple
            else gym.spaces.Dict(view=image, more=inner)
        )
        self.as_tuple = as_tuple

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.told, self.shown = self.np_random.integers(2, size=2)
        view = np.eye(8, dtype=np.uint8) * np.uint8(255 * self.shown)
        more = {"z": self.told, "a": np.zeros(2, np.float32)}
        return ((view, more) if self.as_tuple else {"view": view, "more": more}), {}

    def step(self, action):
        reward = float(action.tolist() == [self.told, 5 + self.shown])
        return self.reset()[0], reward, True, False, {}


@pytest.mark.parametrize("as_tuple", [False, True])
def test_dict_and_tuple_observations_are_recorded_learned_and_scored(tmp_path, as_tuple):
    name = f"Nested{as_tuple}-v0"
    gym.register(name, Nested, kwargs={"as_tuple": as_tuple})
    env = EnvFacts.read(name)
    recording.record(env, recording.random_controller(env, 0), tmp_path / "log", episodes=200)
    data = OfflineData(tmp_path / "log", env=name)
    assert str(data.spec.observations) == "shape (3,); an image of shape (8, 8)"
    policy = policy_from(data, BC(hidden=(32,), lr=3e-3, top_fraction=0.15), 150)
    assert evaluate_in_env(policy, name, episodes=20)["return_mean"] == 1
    obs = gym.make(name).reset(seed=0)[0]
    assert policy.act(obs).tolist() == policy.act([obs, obs])[1].tolist()


def test_an_environments_mask_is_recorded_and_obeyed(tmp_path):
    name = next(name for name in gym.registry if name.startswith("Taxi"))
    env = EnvFacts.read(name)
    recording.record(env, recording.random_controller(env, 0), tmp_path / "log", episodes=3)
    data = OfflineData(tmp_path / "log", env=name)
    assert (data.spec.has_masks, data.accounting.final_observations) == (True, 0)
    policy = policy_from(data, BC(hidden=(4,)), 1)
    # A forbidden pick-up or drop-off costs 10, and any other step 1.
    assert evaluate_in_env(policy, name, episodes=3, sample=True)["return_min"] >= -200


@given(
    lengths=st.lists(st.integers(1, 120), min_size=1, max_size=8),
    fraction=st.sampled_from([0.1, 0.5, 0.75]),
    shard_rows=st.sampled_from([70, 10_000]),
)
def test_the_top_fraction_is_of_whole_episodes_by_return(tmp_path, lengths, fraction, shard_rows):
    episodes = make_episodes(lengths, ["terminated"] * len(lengths))
    for number, rows in enumerate(episodes):
        rows[-1]["reward"] += number / 64  # no ties
    data = prepared(tmp_path, flat(episodes), shard_rows=shard_rows)
    ranked = sorted(episodes, key=lambda rows: -sum(row["reward"] for row in rows))
    best = flat(ranked[: int(np.ceil(fraction * len(ranked)))])
    columns = streamed(data, "bc", top_fraction=fraction)
    assert columns["obs"][:, 0].tolist() == sorted(row["obs"] for row in best)
