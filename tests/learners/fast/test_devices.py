"""What can be checked of the GPU path without a GPU."""

import gc
import os
from itertools import chain
from unittest.mock import MagicMock

import pytest
import torch
from torch._subclasses import FakeTensorMode

from offbeat import OfflineData, OfflinePreLearner, TorchLearner
from offbeat.algos.base import Adam
from offbeat.algos.sampling import Window
from offbeat.learners.collectives.peers import Peers
from offbeat.learners.collectives.rendezvous import keep_to_interface
from offbeat.learners.fast.backends import Fast, in_pieces
from offbeat.learners.fast.graphs import capture_cuda_graph
from offbeat.learners.feeding.batches import ToTensors
from offbeat.learners.optimiser import FlatAdam
from offbeat.learners.precision import matmul_precision
from tests.algos.toys import GRADED_CASES, SPECS, random_batches, small
from tests.learners.fast.stand_in import capture_on_cpu


@pytest.mark.parametrize(("name", "space"), GRADED_CASES)
def test_every_tensor_of_an_update_is_on_the_learners_device(name, space, monkeypatch):
    """Fake tensors refuse to mix devices, and have no values for the host to read."""

    def fused_adam(*lists, lr, **settings):  # the real one has no kernel for fake tensors
        assert {tensor.device.type for tensor in chain([lr], *lists)} == {"meta"}

    monkeypatch.setattr(torch, "_fused_adamw_", fused_adam)
    # A CPU-only torch cannot run autograd on fake CUDA tensors, so "meta" plays the GPU.
    learner = TorchLearner(small(name), SPECS[space], device="meta", total_updates=4)
    rows = ToTensors(learner.algorithm, learner.spec, learner.device)(random_batches(space, 1)[0])
    batch = learner.algorithm.sample(Window(rows), torch.arange(8, device="meta"), None)
    with FakeTensorMode(allow_non_fake_inputs=True):
        for _ in range(4):
            learner.update(batch)
        with pytest.raises(RuntimeError, match="device"):
            learner.update(batch | {"obs": torch.zeros(batch["obs"].shape)})
    assert {tensor.device.type for tensor in learner.update.changed_tensors()} == {"meta"}


def does_nothing(action):
    return lambda: None


def fails(action):
    action()
    raise RuntimeError("operation not permitted when stream is capturing")


@pytest.mark.parametrize(
    ("capture", "replays", "warning"),
    [
        (capture_on_cpu, 6, None),
        (does_nothing, 0, "differs from the eager"),
        (fails, 0, "not permitted"),
    ],
)
def test_graphs_give_the_eager_result_or_fall_back_with_a_warning(
    caplog, capture, replays, warning
):
    eager, graphed = (
        TorchLearner(small("delayed"), SPECS["continuous"], backend=backend)
        for backend in ("eager", Fast(trace=False, capture=capture))
    )
    update, batches = graphed.update, random_batches("continuous", 5)
    reports = [learner.update_from_iterator(batches, 12) for learner in (eager, graphed)]
    assert graphed.weights_sha256() == eager.weights_sha256()
    assert reports[0]["critic_loss"] == reports[1]["critic_loss"]
    assert update.graphs.replays == replays  # three kinds of update, each eager twice
    assert [warning in message for message in caplog.messages] == ([True] if warning else [])


def test_tf32_is_on_only_while_a_learner_works():
    before = torch.backends.cuda.matmul.fp32_precision
    with matmul_precision("tf32"):
        assert torch.backends.cuda.matmul.fp32_precision == "tf32"
    assert torch.backends.cuda.matmul.fp32_precision == before != "tf32"


def test_float32_turns_tf32_off_for_convolutions_too():
    with matmul_precision("float32"):
        assert torch.backends.cudnn.conv.fp32_precision != "tf32"
        assert not torch.backends.cudnn.allow_tf32
    assert torch.backends.cudnn.conv.fp32_precision == "tf32"


class Listening(Peers):
    """One of two ranks, which notes the size of each all-reduce."""

    def __init__(self):
        super().__init__(0, 2)
        self.sizes = []

    def average(self, values):
        self.sizes.append(len(values))


def test_ranks_with_uneven_batches_make_the_same_all_reduces():
    sizes = []
    for rows in ((8, 8, 8), (8, 5, 8)):
        batches = [random_batches("continuous", 1, rows=count)[0] for count in rows]
        options = {"backend": Fast(trace=False, capture=capture_on_cpu), "peers": Listening()}
        TorchLearner(small("bc"), SPECS["continuous"], **options).update_from_iterator(batches, 9)
        sizes.append(options["peers"].sizes)
    assert sizes[0] == sizes[1]


def test_ranks_on_streams_of_one_shape_keep_their_graphs(log):
    data, backend = OfflineData(log), Fast(trace=False, capture=capture_on_cpu)
    learner = TorchLearner(small("bc"), data.spec, backend=backend, peers=Listening())
    prelearner = OfflinePreLearner.for_algorithm(small("bc"), data.spec)
    learner.update_from_iterator(data.sample(8, prelearner=prelearner), 9)
    assert learner.update.graphs.replays == 7


def test_a_capture_is_on_its_warm_ups_stream_and_nothing_is_collected_in_it(monkeypatch):
    cuda, seen = MagicMock(), []
    cuda.stream.return_value.__exit__.return_value = False
    monkeypatch.setattr(torch, "cuda", cuda)
    capture_cuda_graph(lambda: seen.append(gc.isenabled()))
    assert (seen, gc.isenabled()) == ([False] * 4, True)
    assert cuda.graph.call_args.kwargs["stream"] is cuda.stream.call_args.args[0]


@pytest.mark.parametrize("length", [3, 70_657, 144_386])
def test_adam_in_pieces_for_a_gpu_is_the_same_step(length):
    optimisers, gradient = [], torch.randn(length)
    for backend in (Fast(), Fast(gpu=torch.device("cuda"))):
        optimisers.append(FlatAdam(torch.ones(length), Adam(0.1), backend))
        for _ in range(3):
            optimisers[-1].step(gradient)
    torch.testing.assert_close(*(each.weights for each in optimisers))
    pieces = in_pieces([[gradient], [], [torch.zeros(())]])[0]
    assert len(pieces) == (1 if length == 3 else 32)
    assert {each.storage_offset() % 4 for each in pieces} == {0}


def test_nccl_is_kept_to_the_very_interface(monkeypatch):
    monkeypatch.setattr(os, "environ", {})
    keep_to_interface("127.0.0.1")
    assert os.environ == {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "=lo"}
