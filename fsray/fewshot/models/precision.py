"""Mixed precision: convolutions in bfloat16, and what is taken from their maps in float32."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch
from torch import Tensor

from fsray.fewshot.settings import Precision


@contextmanager
def products_in(precision: Precision) -> Iterator[None]:
    """Sets how a GPU multiplies float32. By default cuDNN rounds to TF32, which `fp32` is not."""
    is_rounded, products = precision == "tf32", torch.backends.cuda.matmul
    before, products.allow_tf32 = products.allow_tf32, is_rounded
    try:
        with torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=is_rounded):
            yield
    finally:
        products.allow_tf32 = before


def computing_in(precision: Precision, device: torch.device) -> AbstractContextManager[object]:
    """Weights stay in float32, and so do the statistics of torch's own norm layers."""
    if precision != "bf16":
        return nullcontext()
    return torch.autocast(device.type, torch.bfloat16, cache_enabled=False)


def unrounded(values: Tensor) -> Tensor:
    """In float32, or in float64 if that is what they are in."""
    return values.float() if getattr(values, "dtype", None) == torch.bfloat16 else values


def scaled_and_shifted(maps: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    """maps × scale + shift in the maps' precision. Float32 factors would promote what follows."""
    return torch.addcmul(shift.to(maps.dtype), maps, scale.to(maps.dtype))
