"""How many trials run at a time, and what each gets."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal

from fsray.errors import InputError
from fsray.host.allocation import allowed_cpus, allowed_gpus, allowed_memory

# What trials run on. On a `cluster`, only the workers know whether they have a GPU.
DeviceKind = Literal["cpu", "cuda", "cluster", "cluster_cpu"]

_BYTES_PER_WORKER = 1.5 * 2**30
_MOST_WORKERS = 4096  # on a cluster; its nodes set the real limit


@dataclass(frozen=True)
class Machine:
    cpus: int
    gpus: int
    memory: int

    @classmethod
    def here(cls, count_gpus: Callable[[], int] = allowed_gpus) -> "Machine":
        return cls(allowed_cpus(), count_gpus(), allowed_memory())


@dataclass(frozen=True)
class Resources:
    """What every trial gets. All have one shape, since Tune restarts a worker for another."""

    workers: int
    cpus_per_trial: int
    gpus_per_trial: float
    gpus: int = 0
    alone: bool = False  # whether times from a shared device will not do
    on_cluster: bool = False

    @property
    def sharing(self) -> int:
        """The most trials that share one device."""
        if not self.gpus_per_trial:
            return self.workers
        return min(self.workers, trials_per_gpu(self.gpus_per_trial))

    def readers(self, cpus: int, gpus: int) -> int:
        """The threads that read a trial's images, on a machine with so many cores and GPUs."""
        if not self.gpus_per_trial:
            return self.cpus_per_trial
        slots = min(max(gpus, 1) * trials_per_gpu(self.gpus_per_trial), self.workers)
        return max(cpus // slots, self.cpus_per_trial)

    @property
    def on_empty_devices(self) -> "Resources":
        if not self.gpus_per_trial:
            return replace(self, workers=1)
        return replace(self, workers=min(self.workers, self.gpus or self.workers), gpus_per_trial=1)


@dataclass(frozen=True)
class Request:
    """The resources that the user asked for.

    A trial's threads do not follow from the worker count, since they change the rounding.
    """

    workers: int | None = None
    cpus_per_trial: int = 1
    gpus_per_trial: float | None = None
    alone: bool = False
    count_gpus: Callable[[], int] = allowed_gpus  # of this machine, that the task can use

    def __post_init__(self) -> None:
        for option, count in (("workers", self.workers), ("cpus-per-trial", self.cpus_per_trial)):
            if count is not None and count < 1:
                raise InputError(f"--{option} must be 1 or more, not {count}.")
        if self.gpus_per_trial and not 0.01 <= self.gpus_per_trial <= 1:
            raise InputError(
                f"--gpus-per-trial must be 0, 1 or a fraction from 0.01, not "
                f"{self.gpus_per_trial:g}: a trial uses one GPU."
            )

    def here(self) -> Resources:
        return self.on_machine(Machine.here(self.count_gpus))

    def device(self, address: str | None) -> DeviceKind:
        if address:
            return "cluster" if self.gpus_per_trial != 0 else "cluster_cpu"
        return "cuda" if self.gpus_per_trial != 0 and self.count_gpus() else "cpu"

    def on_machine(self, machine: Machine) -> Resources:
        cpus, gpus = self.cpus_per_trial, self._gpus(machine.gpus > 0)
        if cpus > machine.cpus:
            raise InputError(
                f"--cpus-per-trial {cpus} was asked for, and this machine gives 1 to "
                f"{machine.cpus}."
            )
        if gpus and not machine.gpus:
            raise InputError(
                f"--gpus-per-trial {gpus:g} asks for a GPU, and there are 0 usable GPUs on this "
                "machine. Leave the option out to run on the CPU."
            )
        if gpus:
            slots = machine.gpus * trials_per_gpu(gpus)
            return Resources(
                min(self.workers or slots, slots), cpus, gpus, machine.gpus, self.alone
            )
        slots = min(machine.cpus // cpus, int(machine.memory / _BYTES_PER_WORKER))
        workers = self.workers or (1 if self.alone else max(slots, 1))
        return Resources(workers, cpus, 0, alone=self.alone)

    def on_cluster(self, has_gpus: bool) -> Resources:
        gpus = self._gpus(has_gpus)
        workers = self.workers or (1 if self.alone and not gpus else _MOST_WORKERS)
        return Resources(workers, self.cpus_per_trial, gpus, alone=self.alone, on_cluster=True)

    def _gpus(self, has_gpus: bool) -> float:
        gpus = int(has_gpus) if self.gpus_per_trial is None else self.gpus_per_trial
        if self.alone and (0 < gpus < 1 or (not gpus and (self.workers or 1) > 1)):
            raise InputError(
                "This study times each stage alone on its device: it takes one worker on a CPU, "
                "and a whole GPU for each trial. Leave out --workers and --gpus-per-trial."
            )
        return gpus


def trials_per_gpu(fraction: float) -> int:
    return math.floor(1 / fraction + 1e-9)
