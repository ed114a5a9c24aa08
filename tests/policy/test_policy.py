import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from offbeat import InputError, Policy, TorchLearner, load_policy
from offbeat.algos import BC
from offbeat.core.scalers import Affine, Scalers, unit_actions
from offbeat.core.spaces import Continuous, Discrete, Field, ObservationSpace
from offbeat.core.spec import DataSpec
from tests.algos.toys import PLAIN_SPACES

OBS = np.random.default_rng(0).normal(size=(7, 4))


def untrained(observations, actions, **scalers):
    spec, algorithm = DataSpec(observations, actions), BC(hidden=(8,))
    return Policy(algorithm, spec, TorchLearner(algorithm, spec).networks, Scalers(**scalers))


@pytest.fixture
def labelled():
    return untrained(ObservationSpace.vector(4), Discrete(("left", "right", "stay")))


@pytest.fixture
def bounded():
    space = Continuous((1,), (100.0,), (300.0,))
    return untrained(ObservationSpace.vector(4), space, action=unit_actions(space))


def test_observations_are_scaled_before_the_network():
    space, actions = ObservationSpace.vector(4), Continuous.unit(2)
    scaled = untrained(space, actions, obs=Affine((10.0,) * 4, (2.0,) * 4))
    np.testing.assert_allclose(
        scaled.act(10 + 2 * OBS), untrained(space, actions).act(OBS), atol=1e-6
    )


def test_discrete_probabilities_add_up_and_match_samples(labelled):
    labels = ["left", "right", "stay"]
    probabilities = np.exp(labelled.log_prob(np.tile(OBS[0], (3, 1)), labels))
    samples = labelled.act(np.tile(OBS[0], (20_000, 1)), deterministic=False, seed=0)
    assert probabilities.sum() == pytest.approx(1)
    assert [np.mean(samples == label) for label in labels] == pytest.approx(
        probabilities, abs=0.015
    )
    assert labelled.act(OBS[0]) == labels[probabilities.argmax()]
    assert labelled.log_prob(OBS[0], "jump") == -np.inf


def test_a_continuous_density_integrates_to_1_in_raw_units(bounded):
    grid = np.linspace(-600, 1000, 1601)
    density = np.exp(bounded.log_prob(np.tile(OBS[0], (len(grid), 1)), grid))
    assert density.sum() == pytest.approx(1, abs=1e-4)
    assert bounded.act(OBS[0])[0] == pytest.approx(grid[density.argmax()], abs=0.51)
    samples = bounded.act(np.tile(OBS[0], (500, 1)), deterministic=False, seed=0)
    assert (samples.min(), samples.max()) == (100, 300)


def test_a_mask_is_obeyed(labelled):
    assert set(labelled.act(OBS, mask=[0, 1, 0], deterministic=False)) == {"right"}
    assert labelled.act(OBS[:3], mask=np.eye(3)).tolist() == ["left", "right", "stay"]
    with pytest.raises(InputError, match="allows no action"):
        labelled.act(OBS[0], mask=[0, 0, 0])


def test_observations_may_be_given_by_column_name():
    space = ObservationSpace(
        (Field("speed"), Field("road", categories=("dry", "wet")), Field("at", (2,)))
    )
    policy = untrained(space, Continuous.unit(1))
    one = {"road": "wet", "at": [3, 4], "speed": 1.5, "unrelated": "x"}
    expected = policy.act([1.5, "wet", 3, 4])
    assert expected.shape == (1,)
    assert policy.act(one) == expected != policy.act(one | {"road": "dry"})
    for batch in ([one, one], {name: [value, value] for name, value in one.items()}):
        np.testing.assert_allclose(policy.act(batch), [expected, expected], atol=1e-6)
    with pytest.warns(UserWarning, match="road was never icy"):
        policy.act(one | {"road": "icy"})
    with pytest.raises(InputError, match="lacks speed"):
        policy.act({"road": "wet", "at": [3, 4]})


@pytest.mark.parametrize(
    ("obs", "message"),
    [([1, 2, 3], r"shape \(4,\)"), ([1, 2, np.nan, 4], "NaN"), (["a", 1, 2, 3], "as numbers")],
)
def test_a_bad_observation_is_refused(labelled, obs, message):
    with pytest.raises(InputError, match=message):
        labelled.act(obs)


def test_damaged_and_newer_files_are_refused_by_name(tmp_path, labelled):
    labelled.save(tmp_path / "good")
    description = json.loads((tmp_path / "good" / "policy.json").read_text())
    for index, (file, content, message) in enumerate(
        [
            ("weights.safetensors", "short", "weights.safetensors: the file is damaged"),
            ("policy.json", "{", "policy.json: the file is damaged"),
            ("policy.json", json.dumps(description | {"format_version": 99}), "Upgrade offbeat"),
        ]
    ):
        folder = shutil.copytree(tmp_path / "good", tmp_path / str(index))
        (folder / file).write_text(content)
        with pytest.raises(InputError, match=message):
            load_policy(folder)
    with pytest.raises(InputError, match="never overwritten"):
        labelled.save(tmp_path / "good")


@pytest.mark.parametrize("space", PLAIN_SPACES)
def test_format_version_1_still_opens(space):
    folder = Path(__file__).parents[1] / "fixtures" / "formats" / f"run-v1-{space}"
    expected = json.loads((folder / "expected.json").read_text())
    np.testing.assert_allclose(
        load_policy(folder).act(expected["obs"]), expected["actions"], atol=1e-5
    )
