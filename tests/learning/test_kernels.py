"""The quick path through dense layers gives what plain torch gives."""

import gc
import weakref

import pytest
import torch

from offbeat import TorchLearner, kernels
from offbeat.algos import ALGORITHMS
from offbeat.algos.layers import MLP
from tests.learning.toys import PLAIN_SPACES, SHIPPED_CASES, SPECS, random_batches

pytestmark = pytest.mark.skipif(
    not hasattr(torch.ops.mkldnn, "_linear_pointwise"), reason="this torch has no oneDNN"
)


@pytest.fixture(autouse=True)
def _as_on_amd(monkeypatch):
    monkeypatch.setattr(kernels, "onednn_is_faster", lambda: True)


def plain():
    return torch.backends.mkldnn.flags(enabled=False, allow_tf32=None, fp32_precision=None)


def results(network, x):
    output = network(x)
    wanted = [each for each in (x, *network.parameters()) if each.requires_grad]
    return output, *torch.autograd.grad(output.sin().sum(), wanted)


@pytest.mark.parametrize(("copies", "rows"), [(None, (70,)), (3, (70,)), (3, (3, 70))])
@pytest.mark.parametrize("frozen", ["input", "weights", "nothing"])
def test_outputs_and_gradients_match(copies, rows, frozen):
    torch.manual_seed(0)
    network = MLP(5, (130, 140, 20), 3, copies).requires_grad_(frozen != "weights")
    x = torch.randn(*rows, 5, requires_grad=frozen != "input")
    quick = results(network, x)
    assert "Chain" in quick[0].grad_fn.name()
    with plain():
        expected = results(network, x)
    assert "Chain" not in expected[0].grad_fn.name()
    torch.testing.assert_close(quick, expected, rtol=1e-4, atol=1e-5)
    with torch.no_grad():
        torch.testing.assert_close(network(x), quick[0], rtol=0, atol=0)


def test_a_result_is_freed_without_the_garbage_collector():
    gc.disable()
    try:
        output = MLP(5, (128, 128), 3)(torch.randn(64, 5))
        hidden = weakref.ref(output.grad_fn.activations[0][1])
        del output
        assert hidden() is None
    finally:
        gc.enable()


@pytest.mark.parametrize(
    ("name", "space"), [case for case in SHIPPED_CASES if case[1] in PLAIN_SPACES]
)
def test_training_matches(name, space):
    def first_report():
        learner = TorchLearner(ALGORITHMS[name](hidden=(128, 128)), SPECS[space])
        report = learner.update_from_iterator(random_batches(space, 5, rows=64))
        return {key: value for key, value in report.items() if key.endswith("_loss")}

    quick = first_report()
    with plain():
        assert quick == pytest.approx(first_report(), rel=1e-4)
