"""The files under a folder, without what operating systems and notebooks leave behind."""

import os
import re
import unicodedata
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

from fsray.data.images import SUFFIXES, looks_like_image
from fsray.errors import InputError

Parts = tuple[str, ...]

_LITTER = {"__macosx", "__pycache__", "@eadir", "$recycle.bin", "system volume information"}
_LITTER |= {"thumbs.db", "desktop.ini", "icon\r"}
# Labels and notes often lie among the images. They are known not to be images themselves.
SIDE_FILES = (".csv", ".tsv", ".txt", ".json", ".jsonl", ".xml", ".md", ".mat", ":zone.identifier")


def text(name: str) -> str:
    """A name as text. macOS spells accents differently, and old names may not be UTF-8."""
    return unicodedata.normalize(
        "NFC", name.encode(errors="surrogateescape").decode(errors="backslashreplace")
    )


class Tree:
    """Links are followed. The folder is walked once, on first use."""

    def __init__(self, root: Path, files: dict[Parts, list[str]] | None = None) -> None:
        self.root = root
        if files is not None:
            self.files = files

    @cached_property
    def files(self) -> dict[Parts, list[str]]:
        """File names by folder, shallow folders first."""
        found = _walk(str(self.root), (), frozenset())
        return dict(sorted(found, key=lambda pair: (len(pair[0]), pair[0])))

    @cached_property
    def images(self) -> dict[Parts, list[str]]:
        """The same for the folders that hold images, whatever their extension."""
        found = {
            folder: [name for name in names if self._is_image(folder, name)]
            for folder, names in self.files.items()
        }
        return {folder: names for folder, names in found.items() if names}

    def path(self, folder: Parts, name: str) -> str:
        return "/".join((str(self.root), *folder, name))

    def named(self, pattern: str, depth: int = 4) -> list[Path]:
        """Files whose whole name matches, in any letter case, shallow ones first."""
        matches = re.compile(pattern, re.IGNORECASE).fullmatch
        return [
            Path(self.path(folder, name))
            for folder, names in self.files.items()
            if len(folder) <= depth
            for name in filter(matches, names)
        ]

    def first(self, pattern: str) -> Path | None:
        return next(iter(self.named(pattern)), None)

    def require(self, name: str) -> Path:
        path = self.first(re.escape(name))
        if path is None:
            raise InputError(f"{self.root} lacks {name}, which belongs to this data set.")
        return path

    def within(self, *names: str) -> "Tree | None":
        """The shallowest folder with images below it, of the first of these names that has one."""
        for name in names:
            for top in self.files:
                if (
                    top
                    and top[-1].lower() == name.lower()
                    and any(each[: len(top)] == top for each in self.images)
                ):
                    below = (pair for pair in self.files.items() if pair[0][: len(top)] == top)
                    return Tree(
                        self.root.joinpath(*top), {f[len(top) :]: each for f, each in below}
                    )
        return None

    def _is_image(self, folder: Parts, name: str) -> bool:
        lower = name.lower()
        if lower.endswith(SUFFIXES):
            return True
        return not lower.endswith(SIDE_FILES) and looks_like_image(self.path(folder, name))


def _walk(path: str, parts: Parts, above: frozenset[str]) -> Iterator[tuple[Parts, list[str]]]:
    real = os.path.realpath(path)
    if real in above:
        raise InputError(f"{path} links back to a folder that holds it.")
    files = []
    with os.scandir(path) as entries:
        for entry in entries:
            if entry.name.startswith(".") or entry.name.lower() in _LITTER:
                continue
            if entry.is_dir():
                yield from _walk(entry.path, (*parts, entry.name), above | {real})
            elif entry.is_file() or (entry.is_symlink() and entry.name.lower().endswith(SUFFIXES)):
                files.append(entry.name)
            elif entry.is_symlink():
                raise InputError(f"{entry.path} is a link to nothing. Mend or remove it.")
    yield parts, sorted(files, key=text)
