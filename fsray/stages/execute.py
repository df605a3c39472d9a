"""Runs one stage and publishes its artifact, in a Tune trial or anywhere else."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any, Self

import torch
from torch import nn

from fsray.stages.job import Job
from fsray.stages.provenance import provenance
from fsray.stages.stage import Stage, Task
from fsray.store.disk import Artifact, Store
from fsray.store.manifest import Report


@dataclass(frozen=True)
class Order:
    """A task without its ancestors, small enough to send to a worker."""

    key: str
    stage: Stage
    description: dict[str, Any]

    @classmethod
    def of(cls, task: Task) -> Self:
        return cls(task.key, task.stage, task.description)


def execute(
    order: Order,
    store: Store,
    device: torch.device,
    sharing: int = 1,
    progress: Callable[[float], None] = lambda _: None,
) -> Artifact:
    """The parents must be in the store. If the stage raises, nothing is published."""
    if finished := store.find(order.key):  # by another study, since this one was planned
        return finished
    if not order.stage.runs_in_driver:
        _warm_up(device)
    inputs = {role: store.get(key).folder for role, key in order.description["parents"].items()}
    with store.attempt(order.key) as folder, _full_float32():
        job = Job(order.key, store, inputs, folder, device, progress)
        progress(0)
        outcome = order.stage.run(job)
        report = Report(
            key=order.key,
            **order.description,
            **vars(outcome),
            seconds=job.seconds,
            finished_at=time.time(),
            provenance=provenance(device, sharing),
        )
        return store.publish(folder, report)


@contextmanager
def _full_float32() -> Iterator[None]:
    """By default cuDNN rounds to TF32, which `precision=fp32` in a key does not mean."""
    with torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
        yield


@cache
def _warm_up(device: torch.device) -> None:
    """The first step in a process loads libraries for seconds. No stage should be charged that."""
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Linear(6, 2)).to(device)
    model(torch.ones(2, 3, 8, 8, device=device)).sum().backward()
    torch.optim.Adam(model.parameters()).step()
