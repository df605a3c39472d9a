"""Two derivatives of fsray's batch norms, against finite differences."""

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import gradcheck, gradgradcheck

from fsray import StageError
from fsray.fewshot.models.episode_statistics import BatchOnlyNorm, SharedStatistics
from fsray.fewshot.models.second_order import ForSecondDerivatives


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
    layer = BatchOnlyNorm(len(weight))
    with SharedStatistics().within(layer):
        return torch.func.functional_call(layer, {"weight": weight, "bias": bias}, batch)


@pytest.mark.parametrize("shape", [(5, 3), (3, 3, 2, 2)])
@pytest.mark.parametrize("function", [norm, by_factors])
def test_batch_norm(function, shape):
    batch, weight, bias = inputs = drawn(shape, 3, 3)
    expected = F.batch_norm(batch, None, None, weight, bias, training=True)
    torch.testing.assert_close(function(*inputs), expected)
    assert "Native" not in function(*inputs).grad_fn.name()
    assert_two_derivatives(function, inputs)


def test_running_statistics_move_as_torchs():
    (batch, weight, bias), statistics = drawn((5, 3), 3, 3), torch.ones(2, 2, 3).double()
    norm(batch, weight, bias, statistics[0])
    F.batch_norm(batch, *statistics[1], weight, bias, training=True)
    assert torch.equal(*statistics)


def test_a_third_derivative_is_refused_and_not_left_out():
    inputs = drawn((5, 3), 3, 3)
    (first,) = torch.autograd.grad(norm(*inputs)[0].sum(), inputs[0], create_graph=True)
    with pytest.raises(StageError, match="third derivative"):
        torch.autograd.grad(first[0].sum(), inputs[0], create_graph=True)
