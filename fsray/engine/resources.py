"""How many trials run at a time, and what each gets. Decided before Ray starts."""

import math
from dataclasses import dataclass

import joblib
import psutil

from fsray.config.errors import InputError

_BYTES_PER_WORKER = 1.5 * 2**30


@dataclass(frozen=True)
class Machine:
    cpus: int
    gpus: int
    memory: int

    @classmethod
    def here(cls) -> "Machine":
        import torch  # kept out of the module, which workers import before their first trial

        # joblib's count respects the affinity mask and the container's quota.
        return cls(joblib.cpu_count(), torch.cuda.device_count(), psutil.virtual_memory().total)


@dataclass(frozen=True)
class Resources:
    """One shape for all trials: Tune reuses a worker only for a trial of the same shape."""

    workers: int
    cpus_per_trial: int
    gpus_per_trial: float
    gpus: int = 0
    alone: bool = False  # whether times from a shared device will not do

    @property
    def sharing(self) -> int:
        """The most trials that share one device."""
        if not self.gpus_per_trial:
            return self.workers
        return min(self.workers, _trials_per_gpu(self.gpus_per_trial))


def choose_resources(
    machine: Machine,
    workers: int | None,
    cpus_per_trial: int,
    gpus_per_trial: float | None,
    alone: bool = False,
) -> Resources:
    """A trial's threads do not follow from the worker count, since they change the rounding."""
    if workers is not None and workers < 1:
        raise InputError(f"--workers must be 1 or more, not {workers}.")
    if not 1 <= cpus_per_trial <= machine.cpus:
        raise InputError(
            f"--cpus-per-trial {cpus_per_trial} was asked for, and this machine gives "
            f"1 to {machine.cpus}."
        )
    if gpus_per_trial is None:
        gpus_per_trial = min(machine.gpus, 1)
    if gpus_per_trial > 0 and not machine.gpus:
        raise InputError(
            f"--gpus-per-trial {gpus_per_trial:g} asks for a GPU, and torch finds 0 GPUs on this "
            "machine. Leave the option out to run on the CPU."
        )
    if not (gpus_per_trial == 0 or 0.01 <= gpus_per_trial <= 1):
        raise InputError(
            f"--gpus-per-trial must be 0, 1 or a fraction from 0.01, not {gpus_per_trial:g}: "
            "a trial uses one GPU."
        )
    if alone and (0 < gpus_per_trial < 1 or (not gpus_per_trial and (workers or 1) > 1)):
        raise InputError(
            "This study times each stage alone on its device: it takes one worker on a CPU, and "
            "a whole GPU for each trial. Leave out --workers and --gpus-per-trial."
        )

    if gpus_per_trial:
        slots = machine.gpus * _trials_per_gpu(gpus_per_trial)
        return Resources(
            min(workers or slots, slots), cpus_per_trial, gpus_per_trial, machine.gpus, alone
        )
    slots = min(machine.cpus // cpus_per_trial, int(machine.memory / _BYTES_PER_WORKER))
    return Resources(workers or (1 if alone else max(slots, 1)), cpus_per_trial, 0, alone=alone)


def _trials_per_gpu(fraction: float) -> int:
    return math.floor(1 / fraction + 1e-9)
