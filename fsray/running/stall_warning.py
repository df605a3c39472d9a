"""Warns of a stage that has stopped showing progress. Only the user can tell hung from slow."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console

from fsray.engine.schedule import Schedule
from fsray.parts.guards import patience_seconds
from fsray.running.console import duration

_USUAL_PAUSES = 5  # a stage whose epochs are long is given that many of them


@contextmanager
def warning_of_stalls(schedule: Schedule, console: Console) -> Iterator[None]:
    """From a thread, since the stage that hangs may be in this process."""
    patience, ended = patience_seconds(), threading.Event()

    def watch() -> None:
        told: dict[str, float] = {}
        while not ended.wait(min(patience / 4, 10)):
            silent = {
                key: seconds
                for key, (seconds, longest_before) in schedule.silences().items()
                if seconds > max(patience, _USUAL_PAUSES * longest_before)
            }
            told = {key: told[key] for key in told.keys() & silent}
            if due := [key for key in silent if silent[key] > 2 * told.get(key, 0)]:
                told |= silent
                warning = _warning(schedule, due[0], silent[due[0]], len(silent) - 1)
                console.print(warning, soft_wrap=True)

    watcher = threading.Thread(target=watch, name="fsray-silence", daemon=True)
    watcher.start()
    try:
        yield
    finally:
        ended.set()
        watcher.join()


def _warning(schedule: Schedule, key: str, seconds: float, others: int) -> str:
    stage = schedule.nodes[key].stage
    also = f", and {others:,} more are silent too" if others else ""
    return (
        f"A stage of {stage.label} has shown no progress for {duration(seconds)}{also}. It "
        "may hang, wait for a node, or only be slow. Stopping the run keeps its last checkpoint. "
        f"What it printed in a worker is in the store's logs/{key}.txt."
    )
