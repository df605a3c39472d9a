"""Where a step's prints go while nobody is there to read them."""

import io
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from typing import TextIO
from unittest import mock

# Takes what is being done, and the share of it that is done. With no share, it is said at once.
Reporter = Callable[[str, float | None], None]


@contextmanager
def diverted_to(file: TextIO) -> Iterator[None]:
    def skip(*_: object, **__: object) -> None:
        print("breakpoint() is skipped here. It stops in a run with --in-process.", file=file)

    with (
        redirect_stdout(file),
        redirect_stderr(file),
        mock.patch.object(sys, "breakpointhook", skip),
    ):
        yield


@contextmanager
def silenced() -> Iterator[None]:
    with diverted_to(io.StringIO()):
        yield
