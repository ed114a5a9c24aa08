"""The C kernels give what plain torch gives, and are never required."""

import random
import subprocess
import sys
from contextlib import contextmanager
from copy import deepcopy
from functools import partial

import pytest
import torch

from offbeat import TorchLearner
from offbeat.algos import ALGORITHMS
from offbeat.algos.nets.layers import MLP
from offbeat.learners.fast.kernels import library
from tests.algos.toys import PLAIN_SPACES, SHIPPED_CASES, SPECS, InOrder, random_batches, small
from tests.support import child_environment

pytestmark = pytest.mark.skipif(not library.load(), reason="the kernels cannot be built here")

WIDTHS = (1, 2, 6, 7, 16, 17, 63, 64, 65, 130, 256, 300)


@contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def results(network, x):
    output = network(x)
    wanted = [each for each in (x, *network.parameters()) if each.requires_grad]
    return output, *torch.autograd.grad(output.sin().sum(), wanted)


def random_case(seed):
    draw, _ = random.Random(seed), torch.manual_seed(seed)
    inputs, *hidden, outputs = draw.choices(WIDTHS, k=draw.randint(2, 5))
    copies, rows = draw.choice((None, 1, 2, 3)), draw.choice((1, 5, 64, 256, 257, 600))
    frozen = draw.choice(("input", "weights", "nothing"))
    network = MLP(inputs, hidden, outputs, copies, norm=min(hidden, default=0) > 7 and seed % 2)
    x = torch.randn(*([copies] if copies and seed % 3 else []), rows, 2 * inputs)
    x = draw.choice((x[..., ::2], x[..., inputs:], x[..., inputs:].mT.contiguous().mT))
    return network.requires_grad_(frozen != "weights"), x.requires_grad_(frozen != "input")


@pytest.mark.usefixtures("_each_build")
def test_outputs_and_gradients_match_double_precision_in_any_shape_and_layout():
    for seed in range(80):
        network, x = random_case(seed)
        quick, exact = results(network, x), results(deepcopy(network).double(), x.double())
        assert "Chain" in quick[0].grad_fn.name()
        for found, expected in zip(quick, exact, strict=True):
            assert (found - expected).norm() <= 1e-4 * expected.norm() + 1e-6, seed


@pytest.mark.usefixtures("_each_build")
def test_the_number_of_threads_changes_no_bit():
    for copies in (None, 2, 3):
        network, x = MLP(23, (256, 200), 6, copies), torch.randn(300, 23, requires_grad=True)
        found = []
        for count in (1, 2, 3, 12):
            with threads(count):
                y = network(x.expand(copies, -1, -1) if copies else x)
                found.append([y, *torch.autograd.grad(y, list(network.parameters()), y)])
        for other in found[1:]:
            torch.testing.assert_close(other, found[0], rtol=0, atol=0)


@pytest.mark.usefixtures("_each_build")
def test_a_nan_is_not_hidden_by_a_relu():
    x = torch.tensor([[1.0, torch.nan], [1.0, 2.0]])
    assert MLP(2, (64, 8), 1)(x).isnan().flatten().tolist() == [True, False]


@pytest.mark.usefixtures("_each_build")
def test_an_input_of_the_wrong_width_never_reaches_c():
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        MLP(5, (8,), 1)(torch.randn(4, 3))


@pytest.mark.parametrize("strategy", ["reverse-mode", "forward-mode"])
def test_a_jacobian_can_be_taken(strategy):
    network, x = MLP(3, (9,), 2), torch.randn(4, 3)
    jacobian = partial(torch.autograd.functional.jacobian, vectorize=True, strategy=strategy)
    with library.using(library.load()):
        quick = jacobian(network, x)
    torch.testing.assert_close(quick, jacobian(network, x))


def penalty(network, x, of=torch.square):
    [slope] = torch.autograd.grad(of(network(x)).sum(), x, create_graph=True)
    return slope.square().sum()


def changed_in_place(network, x):
    h = x * 1
    h[:, :2] += network(h)
    return h


@pytest.mark.parametrize(
    ("loss", "is_frozen", "copies"),
    [
        (lambda network, x: network(x).sgn().sum(), False, None),
        (penalty, False, 2),
        (partial(penalty, of=torch.abs), False, None),
        (penalty, True, None),
        (lambda network, x: changed_in_place(network, x).square().sum(), True, None),
        (lambda network, x: penalty(partial(changed_in_place, network), x), True, None),
    ],
)
def test_unusual_losses_have_torchs_gradients(loss, is_frozen, copies):
    torch.manual_seed(0)
    network, x = MLP(3, (9, 8), 2, copies).requires_grad_(not is_frozen), torch.randn(7, 3)
    wanted = [each for each in (x.requires_grad_(), *network.parameters()) if each.requires_grad]

    def gradients():
        found = torch.autograd.grad(loss(network, x), wanted, materialize_grads=True)
        return [each.clone() for each in found]

    with library.using(library.load()):
        quick = gradients()
    torch.testing.assert_close(quick, gradients())


@pytest.mark.parametrize(
    ("name", "space"), [case for case in SHIPPED_CASES if case[1] in PLAIN_SPACES]
)
def test_training_matches(name, space):
    def losses(kernels):
        learner = TorchLearner(ALGORITHMS[name](hidden=(128, 70)), SPECS[space], kernels=kernels)
        report = learner.update_from_iterator(random_batches(space, 5, rows=64))
        return {key: value for key, value in report.items() if key.endswith("_loss")}

    assert losses(kernels=True) == pytest.approx(losses(kernels=False), rel=1e-4)


@pytest.mark.parametrize("compiler", ["no-such-compiler", "false"])
def test_without_a_working_compiler_training_warns_once_and_goes_on(compiler, monkeypatch, caplog):
    def weights(**options):
        learner = TorchLearner(small("bc"), SPECS["discrete"], **options)
        learner.update_from_iterator(InOrder(random_batches("discrete", 3)), 3)
        return learner.weights_sha256()

    monkeypatch.setenv("CC", compiler)
    library.build.cache_clear()
    assert weights() == weights() == weights(kernels=False)
    assert caplog.text.count("cannot be built") == 1


@pytest.mark.slow
def test_a_build_is_kept_and_a_damaged_or_unwritable_cache_does_no_harm(tmp_path, monkeypatch):
    def build():
        return library.build.__wrapped__("AVX2", "cc")

    (tmp_path / "a file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "a file"))
    assert build()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert build()
    [kept] = (tmp_path / "offbeat-kernels").iterdir()
    whole = kept.read_bytes()
    kept.unlink()
    kept.write_bytes(b"damaged")
    script = "from offbeat.learners.fast.kernels.library import build; assert build('AVX2', 'cc')"
    subprocess.run([sys.executable, "-c", script], env=child_environment(), check=True)
    assert kept.stat().st_size == len(whole)
    monkeypatch.setenv("PATH", "")
    assert build()
