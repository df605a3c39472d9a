"""Options and exit statuses that several commands share."""

import atexit
import gc
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

from fsray.config.errors import InputError, StageError

INCOMPLETE = 1
REFUSED = 2

Data = Annotated[
    Path | None,
    typer.Option(metavar="DIR", help="Data sets by name. Default: FSRAY_DATA, or ./data."),
]
Out = Annotated[Path, typer.Option(metavar="DIR", help="Results, the store and MLflow's database.")]
Json = Annotated[bool, typer.Option("--json", help="Print only JSON on standard output.")]


def new_app() -> typer.Typer:
    # torch and MLflow create millions of lasting objects. Searching them for cycles while they
    # load, and again at exit, takes seconds of a command that has little else to do.
    gc.set_threshold(200_000)
    atexit.register(gc.freeze)
    return typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)


@contextmanager
def plain_errors() -> Iterator[None]:
    """Show the cause without a traceback."""
    try:
        yield
    except (InputError, StageError) as error:
        typer.echo(f"Error: {error}", err=True)
        raise typer.Exit(REFUSED if isinstance(error, InputError) else INCOMPLETE) from None
    except KeyboardInterrupt:
        typer.echo("Interrupted. The same command goes on from here.", err=True)
        raise typer.Exit(INCOMPLETE) from None
