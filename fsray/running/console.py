"""Messages on standard error."""

import time
from typing import Any

from rich.console import Console

from fsray.data.workspace import Reporter

_QUIET_SECONDS = 3.0


def stderr_console(shown: bool = True, redrawn: bool = True) -> Console:
    """Users' names are printed as they are, never read as markup."""
    plain: dict[str, Any] = {"markup": False, "highlight": False, "emoji": False}
    return Console(
        stderr=True, quiet=not shown, force_interactive=None if redrawn else False, **plain
    )


def step_reporter(console: Console) -> Reporter:
    """Says how far a download or a pass over files has come. A quick one says nothing."""
    start = time.monotonic()
    due = start + _QUIET_SECONDS

    def report(activity: str, share: float) -> None:
        nonlocal due
        now = time.monotonic()
        if now >= due:
            console.print(f"{activity}: {share:.0%}", soft_wrap=True)
            due = now + max(_QUIET_SECONDS, (now - start) / 20)

    return report


def duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours} h {minutes:02} min" if hours else f"{minutes}:{seconds:02}"
