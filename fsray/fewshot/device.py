"""Which device can be used, copies to it, and the memory and threads that a trial may use."""

import gc
import re
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from fsray.engine.resources import DeviceKind
from fsray.errors import StageError


def upload(values: NDArray[Any] | Tensor, device: torch.device) -> Tensor:
    """Copies values to a device, through pinned memory so as not to wait for a GPU's queue."""
    tensor = torch.as_tensor(values)
    if device.type == "cuda":
        return tensor.contiguous().pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def wait_for(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def usable_gpus() -> int:
    """The number of GPUs that torch can compute on. Its own count includes others."""
    return 0 if why_no_gpu() else torch.cuda.device_count()


def default_device() -> DeviceKind:
    return "cuda" if usable_gpus() else "cpu"


@cache
def why_no_gpu() -> str:
    """Why the cards that this machine has cannot be used, which it says once. Else nothing."""
    if not torch.cuda.device_count():
        return ""
    with warnings.catch_warnings(action="ignore"):
        if torch.cuda.is_available():
            builds = (int(re.findall(r"\d+", each)[0]) for each in torch.cuda.get_arch_list())
            cards = range(torch.cuda.device_count())
            major, minor = min(map(torch.cuda.get_device_capability, cards))
            if torch.version.hip or 10 * major + minor >= min(builds, default=0):
                return ""
            reason = f"it has no code for a card of compute capability {major}.{minor}"
        else:
            reason = (
                f"its CUDA {torch.version.cuda} cannot start, as under a driver that is too old"
            )
    reason = f"torch {torch.__version__} cannot use this machine's GPU: {reason}."
    print(f"{reason} To use the GPU, install a build of torch that suits it.", file=sys.stderr)
    return reason


def has_native_bf16(device: str) -> bool:
    if device == "cuda":
        return all(torch.cuda.get_device_capability(e)[0] >= 8 for e in range(usable_gpus()))
    with suppress(OSError):
        return bool(re.search(rb"\b(avx512|amx)_bf16\b", Path("/proc/cpuinfo").read_bytes()))
    return False


def take_share_of(device: torch.device, sharing: int) -> None:
    """Keeps a trial within its part of a GPU's memory, so that it cannot starve the others."""
    if device.type == "cuda":
        if reason := why_no_gpu():
            raise StageError(f"{reason} --gpus-per-trial 0 runs on the CPU.")
        torch.cuda.set_per_process_memory_fraction(1 / sharing)


def release_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


@contextmanager
def using_threads(count: int) -> Iterator[None]:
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
    """The peak memory since `forget_peak`: of a GPU's tensors, or on Linux of the process."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    with suppress(OSError):
        if found := re.search(rb"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_bytes()):
            return int(found[1]) * 1024
    return None
