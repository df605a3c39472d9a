"""Tells whether an MLflow database has changed, without the seconds that opening it takes."""

from contextlib import suppress
from pathlib import Path

from fsray.config.paths import sqlite_file
from fsray.data.workspace import fingerprint


def database_state(uri: str) -> str | None:
    """Changes with every write to an SQLite database. Of other places it cannot be known."""
    with suppress(OSError):
        if (file := sqlite_file(uri)) and not Path(f"{file}-wal").exists():
            return fingerprint(str(file))
    return None
