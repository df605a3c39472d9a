"""Mixed precision: convolutions in bfloat16, and what is taken from their maps in float32."""

from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor

from fsray.config.settings import Precision


def computing_in(precision: Precision, device: torch.device) -> AbstractContextManager[object]:
    """Weights stay in float32, and so do the statistics of torch's own norm layers."""
    if precision == "fp32":
        return nullcontext()
    return torch.autocast(device.type, torch.bfloat16, cache_enabled=False)


def unrounded(values: Tensor) -> Tensor:
    """In float32, or in float64 if that is what they are in."""
    return values.float() if getattr(values, "dtype", None) == torch.bfloat16 else values
