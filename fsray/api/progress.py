"""Live progress on standard error: a bar on a terminal, and plain lines elsewhere."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, SpinnerColumn, TextColumn
from rich.progress import Progress as Bar

from fsray.engine.schedule import Progress, Schedule

_BAR_INTERVAL_SECONDS = 0.25
_LINE_INTERVAL_SECONDS = 10.0


@contextmanager
def live_progress(
    schedule: Schedule, workers: int, console: Console
) -> Iterator[Callable[[], None]]:
    """Gives a function to call often; it redraws when that is due."""
    columns = SpinnerColumn(), BarColumn(12), TextColumn("{task.description}", markup=False)
    bar = Bar(*columns, console=console, transient=True, disable=not console.is_interactive)
    row = bar.add_task("", total=1)
    start, due = time.monotonic(), 0.0

    def tick() -> None:
        nonlocal due
        now = time.monotonic()
        if now < due:
            return
        progress = schedule.progress(workers)
        if console.is_interactive:
            bar.update(row, completed=progress.share, description=describe(progress))
            due = now + _BAR_INTERVAL_SECONDS
        else:
            console.print(f"[{duration(now - start)}] {describe(progress)}", soft_wrap=True)
            due = now + max(
                _LINE_INTERVAL_SECONDS, (now - start) / 50
            )  # a long run's log stays short

    if console.is_interactive:
        bar.start()
    try:
        yield tick
    finally:
        if console.is_interactive:
            bar.stop()


def describe(progress: Progress) -> str:
    share = f" {progress.lone_share:.0%}" if progress.lone_share else ""
    kinds = f" ({', '.join(progress.running)}{share})" if progress.running else ""
    parts = [
        f"{progress.done} stages done",
        f"{sum(progress.running.values())} running{kinds}",
        f"{progress.waiting} waiting",
    ]
    if progress.failed:
        parts.append(f"{progress.failed} failed")
    if progress.seconds_left is not None:
        parts.append(f"{duration(progress.seconds_left)} left")
    return ", ".join(parts)


def duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours} h {minutes:02} min" if hours else f"{minutes}:{seconds:02}"
