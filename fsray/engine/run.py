"""Runs a schedule: input stages here, the others as Tune trials or here too."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import torch

from fsray.engine.cluster import ray_for
from fsray.engine.resources import Resources
from fsray.engine.schedule import Schedule, Steering
from fsray.stages.execute import Order, execute
from fsray.stages.job import Observer
from fsray.stages.stage import Task
from fsray.store.store import Store


def run_input_stages(schedule: Schedule, store: Store, tick: Callable[[], None]) -> None:
    """Decode before Ray starts: an unreadable image is refused, and workers need no data."""
    while schedule.driver_goes_next and (task := schedule.take()):
        _run_in_driver(task, schedule, store, "cpu", tick)


def run_here(schedule: Schedule, store: Store, device: str, tick: Callable[[], None]) -> None:
    """Run every stage in this process, one after another, without Ray."""
    while task := schedule.take():
        _run_in_driver(task, schedule, store, device, tick)


def run_on_ray(
    schedule: Schedule,
    store: Store,
    resources: Resources,
    tick: Callable[[], None],
    steering: Steering | None = None,
) -> None:
    """Ray starts only if there is work for it."""
    if schedule.is_over:
        return
    with ray_for(resources), _terminate_as_interrupt():
        from fsray.engine.tuner import run_trials  # imports Ray, which reads its environment then

        run_trials(
            schedule,
            resources,
            lambda task: partial(_execute_in_worker, Order.of(task), store, resources),
            tick,
            steering,
        )


def _run_in_driver(
    task: Task, schedule: Schedule, store: Store, device: str, tick: Callable[[], None]
) -> None:
    def advance(share: float) -> None:
        schedule.advance(task.key, share)
        tick()

    execute(Order.of(task), store, torch.device(device), progress=advance)
    schedule.finish(task.key)


def _execute_in_worker(
    order: Order,
    store: Store,
    resources: Resources,
    device: str,
    progress: Callable[[float], None],
    observe: Observer,
) -> None:
    execute(
        order, store, torch.device(device), resources.sharing, progress, observe, resources.alone
    )


@contextmanager
def _terminate_as_interrupt() -> Iterator[None]:
    """Ray's own handler for SIGTERM aborts the process before results are written."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)
