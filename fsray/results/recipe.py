"""How a study was run, as far as its cells do not say."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Recipe:
    # The study's file first, then the user's modules, by the paths that they are imported under.
    files: dict[str, str]
    options: list[str]  # of a command that runs this grid; none if no command can
    versions: dict[str, str]  # on the machine that gave the command
    # The checksums of the other files that this code opened as it was imported, or names.
    reads: dict[str, str] = field(default_factory=dict)
    named: dict[str, str] = field(default_factory=dict)
    # Where the command was typed, then the folders that `files` are in, the study's first.
    folders: list[str] = field(default_factory=list)
    has_own_data_set: bool = False
