"""The derivatives that are written out, against finite differences and torch's own."""

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import gradcheck, gradgradcheck

from fsray import StageError
from fsray.fewshot.models.lstm import run_lstm
from fsray.fewshot.models.scaling import scaled_and_shifted
from fsray.fewshot.models.second_order import ForSecondDerivatives, norm_factors


def drawn(*shapes):
    random = torch.Generator().manual_seed(0)
    return [torch.randn(each, generator=random).double().requires_grad_() for each in shapes]


def assert_two_derivatives(function, inputs):
    assert gradcheck(function, inputs)
    assert gradgradcheck(function, inputs)


def norm(batch, weight, bias, running=(None, None)):
    with ForSecondDerivatives():
        return F.batch_norm(batch, *running, weight, bias, training=True)


def by_factors(batch, weight, bias):
    return scaled_and_shifted(batch, *norm_factors(batch, weight, bias, 1e-5))


@pytest.mark.parametrize("shape", [(5, 3), (3, 3, 2, 2)])
@pytest.mark.parametrize("function", [norm, by_factors])
def test_batch_norm(function, shape):
    batch, weight, bias = inputs = drawn(shape, 3, 3)
    expected = F.batch_norm(batch, None, None, weight, bias, training=True)
    torch.testing.assert_close(function(*inputs), expected)
    assert "Native" not in function(*inputs).grad_fn.name()
    assert_two_derivatives(function, inputs)


def test_the_factors_by_themselves():
    assert_two_derivatives(lambda *each: norm_factors(*each, 0.1), drawn((4, 2, 3), 2, 2))


def test_running_statistics_move_as_torchs():
    (batch, weight, bias), statistics = drawn((5, 3), 3, 3), torch.ones(2, 2, 3).double()
    norm(batch, weight, bias, statistics[0])
    F.batch_norm(batch, *statistics[1], weight, bias, training=True)
    assert torch.equal(*statistics)


@pytest.mark.parametrize("function", [norm, by_factors])
def test_a_third_derivative_is_refused_and_not_left_out(function):
    inputs = drawn((5, 3), 3, 3)
    (first,) = torch.autograd.grad(function(*inputs)[0].sum(), inputs[0], create_graph=True)
    with pytest.raises(StageError, match="third derivative"):
        torch.autograd.grad(first[0].sum(), inputs[0], create_graph=True)


def test_lstms_side_by_side():
    assert_two_derivatives(run_lstm, drawn((3, 2, 1, 8), (2, 8, 2)))


def test_an_lstm_that_attends():
    def last(inputs, recurrent, start, keys, values):
        return run_lstm(inputs, recurrent, start, (keys, values))[-1]

    assert_two_derivatives(last, drawn((3, 1, 2, 8), (1, 8, 2), (1, 2, 2), (1, 3, 2), (1, 3, 8)))


def test_a_users_function_transform_passes_through_the_scaling():
    maps, scale, shift = drawn((2, 3), 3, 3)
    slope = torch.func.grad(lambda each: scaled_and_shifted(maps, each, shift).sum())(scale)
    torch.testing.assert_close(slope, maps.sum(dim=0))
