"""The state of torch in this process, if anything has imported it. This module never does."""

import gc
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any


@contextmanager
def keeping_torch_settings() -> Iterator[None]:
    """Puts back those that change results, which would outlive the code that set them."""
    if not (torch := sys.modules.get("torch")):
        yield
        return
    pairs: list[tuple[Callable[[], Any], Callable[[Any], object]]] = [
        (torch.get_default_dtype, torch.set_default_dtype),
        (torch.get_float32_matmul_precision, torch.set_float32_matmul_precision),
        (torch.get_num_threads, torch.set_num_threads),
        (torch.is_grad_enabled, torch.set_grad_enabled),
        (torch.are_deterministic_algorithms_enabled, torch.use_deterministic_algorithms),
        (lambda: torch.backends.mkldnn.enabled, partial(setattr, torch.backends.mkldnn, "enabled")),
    ]

    def value_of(read: Callable[[], Any]) -> Any:
        with suppress(RuntimeError):  # the precision has no one value once backends differ in it
            return read()

    before = [value_of(read) for read, _ in pairs]
    try:
        yield
    finally:
        for (read, write), value in zip(pairs, before, strict=True):
            if value is not None and value_of(read) != value:
                write(value)


def is_device_lost(error: BaseException) -> bool:
    """Whether the error has cost the CUDA context, so that the process must be replaced."""
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(error, torch.AcceleratorError)


def release_gpu_memory() -> None:
    """Gives what torch has cached to the other processes on the device."""
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        gc.collect()
        torch.cuda.empty_cache()
