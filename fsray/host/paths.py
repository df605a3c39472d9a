"""Paths as users give them."""

import os
from pathlib import Path
from urllib.parse import quote, unquote

Location = str | os.PathLike[str]


def absolute(location: Location) -> Path:
    """What the path means where the command was typed. An unknown `~user` stays as it is."""
    return Path(os.path.realpath(os.path.expanduser(location)))  # noqa: PTH111


def path_or_name(given: Location) -> str:
    """A command's argument as a data set: a path if something is there, and otherwise a name."""
    return str(absolute(given) if given and Path(given).exists() else given)


def sqlite_url(file: Path) -> str:
    return f"sqlite:///{quote(file.as_posix(), safe='/:')}"


def sqlite_file(url: str) -> Path | None:
    """None for any other kind of address."""
    if not url.startswith("sqlite:///"):
        return None
    return absolute(unquote(url.removeprefix("sqlite:///").partition("?")[0]))
