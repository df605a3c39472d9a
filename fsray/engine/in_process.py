"""Runs stages in this process, without Ray."""

from collections.abc import Callable
from functools import partial

from fsray.engine.execute import Order, execute
from fsray.engine.leases import Leases
from fsray.engine.schedule import Schedule
from fsray.engine.stage import Node
from fsray.store.store import Store


def run_input_stages(schedule: Schedule, store: Store, tick: Callable[[], None]) -> None:
    """Decode before any trial: an unreadable image is refused, and workers need no data."""
    while schedule.driver_goes_next and (node := schedule.take()):
        _run_in_driver(node, schedule, store, "cpu", tick)


def run_here(schedule: Schedule, store: Store, device: str, tick: Callable[[], None]) -> None:
    """Run every stage, one after another."""
    while node := schedule.take():
        _run_in_driver(node, schedule, store, device, tick)


def _run_in_driver(
    node: Node, schedule: Schedule, store: Store, device: str, tick: Callable[[], None]
) -> None:
    def advance(share: float) -> None:
        schedule.advance(node.key, share)
        tick()

    work = partial(execute, order := Order.of(node), store, device, progress=advance)
    schedule.finish(node.key, Leases(store).wait_and_take(order, work, schedule, tick))
