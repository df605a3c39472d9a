"""Copies to a device, and the memory and threads that a trial may use."""

import gc
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor


def upload(values: NDArray[Any] | Tensor, device: torch.device) -> Tensor:
    """An ordinary copy to a GPU waits for all the work queued there; a pinned one does not."""
    tensor = torch.as_tensor(values)
    if device.type == "cuda":
        return tensor.contiguous().pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def wait_for(device: torch.device) -> None:
    """Until it has done all the work that is queued there."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def release_memory() -> None:
    """To the other processes on the device."""
    gc.collect()
    torch.cuda.empty_cache()


@contextmanager
def using_threads(count: int) -> Iterator[None]:
    """Their number changes the rounding."""
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def spare_bytes(device: torch.device, sharing: int) -> int:
    """What is free on a GPU, within an equal share for each of the trials on it.

    Rounded down to a power of two, so that chunk sizes seldom differ between runs.
    """
    free, total = torch.cuda.mem_get_info(device)
    held = torch.cuda.memory_allocated(device)
    spare = min(free + torch.cuda.memory_reserved(device), total // sharing) - held
    return 1 << (spare.bit_length() - 1) if spare > 0 else 0


def forget_peak(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
    else:
        with suppress(OSError):
            Path("/proc/self/clear_refs").write_text("5")


def peak_bytes(device: torch.device) -> int | None:
    """Since `forget_peak`: a GPU's tensors, or else the whole process, which only Linux tells."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    with suppress(OSError):
        if found := re.search(rb"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_bytes()):
            return int(found[1]) * 1024
    return None
