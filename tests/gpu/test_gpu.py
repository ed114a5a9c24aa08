"""Tests for real GPUs. They need neither Ray nor MLflow: run them with `make gpu`.

Without a GPU, that command runs them on the CPU, with a stand-in for the graph.
"""

import os
import pickle

import numpy as np
import pytest
import torch
import torch.distributed as dist

from offbeat import OfflineData, OfflinePreLearner, TorchLearner
from offbeat.learners.collectives.peers import Peers
from offbeat.learners.collectives.rendezvous import keep_to_interface
from offbeat.learners.fast.backends import Fast
from offbeat.learners.stack import LearnerStack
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
from tests.learners.fast.stand_in import capture_on_cpu

HAS_GPU = torch.cuda.is_available()
GPU = "cuda" if HAS_GPU else "cpu"
pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(
        not (HAS_GPU or os.environ.get("OFFBEAT_GPU_TESTS")), reason="there is no CUDA GPU"
    ),
]


def on_gpu(algorithm, spec, cuda_graph=True, **options):
    if not HAS_GPU and options.get("backend") != "eager":
        options["backend"] = Fast(trace=False, capture=capture_on_cpu if cuda_graph else None)
    return TorchLearner(algorithm, spec, device=GPU, cuda_graph=cuda_graph, **options)


def trained(name, space, updates=24, batches=None, device="cpu", **options):
    make = on_gpu if device == "cuda" else TorchLearner
    learner = make(small(name), SPECS[space], total_updates=24, **options)
    learner.update_from_iterator(batches or random_batches(space, 24), updates)
    return learner


@pytest.mark.parametrize(("name", "space"), CASES)
def test_the_graph_is_used_and_matches_the_eager_step(name, space):
    graphed, eager = (trained(name, space, device="cuda", cuda_graph=on) for on in (True, False))
    assert graphed.update.graphs.replays >= 18
    assert_states_close(graphed.get_state(), eager.get_state(), 1e-5)


def test_a_graph_keeps_dropout_seeded_and_follows_timetables():
    def state(backend):
        learner = on_gpu(Wide(), SPECS["continuous"], backend=backend)
        learner.update_from_iterator(random_batches("continuous", 6), 24)
        assert backend == "eager" or learner.update.graphs.replays > 12
        return learner.get_state()

    assert_states_close(state("auto"), state("eager"), 1e-5)


@pytest.mark.parametrize("space", PLAIN_SPACES)
@pytest.mark.parametrize(("first", "second"), [("cuda", "cpu"), ("cpu", "cuda")])
def test_state_moves_between_gpu_and_cpu(space, first, second):
    make = on_gpu if second == "cuda" else TorchLearner
    moved = make(small("iql"), SPECS[space], total_updates=24)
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


def test_a_stack_trains_each_member_as_if_alone():
    members = [on_gpu(small("iql"), SPECS["continuous"], seed=s, total_updates=24) for s in (0, 1)]
    (stack := LearnerStack(members)).update_from_iterator(random_batches("continuous", 24), 24)
    assert stack.graphs.replays >= 18
    alone = trained("iql", "continuous", seed=1, device="cuda")
    assert_states_close(members[1].get_state(), alone.get_state(), 1e-3)


@pytest.mark.parametrize(
    ("name", "shift"), [("iql", 0), ("cql", 2), ("spibb", None), ("ifql", None)]
)
def test_a_stream_trains_as_it_does_on_the_cpu(tmp_path, monkeypatch, name, shift):
    """Windows from the loader's thread, shared frames, shifts, and a look over the whole log."""
    monkeypatch.setenv("OFFBEAT_CACHE", str(tmp_path))
    random, settings = np.random.default_rng(0), {"history": 2, "random_shift": shift}
    obs = random.integers(256, size=(300, 12, 12), dtype=np.uint8)
    if shift is None:
        obs, settings = obs[:, 0, :2] % 3 * 1.0, {}
    actions = random.uniform(-1, 1, (300, 2)) if name == "ifql" else random.integers(3, size=300)
    np.savez(tmp_path / "log.npz", observations=obs, actions=actions, rewards=random.random(300))
    data = OfflineData(tmp_path / "log.npz", engine="local")
    prelearner, losses = OfflinePreLearner.for_algorithm(small(name), data.spec, **settings), []
    for make in (on_gpu, TorchLearner):
        learner = make(small(name), prelearner.spec)
        stream = data.sample(32, prelearner=prelearner, window_rows=64)
        report = learner.update_from_iterator(stream, 24)
        learner.close()
        losses.append([value for key, value in report.items() if key.endswith("_loss")])
    has_noise = bool(shift) or name == "ifql"  # of which each device draws its own
    assert losses[0] == pytest.approx(losses[1], rel=0.25 if has_noise else 1e-2)


def run_rank(rank, size, backend, folder, device):
    keep_to_interface("127.0.0.1")
    peers = Peers.join(dist.FileStore(str(folder / "rendezvous"), size), rank, size, backend, 60)
    batches = share_of(random_batches("continuous", 24), rank, size)
    learner = trained("delayed", "continuous", batches=batches, device=device, peers=peers)
    replays = learner.update.graphs.replays if learner.update.graphs else 0
    (folder / str(rank)).write_bytes(pickle.dumps((learner.get_state(), replays)))
    learner.update.graphs = None  # NCCL waits for graphs that hold its kernels to be freed
    dist.destroy_process_group()


@pytest.mark.parametrize(("size", "backend"), [(1, "nccl")] * HAS_GPU + [(2, "gloo")])
def test_ranks_on_one_gpu_match_a_lone_learner(tmp_path, size, backend):
    torch.multiprocessing.spawn(run_rank, (size, backend, tmp_path, "cuda"), nprocs=size)
    results = [pickle.loads((tmp_path / str(rank)).read_bytes()) for rank in range(size)]
    assert len({state.weights_sha256() for state, _ in results}) == 1
    assert (results[0][1] > 0) == (backend == "nccl")
    assert_states_close(
        results[0][0], trained("delayed", "continuous", device="cuda").get_state(), 1e-4
    )
