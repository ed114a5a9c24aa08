from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from offbeat.learners.collectives import shared_memory
from offbeat.learners.collectives.shared_memory import SharedSum


@pytest.fixture
def ranks(monkeypatch):
    monkeypatch.setattr(shared_memory, "_SLOT_FLOATS", 7)
    if (folder := shared_memory._create(3)) is None:
        pytest.skip("this system has no /dev/shm")
    yield lambda seconds: [SharedSum(folder, rank, 3, seconds) for rank in range(3)]
    shared_memory.shutil.rmtree(folder)


def test_every_rank_gets_the_same_sum_of_messages_longer_than_a_slot(ranks):
    values = torch.randn(3, 200, 20, generator=torch.Generator().manual_seed(0))
    expected = values[0] + values[1] + values[2]
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda add, own: list(map(add, own)), ranks(60), values))
    assert all(torch.equal(own, expected) for own in values)


def test_a_rank_left_alone_gives_up(ranks):
    with pytest.raises(RuntimeError, match=r"no answer within 0\.05 s"):
        ranks(0.05)[0](torch.ones(2))
