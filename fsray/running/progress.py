"""Live progress on standard error: a bar on a terminal, and plain lines elsewhere."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, SpinnerColumn, TextColumn
from rich.progress import Progress as Bar

from fsray.engine.interrupts import raise_if_asked
from fsray.engine.schedule import Progress, Schedule
from fsray.errors import counted
from fsray.running.console import duration
from fsray.running.stall_warning import warning_of_stalls
from fsray.store.logbook import Logbook

_BAR_INTERVAL_SECONDS = 0.25
_LINE_INTERVAL_SECONDS = 10.0
_COUNTING_SHARE = 0.01  # of the time, since each count goes through every node


@contextmanager
def live_progress(
    schedule: Schedule, workers: Callable[[], int], console: Console, logbook: Logbook
) -> Iterator[Callable[[], None]]:
    """Gives a function to call often; it redraws when that is due."""
    columns = SpinnerColumn(), BarColumn(12), TextColumn("{node.description}", markup=False)
    bar = Bar(*columns, console=console, transient=True, disable=not console.is_interactive)
    row = bar.add_task("", total=1)
    start, due, line_due, told = time.monotonic(), 0.0, 0.0, 0

    def tick() -> None:
        nonlocal due, line_due, told
        raise_if_asked()
        for text in list(schedule.notices.values())[told:]:
            console.print(text, soft_wrap=True)
            told += 1
        now = time.monotonic()
        if now < due:
            return
        progress = schedule.progress(workers())
        logbook.note(progress=(text := describe(progress)))
        due = now + max(_BAR_INTERVAL_SECONDS, (time.monotonic() - now) / _COUNTING_SHARE)
        if console.is_interactive:
            bar.update(row, completed=progress.share, description=text)
        elif now >= line_due:
            console.print(f"[{duration(now - start)}] {text}", soft_wrap=True)
            # A long run's log stays short.
            line_due = now + max(_LINE_INTERVAL_SECONDS, (now - start) / 50)

    if console.is_interactive:
        bar.start()
    try:
        with warning_of_stalls(schedule, console):
            yield tick
    finally:
        if console.is_interactive:
            bar.stop()


def describe(progress: Progress) -> str:
    share = f" {progress.lone_share:.0%}" if progress.lone_share else ""
    kinds = f" ({', '.join(progress.running)}{share})" if progress.running else ""
    parts = [
        f"{counted(progress.done, 'stage')} done",
        f"{sum(progress.running.values())} running{kinds}",
        f"{progress.waiting} waiting",
    ]
    if holders := progress.holders:
        parts.append(f"{len(holders)} running in another study ({holders[0]})")
    if progress.failed:
        parts.append(f"{progress.failed} failed")
    if progress.seconds_left is not None:
        parts.append(f"{duration(progress.seconds_left)} left")
    return ", ".join(parts)
