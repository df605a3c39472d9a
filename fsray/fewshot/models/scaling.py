"""A scale and a shift of each channel, as norm layers and the transformation apply them."""

from typing import Any

import torch
from torch import Tensor


def scaled_and_shifted(maps: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    """In the maps' own precision: float32 factors would promote all that follows."""
    result: Tensor = _Scaling.apply(maps, scale.to(maps.dtype), shift.to(maps.dtype))
    return result


class _Scaling(torch.autograd.Function):
    """As `addcmul`, whose own gradient also multiplies all the maps by 1."""

    generate_vmap_rule = True

    @staticmethod
    def forward(maps: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
        return torch.addcmul(shift, maps, scale)

    @staticmethod
    def setup_context(context: Any, inputs: Any, output: Any) -> None:
        context.save_for_backward(*inputs[:2])

    @staticmethod
    def backward(context: Any, slope: Tensor) -> tuple[Tensor | None, ...]:
        (maps, scale), wanted = context.saved_tensors, context.needs_input_grad
        return (
            slope * scale if wanted[0] else None,
            (slope * maps).sum_to_size(scale.shape) if wanted[1] else None,
            slope.sum_to_size(scale.shape) if wanted[2] else None,
        )
