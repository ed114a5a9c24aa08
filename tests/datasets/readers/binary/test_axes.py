import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from offbeat.datasets.readers.base import Hints
from offbeat.datasets.readers.binary.arrays import declared_by_arrays, tables_from_arrays
from offbeat.errors import InputError
from tests.datasets import containers
from tests.datasets.readers.binary_files import shrink

RNG = np.random.default_rng(0)


def noise(**shapes):
    return {name: RNG.normal(size=shape) for name, shape in shapes.items()}


def declared(arrays, **hints):
    return declared_by_arrays(arrays, "log", Hints(**hints))


def rows(arrays, **hints):
    return pa.concat_tables(tables_from_arrays(arrays, "log", hints=Hints(**hints))).to_pydict()


def without(arrays, *names):
    return {name: array for name, array in arrays.items() if name not in names}


EPISODES = containers.known_episodes()
LAST = np.arange(12) == 11
PLAIN = noise(obs=(5, 12, 3), action=(5, 12, 2), reward=(5, 12))


@pytest.mark.parametrize(
    ("arrays", "axes", "reason"),
    [
        (containers.step_env(EPISODES), "step,env", "next observations"),
        (containers.env_step(EPISODES), "episode,step", "next observations"),
        (without(containers.step_env(EPISODES), "next_observations"), "step,env", "gradually"),
        (without(containers.env_step(EPISODES), "next_observations"), "episode,step", "gradually"),
        (PLAIN | {"done": np.tile(LAST, (5, 1))}, "episode,step", "only at the end"),
        (PLAIN | {"done": np.tile(LAST[-5:], (12, 1)).T}, "step,env", "together"),
        (PLAIN | noise(obs=(5, 13, 3)), "episode,step", "one more observation"),
        (PLAIN | noise(obs=(6, 12, 3)), "step,env", "one more observation"),
        (noise(obs=(9, 1, 3), action=(9, 1, 1), reward=(9, 1)), "step,env", "one environment"),
    ],
)
def test_evidence_settles_the_axes_and_is_reported(arrays, axes, reason):
    found = declared(arrays)
    assert (found.options, found.warnings) == ({"axes": axes}, ())
    assert reason in found.notes[0]


@pytest.mark.parametrize(
    "arrays",
    [
        noise(obs=(9, 3, 4), action=(9, 3), reward=(9,)),
        noise(obs=(9, 3, 4), action=(9, 3, 2), reward=(9, 1)),
        noise(obs=(9, 3, 4), action=(9, 3)) | {"done": np.zeros(9)},
        noise(obs=(9, 3), action=(9, 3)),
        noise(obs=(9, 1, 8, 8), action=(9, 1), reward=(9, 1)),
        noise(action=(9, 3)) | {"obs": np.zeros((9, 3, 8, 8), np.uint8)},
        noise(x=(9, 3, 4), u=(9, 3), cost=(9,)),
    ],
)
def test_a_flat_log_with_matrices_is_left_alone(arrays):
    found = declared(arrays)
    assert not (found.options or found.notes or found.warnings)
    assert rows(arrays) == rows(arrays, rules=1)


@pytest.mark.parametrize("names", [("obs", "actions"), ("x", "u")])
def test_open_axes_are_warned_of_until_they_are_given(names):
    arrays = dict(zip(names, PLAIN.values(), strict=False))
    assert "--axes episode,step" in declared(arrays).warnings[0]
    for axes, count in (("step", 5), ("episode,step", 60), ("step,env", 60)):
        assert not declared(arrays, axes=axes).warnings
        assert len(rows(arrays, axes=axes)[names[0]]) == count


def test_sliding_windows_with_rewards_are_refused():
    at = np.arange(6)[:, None] + np.arange(4)
    obs = RNG.normal(size=(11, 2))
    with pytest.raises(InputError, match=r"nothing shows which axis is time\. Pass --axes"):
        rows({"obs": obs[at], "next_obs": obs[at + 1], "action": at, "reward": at})


def test_axes_that_the_arrays_lack_are_refused():
    with pytest.raises(InputError, match=r"'obs' has the shape \(5, 3\), which must begin"):
        rows(PLAIN | noise(obs=(5, 3)), axes="episode,step")


def test_padding_of_unknown_length_is_warned_of():
    arrays = without(containers.padded(EPISODES), "lengths")
    assert "look like padding" in declared(arrays).warnings[0]
    valid = arrays["actions"].any(axis=2)
    assert declared(arrays | {"valid": valid}).notes[0].startswith("18 entries are padding")


@settings(derandomize=True, deadline=None, max_examples=40)
@given(st.integers(1, 5), st.integers(1, 5), st.integers(1, 200), st.booleans(), st.booleans())
def test_any_cut_gives_each_run_in_order(runs, steps, table_bytes, by_env, has_final):
    obs = np.arange(runs * (steps + has_final)).reshape(runs, -1)
    arrays = {"obs": obs, "action": -obs[:, :steps]}
    with pytest.MonkeyPatch.context() as monkeypatch:
        shrink(monkeypatch, table_bytes)
        found = rows(
            {name: array.T if by_env else array for name, array in arrays.items()},
            axes="step,env" if by_env else "episode,step",
        )
    cells = list(zip(*found.values(), strict=True))
    for run in range(runs):
        actions = [*arrays["action"][run], None]
        expected = {(o, a) for o, a in zip(obs[run], actions, strict=False)}
        mine = [dict(zip(found, row, strict=True)) for row in cells if row[-1] == str(run)]
        assert [(row["obs"], row["action"]) for row in mine] == sorted(expected)


def test_episodes_keep_their_own_flags_and_lose_their_notes():
    def episode(steps):
        return noise(obs=(steps, 2), action=(steps,), goal=(3,)) | {"terminated": steps == 3}

    groups = {"run_10": episode(3), "run_9": episode(1), "run_11": episode(5)}
    found = rows(groups)
    assert found["episode"] == ["run_9"] + ["run_10"] * 3 + ["run_11"] * 5
    assert found["terminated"] == [False] * 3 + [True] + [False] * 5
    assert declared(groups).notes == ("Left out what has no entry for each step: goal.",)
    groups["run_11"]["obs"] = np.zeros((2, 2))
    with pytest.raises(InputError, match="in episode run_11, the arrays differ in length"):
        rows(groups)


def test_episodes_of_one_length_may_hold_dicts_and_text():
    episode = {"obs": [{"x": 0}, {"x": 1}], "action": ["up", "down"], "reward": [0.0, 1.0]}
    found = rows({name: [cells] * 3 for name, cells in episode.items()})
    assert found == {name: cells * 3 for name, cells in episode.items()} | {"episode": [*"001122"]}


def test_a_list_whose_items_end_in_the_middle_is_not_taken_for_episodes():
    steps = [noise(obs=(4, 3), action=4, reward=4) | {"done": np.arange(4) == n} for n in range(9)]
    with pytest.raises(InputError, match="--axes step,env"):
        rows(steps)


def test_a_buffer_without_next_observations_loses_the_overwritten_slot():
    buffer = {"observations": np.arange(4), "actions": np.arange(4), "pos": 2, "full": True}
    assert rows(buffer)["actions"] == [3, 0, 1]


def test_ragged_cells_of_single_steps_are_no_episodes():
    arrays = {"obs": [[1.0], [2.0]], "action": [[1, 2], [3]], "clicks": [[0, 1], [1]]}
    assert rows(arrays) == arrays


def test_a_buffer_that_contradicts_itself_is_refused():
    with pytest.raises(InputError, match=r"states 99 steps .* has 45 slots"):
        rows(containers.tianshou(EPISODES) | {"_size": 99})
