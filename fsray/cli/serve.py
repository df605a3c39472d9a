"""`fsray serve`: MLflow for a cluster's head."""

from pathlib import Path
from typing import Annotated

import typer

from fsray.cli.options import Storage, plain_errors
from fsray.errors import InputError
from fsray.host.secrets import redact
from fsray.running.console import echo
from fsray.study.places import DEFAULT_OUT, Places, refusing
from fsray.tracking.ui import require_free


def serve(
    storage: Storage = None,
    database: Annotated[
        str | None,
        typer.Option(
            metavar="postgresql://...",
            envvar="FSRAY_MLFLOW_DATABASE",
            help="Default: SQLite, saved in the store and restored from it.",
        ),
    ] = None,
    out: Annotated[
        Path, typer.Option(metavar="DIR", help="Where SQLite's working copy is kept.")
    ] = Path(DEFAULT_OUT),
    port: Annotated[int, typer.Option(min=1, max=65535)] = 5000,
    save_every: Annotated[
        float, typer.Option(metavar="SECONDS", min=0.1, help="How often SQLite is saved.")
    ] = 30,
    stop_with: Annotated[
        int | None, typer.Option(metavar="PID", min=1, help="Stop when this process ends.")
    ] = None,
) -> None:
    """Serve MLflow on this machine only, and keep its runs in the store."""
    with plain_errors():
        from fsray.tracking.server import serve_database, serve_snapshots, stop_event

        if database and not database.startswith("postgres"):
            raise InputError(f"--database takes a postgresql:// address, not {redact(database)}.")
        require_free(port)
        places = Places.of(".", out, storage)
        places.has_store()  # refuses one that cannot be read
        files, stop = places.store.files, stop_event(stop_with)
        with refusing("Cannot serve MLflow"):
            if database:
                serve_database(database, files, port, stop, echo)
            else:
                serve_snapshots(files, places.out, port, save_every, stop, echo)
