"""A replay does whatever a user's loss or encoder did, or declines."""

import pytest
import torch
from torch import nn
from torch.nn import functional

from offbeat.learners.backend import one_call
from offbeat.learners.fast import recording
from offbeat.learners.fast.tracing import Execution, Replay


def filled_in_place(x):
    total = torch.zeros(4)
    total += x[0]
    total[1:3] *= 2
    return total.unsqueeze_(0).t_() + torch.tensor([1.0, 2.0]).add_(x[1, :2])


def masked(x):
    y = x.clone()
    y[y > 0] = 3
    return y


def differentiated(module):
    def function(x):
        with torch.enable_grad():
            [gradient] = torch.autograd.grad(module(x.requires_grad_()).square().sum(), x)
        return gradient

    return function


FUNCTIONS = {
    "in place": lambda: filled_in_place,
    "masked": lambda: masked,
    "indexed": lambda: lambda x: x[torch.arange(6), x.argmax(1)] + x.sort(0).values.cumsum(0)[:, 0],
    "its input": lambda: lambda x: x.T,
    "random": lambda: lambda x: functional.dropout(x, 0.5) + torch.rand(4) + torch.randn_like(x),
    "whole numbers": lambda: lambda x: (x * 9).long() // 2 / 3 + (x > 0) * 2 - x.double() * 0.1,
    "scalars": lambda: lambda x: (1 - x) / 3 * 0.1 + 2**x + torch.add(x, 0.3, alpha=2) + 1e40 * x,
    "batch norm": lambda: differentiated(nn.Sequential(nn.BatchNorm1d(4), nn.GELU())),
    "recurrent": lambda: differentiated(lambda x, cell=nn.GRU(4, 3): cell(x)[0]),  # noqa: B008
    "lstm": lambda: differentiated(lambda x, cell=nn.LSTM(4, 3): cell(x)[0]),  # noqa: B008
    "frozen lstm": lambda: torch.no_grad()(lambda x, cell=nn.LSTM(4, 3): cell(x)[0]),  # noqa: B008
    "attention": lambda: differentiated(nn.TransformerEncoderLayer(4, 2, 8)),
    "losses": lambda: differentiated(
        lambda x: (
            functional.cross_entropy(x, x.argmin(1))
            + functional.huber_loss(x, x.tanh())
            + functional.mse_loss(x, x.sin())
            + x.std()
            + x.norm()
        )
    ),
}
UNTRACEABLE = {
    "item": lambda x: x * x.sum().item(),
    "mask": lambda x: x[x > 0].sum(),
    "nonzero": lambda x: (x > 0).nonzero().sum(),
    "equal": lambda x: x + (x > 1).equal(x > 2),
    "complex": differentiated(lambda x: (torch.fft.rfft(x) * torch.fft.rfft(x + 1).conj()).real),
    "listed": lambda x: x[:, [x[0].argmax(), x[1].argmax()]] + torch.tensor([x.mean(), x.std()]),
    "tuple": lambda x: x[0, :2] * torch.tensor((x.mean(), 1.0)),
    "keyword": lambda x: x * torch.as_tensor(data=[x.mean()]),
    "asarray": lambda x: x * torch.asarray([x.mean()]),
    "zero without numbers": lambda x: differentiated(torch.sgn)(x) * 1,
    "own generator": lambda x: x + torch.randn(4, generator=torch.Generator().manual_seed(1)),
    "inference": torch.inference_mode()(lambda x: x.exp()),
    "tolist": lambda x: x * x[0].tolist()[0],
    "numpy": lambda x: torch.from_numpy(x.numpy() * 2),
}


def outputs(make, trace):
    torch.manual_seed(0)
    function = make()
    replay = Replay(lambda inputs: [function(inputs["x"])], [], Execution(trace))
    with one_call():
        found = [replay({"x": torch.randn(6, 4)}, call)[0].detach().clone() for call in range(8)]
    return replay, found


@pytest.mark.usefixtures("kernels_or_none")
@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_replay_has_the_bits_of_the_function(name):
    (replay, found), (_, expected) = (outputs(FUNCTIONS[name], on) for on in (True, False))
    assert replay.programs
    torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("name", UNTRACEABLE)
def test_a_function_that_reads_values_stays_eager(name, caplog):
    (_, found), (_, expected) = (outputs(lambda: UNTRACEABLE[name], on) for on in (True, False))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    assert caplog.text.count("cannot be traced") == 1


def test_a_read_that_no_recorder_sees_is_found_by_the_next_calls_check(caplog):
    replay = Replay(lambda inputs: [torch.Tensor([inputs["count"] >= 6]) * 2], [], Execution())
    found = [replay({"count": torch.tensor(count)}, count)[0].item() for count in range(12)]
    assert found == [0] * 6 + [2] * 6
    assert "other results on new rows" in caplog.text


def test_a_change_to_an_input_reaches_the_caller_as_without_a_trace(caplog):
    replay = Replay(lambda inputs: [inputs["x"].mul_(2) + 1], [], Execution())
    for call in range(5):
        assert (replay({"x": (x := torch.ones(()))}, call)[0], x) == (3, 2)
    assert "changes its batch" in caplog.text


def test_checking_a_trace_leaves_batch_statistics_as_one_call_would():
    def statistics(trace):
        torch.manual_seed(0)
        norm = nn.BatchNorm1d(4, affine=False)
        replay = Replay(lambda inputs: [norm(inputs["x"])], [*norm.buffers()], Execution(trace))
        for call in range(6):
            replay({"x": torch.randn(6, 4)}, call)
        return norm.state_dict()

    torch.testing.assert_close(statistics(True), statistics(False), rtol=0, atol=0)


def test_a_kernel_that_only_checks_still_raises():
    replay = Replay(lambda inputs: [torch.linalg.cholesky(inputs["x"])], [], Execution())
    with one_call():
        for call in range(5):
            replay({"x": torch.eye(2)}, call)
        with pytest.raises(torch.linalg.LinAlgError):
            replay({"x": -torch.eye(2)}, 5)


def test_buffers_beyond_the_limit_are_not_held(monkeypatch, caplog):
    monkeypatch.setattr(recording, "MOST_BYTES", 100)
    replay, _ = outputs(lambda: lambda x: x.exp().sin(), True)
    assert (replay.programs, caplog.text) == ({}, "")
