"""Keeps MLflow and the record up to date from a thread, so that Tune's loop never waits."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from fsray.api.collect import Collector
from fsray.engine.schedule import Schedule
from fsray.tracking.runs import RunRecord, cell_record, stage_record
from fsray.tracking.tracker import Tracker

_INTERVAL_SECONDS = 5.0
_SAVING_SHARE = 0.02  # of the time, since each save rewrites every episode


def records(collector: Collector) -> Iterator[RunRecord]:
    for stage, identity in collector.shared_stages():
        yield stage_record(stage, identity)
    for cell in collector.cells():
        if cell.status != "unfinished":
            yield cell_record(cell)


@contextmanager
def mirroring(
    tracker: Tracker, collector: Collector, schedule: Schedule, save_progress: Callable[[], None]
) -> Iterator[None]:
    stop = threading.Event()

    def mirror() -> None:
        logged, saved, save_due = -1, -1, 0.0
        while not stop.wait(_INTERVAL_SECONDS):
            settled = len(schedule.finished) + len(schedule.errors)
            # The pass after the run catches up, and reports an error that persists.
            with suppress(Exception):
                if settled != saved and (start := time.monotonic()) >= save_due:
                    save_progress()
                    saved, save_due = settled, start + (time.monotonic() - start) / _SAVING_SHARE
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
