"""What can be checked of the GPU path without a GPU."""

from itertools import chain

import pytest
import torch
from torch._subclasses import FakeTensorMode

from offbeat import TorchLearner
from offbeat.algos.sampling import Window
from offbeat.learners.fast.backends import Fast
from offbeat.learners.feeding.batches import ToTensors
from offbeat.learners.precision import matmul_precision
from tests.algos.toys import CASES, SPECS, random_batches, small
from tests.learners.fast.stand_in import capture_on_cpu


@pytest.mark.parametrize(("name", "space"), CASES)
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
