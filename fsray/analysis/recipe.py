"""How a study was run, as far as its cells do not say."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Recipe:
    # By their paths from the study's folder: its file first, then the user's modules beside it.
    files: dict[str, str]
    options: list[str]  # of a command that runs this grid; none if no command can
    versions: dict[str, str]  # on the machine that gave the command
