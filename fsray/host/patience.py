"""How long work may go on with no sign of progress."""

import os
from contextlib import suppress

from fsray.errors import InputError

_SECONDS = 600.0


def patience_seconds() -> float:
    text = os.environ.get("FSRAY_SILENCE_SECONDS") or _SECONDS
    with suppress(ValueError):
        if float(text) > 0:
            return float(text)
    raise InputError(f"FSRAY_SILENCE_SECONDS must be a number above 0, and is {text!r}.")
