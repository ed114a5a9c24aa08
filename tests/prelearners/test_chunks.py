import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from offbeat import InputError, OfflineData, OfflinePreLearner, TorchLearner
from offbeat.algos import BC, CQL, DecisionTransformer, ReBRAC
from offbeat.prelearners import Chunk, Episodes, NextAction
from tests.algos.toys import SPECS
from tests.support import random_log, write_log


@given(lengths=st.lists(st.integers(1, 7), min_size=1, max_size=4), length=st.integers(1, 5))
def test_a_row_holds_the_next_actions_and_all_that_they_brought(lengths, length):
    rows, ends = sum(lengths), np.cumsum(lengths)
    random = np.random.default_rng(rows)
    action, reward = random.normal(size=(rows, 2)), random.normal(size=rows)
    terminated = np.isin(np.arange(rows) + 1, ends[::2])
    columns = {"action": action, "reward": reward, "terminated": terminated}
    episodes = Episodes.of(lengths, next_obs=np.arange(rows)[:, None], **columns)
    transforms = [Chunk(length), NextAction()]
    found = OfflinePreLearner(SPECS["continuous"], transforms, gamma=0.5)(episodes)
    for row, end in enumerate(np.repeat(ends, lengths)):
        steps = list(range(row, min(row + length, end)))
        padded = steps + [end - 1] * (length - len(steps))
        assert found["action"][row] == pytest.approx(action[padded].ravel())
        total = sum(0.5**ahead * reward[step] for ahead, step in enumerate(steps))
        assert found["reward"][row] == pytest.approx(total, abs=1e-6)
        assert found["discount"][row] == 0.5 ** len(steps) * (not terminated[steps[-1]])
        assert found["next_obs"][row] == steps[-1]
        assert found["has_next_action"][row] == (row + length < end)
        if row + length < end:
            assert found["next_action"][row].tolist() == found["action"][row + length].tolist()


@pytest.mark.parametrize(
    ("space", "options", "words"),
    [
        ("masked", {}, "action masks"),
        ("mixed", {}, "cannot be made of these actions"),
        ("candidates", {}, "cannot be made of these actions"),
        ("continuous", {"n_step": 2}, "n_step: a row spans its chunk"),
        ("continuous", {"chunk": 65}, "from 1 to 64"),
    ],
)
def test_what_cannot_be_chunked_is_refused(space, options, words):
    with pytest.raises(InputError, match=words):
        OfflinePreLearner.for_algorithm(BC(), SPECS[space], **{"chunk": 4} | options)


@pytest.mark.parametrize(
    ("kind", "space"), [(CQL, "discrete"), (DecisionTransformer, "continuous")]
)
def test_an_algorithm_that_cannot_learn_chunks_names_those_that_can(kind, space):
    spec = Chunk(2).seen_as(SPECS[space])
    with pytest.raises(InputError, match=r"chunk: .* These can: bc, marwil, iql"):
        TorchLearner(kind(), spec)


def test_a_learner_that_was_built_for_single_actions_refuses_a_stream_of_chunks(tmp_path):
    data = OfflineData(write_log(tmp_path / "log.parquet", **random_log([9])))
    prelearner = OfflinePreLearner.for_algorithm(ReBRAC(), data.spec, chunk=2)
    with pytest.raises(InputError, match=r"build the learner from prelearner\.spec"):
        TorchLearner(ReBRAC(), data.spec).update_from_iterator(
            data.sample(4, prelearner=prelearner)
        )
