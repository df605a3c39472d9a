"""The files under a folder, without what operating systems and notebooks leave behind."""

import os
import re
import unicodedata
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

from fsray.config.errors import InputError
from fsray.data.images import SUFFIXES, looks_like_image

Parts = tuple[str, ...]

_LITTER = {"__macosx", "__pycache__", "@eadir", "$recycle.bin", "system volume information"}
_LITTER |= {"thumbs.db", "desktop.ini", "icon\r"}
# Labels and notes often lie among the images. They are known not to be images themselves.
SIDE_FILES = (".csv", ".tsv", ".txt", ".json", ".jsonl", ".xml", ".md", ".mat", ":zone.identifier")


def text(name: str) -> str:
    """A name as text. macOS spells accents differently, and old names may not be UTF-8."""
    return unicodedata.normalize("NFC", os.fsencode(name).decode(errors="backslashreplace"))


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
        """The shallowest folder of the first of these names that occurs."""
        for name in names:
            for top in self.files:
                if top and top[-1].lower() == name.lower():
                    below = (pair for pair in self.files.items() if pair[0][: len(top)] == top)
                    return Tree(
                        self.root.joinpath(*top), {f[len(top) :]: each for f, each in below}
                    )
        return None

    def locate(self, written: str, beside: Path) -> str:
        """The file that a path in a label list means, or where it would be if it is missing.

        The list may come from another machine, or name a file without its folder or extension.
        """
        written = written.replace("\\", "/")
        direct = os.path.normpath(beside / written)
        if os.path.isfile(direct):  # noqa: PTH113 (pathlib raises on an overlong name)
            return direct
        *parents, name = (
            part for part in text(written).casefold().split("/") if part not in ("", ".", "..")
        )
        candidates = self._by_name.get(name, [])
        agreements = [_shared_ending(parents, folder) for folder, _ in candidates]
        best = max(agreements, default=0)
        # Where both name a folder, that must agree: cat/1.jpg is not dog/1.jpg.
        matches = [
            self.path(folder, file)
            for (folder, file), agreement in zip(candidates, agreements, strict=True)
            if agreement == best and (best or not parents or self.root.joinpath(*folder) == beside)
        ]
        if len(matches) > 1:
            raise InputError(f"{written!r} could be {matches[0]} or {matches[1]}. Give its folder.")
        return matches[0] if matches else direct

    @cached_property
    def _by_name(self) -> dict[str, list[tuple[Parts, str]]]:
        index: dict[str, list[tuple[Parts, str]]] = {}
        for folder, names in self.images.items():
            for name in names:
                folded = text(name).casefold()
                for key in {folded, folded.rpartition(".")[0]}:
                    index.setdefault(key, []).append((folder, name))
        return index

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


def _shared_ending(parents: list[str], folder: Parts) -> int:
    count = 0
    for written, actual in zip(reversed(parents), reversed(folder), strict=False):
        if written != text(actual).casefold():
            break
        count += 1
    return count
