"""Paths as users give them."""

import os
from pathlib import Path

Location = str | os.PathLike[str]


def absolute(location: Location) -> Path:
    """What the path means where the command was typed. An unknown `~user` stays as it is."""
    return Path(os.path.realpath(os.path.expanduser(location)))  # noqa: PTH111
