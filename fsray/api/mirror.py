"""Keeps MLflow up to date from a thread of its own, so that Tune's loop never waits for it."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from fsray.api.collect import Collector
from fsray.engine.schedule import Schedule
from fsray.tracking.runs import RunRecord, cell_record, stage_record
from fsray.tracking.tracker import Tracker

_INTERVAL_SECONDS = 5.0


def records(collector: Collector) -> Iterator[RunRecord]:
    for stage, identity in collector.shared_stages():
        yield stage_record(stage, identity)
    for cell in collector.cells():
        if cell.status != "unfinished":
            yield cell_record(cell)


@contextmanager
def mirroring(tracker: Tracker, collector: Collector, schedule: Schedule) -> Iterator[None]:
    stop = threading.Event()

    def mirror() -> None:
        logged = -1
        while not stop.wait(_INTERVAL_SECONDS):
            settled = len(schedule.finished) + len(schedule.errors)
            # The pass after the run catches up, and reports an error that persists.
            with suppress(Exception):
                if settled != logged:
                    tracker.log(r for r in records(collector) if not stop.is_set())
                    logged = settled

    thread = threading.Thread(target=mirror, name="fsray-mlflow", daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()
