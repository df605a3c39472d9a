"""Batch norm with its second derivative written out, which torch composes of many operations."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fsray.errors import StageError


class ForSecondDerivatives(TorchFunctionMode):
    """Within it, any batch norm that takes its batch's statistics has that derivative."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return (_batch_norm if func is F.batch_norm else func)(*args, **kwargs or {})


def _batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Any:
    is_plain = weight is not None and bias is not None and input.dtype == weight.dtype
    if training and is_plain and input.numel() > input.shape[1]:
        return _Norm.apply(input, weight, bias, running_mean, running_var, momentum, eps)
    return F.batch_norm(input, running_mean, running_var, weight, bias, training, momentum, eps)


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, batch: Tensor, weight: Tensor, bias: Tensor, *more: Any) -> Tensor:
        *running, momentum, eps = more
        result, *statistics = torch.native_batch_norm(
            batch, weight, bias, running[0], running[1], True, momentum, eps
        )
        context.save_for_backward(batch, weight, *statistics)
        return result

    @staticmethod
    def backward(context: Any, slope: Tensor) -> tuple[Tensor | None, ...]:
        return *_NormSlopes.apply(slope, *context.saved_tensors), None, None, None, None


class _NormSlopes(torch.autograd.Function):
    """The gradients of a batch norm's input, γ and β.

    With x̂ the normalised input, r the inverse deviation, and P the projection that removes a
    channel's constant and its multiple of x̂, they are γ·r·P(slope), Σ slope·x̂ and Σ slope.
    """

    @staticmethod
    def forward(context: Any, *inputs: Tensor) -> tuple[Tensor, ...]:
        slopes = _projected(*inputs)
        context.save_for_backward(*inputs, slopes[1])
        return slopes

    @staticmethod
    def backward(context: Any, *outer: Tensor) -> tuple[Tensor | None, ...]:
        _refuse_a_third()
        slope, batch, weight, mean, r, slope_along = context.saved_tensors
        of_input, of_weight, of_bias = outer
        shape, count = (-1, *[1] * (batch.ndim - 2)), batch.numel() // len(weight)
        normalised = (batch - mean.view(shape)).mul_(r.view(shape))
        projected, along, _ = _projected(of_input, batch, None, mean, r)
        for_weight = (slope * projected).sum(_others(batch))
        for_slope = torch.addcmul(of_bias.view(shape), normalised, of_weight.view(shape))
        for_slope.addcmul_(projected, weight.view(shape))

        gain = (weight * r).div_(-count)
        for_normalised = slope * torch.addcmul(of_weight, gain, along).view(shape)
        for_normalised.addcmul_(of_input, (gain * slope_along).view(shape))
        for_batch = _projected(for_normalised, batch, None, mean, r)[0]
        for_batch.addcmul_(normalised, (gain * for_weight).view(shape))  # through r
        return for_slope, for_batch, for_weight, None, None


def _projected(
    values: Tensor, batch: Tensor, weight: Tensor | None, mean: Tensor, r: Tensor
) -> tuple[Tensor, ...]:
    """weight·r·P(values), Σ values·x̂ and Σ values."""
    weight = torch.ones_like(r) if weight is None else weight  # CUDA gives no sums without one
    found: tuple[Tensor, ...] = torch.ops.aten.native_batch_norm_backward(
        values, batch, weight, None, None, mean, r, True, 0.0, [True] * 3
    )
    return found


def norm_factors(batch: Tensor, weight: Tensor, bias: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """The scale and the shift [1, channels, 1, ...] that a batch norm would apply to this batch."""
    factors: tuple[Tensor, Tensor] = _Factors.apply(batch, weight, bias, eps)
    return factors


class _Factors(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, batch: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Any:
        variance, mean = torch.var_mean(batch, _others(batch), correction=0, keepdim=True)
        r = variance.add_(eps).rsqrt_()
        scale = weight.view_as(r) * r
        context.save_for_backward(batch, weight, mean, r)
        return scale, torch.addcmul(bias.view_as(r), mean, scale, value=-1)

    @staticmethod
    def backward(context: Any, of_scale: Tensor, of_shift: Tensor) -> Any:
        slopes = _FactorSlopes.apply(of_scale, of_shift, *context.saved_tensors)
        return *slopes, of_shift.flatten(), None


class _FactorSlopes(torch.autograd.Function):
    """The gradients of the batch and of γ.

    With n = of_scale − of_shift·mean, they are −(γ·r / count)·(of_shift + n·r·x̂) and n·r.
    """

    @staticmethod
    def forward(context: Any, *inputs: Tensor) -> Any:
        of_scale, of_shift, batch, weight, mean, r = inputs
        for_weight = torch.addcmul(of_scale, of_shift, mean, value=-1).mul_(r)
        gain = (weight.view_as(r) * r).div_(-batch.numel() // len(weight))
        normalised = (batch - mean).mul_(r)
        context.save_for_backward(of_shift, weight, mean, r, for_weight, gain, normalised)
        return torch.addcmul(of_shift, normalised, for_weight).mul_(gain), for_weight.flatten()

    @staticmethod
    def backward(context: Any, of_batch: Tensor, of_weight: Tensor) -> Any:
        _refuse_a_third()
        of_shift, weight, mean, r, net, gain, normalised = context.saved_tensors
        count, others = normalised.numel() // len(weight), _others(normalised)
        total = of_batch.sum(others, keepdim=True)
        along = (of_batch * normalised).sum(others, keepdim=True)
        for_gain = torch.addcmul(of_shift * total, net, along)
        for_net = torch.addcmul(of_weight.view_as(r), gain, along)
        for_scale, direct = for_net * r, gain * net
        # With respect to the logarithm of r, and to the mean.
        for_log = torch.addcmul(for_net * net, for_gain, gain).addcmul_(direct, along)
        direct = direct.mul_(r)
        for_mean = torch.addcmul(for_scale * of_shift, direct, total)
        for_batch = torch.addcmul(for_mean, normalised, for_log.mul_(r)).div_(-count)
        return (
            for_scale,
            torch.addcmul(gain * total, for_scale, mean, value=-1),
            for_batch.addcmul_(of_batch, direct),
            for_gain.mul_(r).div_(-count).flatten(),
            None,
            None,
        )


def _others(batch: Tensor) -> tuple[int, ...]:
    return 0, *range(2, batch.ndim)


def _refuse_a_third() -> None:
    if torch.is_grad_enabled():
        raise StageError("It takes a third derivative of a batch norm, and fsray has only two.")
