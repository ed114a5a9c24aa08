"""Tests for real GPUs. They need neither Ray nor MLflow: run them with `make gpu`."""

import pickle

import numpy as np
import pytest
import torch
import torch.distributed as dist

from offbeat import TorchLearner
from offbeat.learners.collectives.peers import Peers
from offbeat.learners.collectives.rendezvous import keep_to_interface
from tests.algos.toys import (
    CASES,
    PLAIN_SPACES,
    SPECS,
    Wide,
    assert_states_close,
    random_batches,
    share_of,
    small,
)

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA GPU"),
]


def trained(name, space, updates=24, batches=None, **options):
    learner = TorchLearner(small(name), SPECS[space], total_updates=24, **options)
    learner.update_from_iterator(batches or random_batches(space, 24), updates)
    return learner


@pytest.mark.parametrize(("name", "space"), CASES)
def test_the_graph_is_used_and_matches_the_eager_step(name, space):
    graphed, eager = (trained(name, space, device="cuda", cuda_graph=on) for on in (True, False))
    assert graphed.update.graphs.replays >= 18
    assert_states_close(graphed.get_state(), eager.get_state(), 1e-5)


def test_a_graph_keeps_dropout_seeded_and_follows_timetables():
    def state(backend):
        learner = TorchLearner(Wide(), SPECS["continuous"], device="cuda", backend=backend)
        learner.update_from_iterator(random_batches("continuous", 6), 24)
        assert backend == "eager" or learner.update.graphs.replays > 12
        return learner.get_state()

    assert_states_close(state("auto"), state("eager"), 1e-5)


@pytest.mark.parametrize("space", PLAIN_SPACES)
@pytest.mark.parametrize(("first", "second"), [("cuda", "cpu"), ("cpu", "cuda")])
def test_state_moves_between_gpu_and_cpu(space, first, second):
    moved = TorchLearner(small("iql"), SPECS[space], total_updates=24, device=second)
    moved.set_state(trained("iql", space, 10, device=first).get_state())
    moved.update_from_iterator(random_batches(space, 24), 14)
    reference = trained("iql", space)
    assert_states_close(moved.get_state(), reference.get_state(), 1e-3)
    obs = np.ones((1, 4))
    np.testing.assert_allclose(moved.policy().act(obs), reference.policy().act(obs), atol=1e-3)


@pytest.mark.parametrize("precision", ["tf32", "bf16"])
def test_cheaper_arithmetic_stays_close(precision):
    cheap, plain = (
        trained("iql", "continuous", device="cuda", precision=p) for p in (precision, "float32")
    )
    assert cheap.update.graphs.replays > 0
    torch.testing.assert_close(cheap.update.weights, plain.update.weights, rtol=0, atol=0.02)


def run_rank(rank, size, backend, folder, device):
    keep_to_interface("127.0.0.1")
    peers = Peers.join(dist.FileStore(str(folder / "rendezvous"), size), rank, size, backend, 60)
    batches = share_of(random_batches("continuous", 24), rank, size)
    learner = trained("delayed", "continuous", batches=batches, device=device, peers=peers)
    replays = learner.update.graphs.replays if learner.update.graphs else 0
    (folder / str(rank)).write_bytes(pickle.dumps((learner.get_state(), replays)))
    learner.update.graphs = None  # NCCL waits for graphs that hold its kernels to be freed
    dist.destroy_process_group()


@pytest.mark.parametrize(("size", "backend"), [(1, "nccl"), (2, "gloo")])
def test_ranks_on_one_gpu_match_a_lone_learner(tmp_path, size, backend):
    torch.multiprocessing.spawn(run_rank, (size, backend, tmp_path, "cuda"), nprocs=size)
    results = [pickle.loads((tmp_path / str(rank)).read_bytes()) for rank in range(size)]
    assert len({state.weights_sha256() for state, _ in results}) == 1
    assert (results[0][1] > 0) == (backend == "nccl")
    assert_states_close(
        results[0][0], trained("delayed", "continuous", device="cuda").get_state(), 1e-4
    )
