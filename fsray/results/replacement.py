"""Replaces many files of a folder in one step, and leaves the folder and its other files alone.

A rename replaces only one name. So for a moment each name is a link through `current`, which leads
first to a copy of the old files and then, by one rename, to the new ones. Wherever a kill falls,
all names read as one version, and the next writer makes plain files of them again.
"""

import os
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock

from fsray.store.disk import flush

_WORK = ".replacing"


class HeldFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._work = path / _WORK
        self._current, self._names = self._work / "current", self._work / "names"

    def replace(self, files: Mapping[str, bytes], remove: Iterable[str] = ()) -> None:
        names = sorted({*files, *(name for name in remove if (self.path / name).is_file())})
        (self._work / "new").mkdir(parents=True)
        for name, content in files.items():
            _write(self._work / "new" / name, content)
        _write(self._names, "\n".join(names).encode())
        self._copy(names, self._work / "old")
        try:
            self._current.symlink_to("old")
        except OSError:  # FAT and some shares have no links; `settle` then does it file by file
            (self._work / "new").rename(self._current)
        else:
            for name in names:
                _link(self.path / name, self._work.resolve() / "current" / name)
            _link(self._current, self._work.resolve() / "new")
        self.settle()

    def copy(self, names: Iterable[str], target: Path) -> None:
        """To a new folder within this one, which appears whole."""
        self._copy(names, self._work / "copy")
        target.parent.mkdir(exist_ok=True)
        (self._work / "copy").rename(target)

    def settle(self) -> None:
        """Makes the folder's own files what `current` has. It can be cut short and repeated."""
        if self._current.exists():
            for name in self._names.read_text(encoding="utf-8").splitlines():
                if (self._current / name).exists():
                    _copy_file(self._current / name, self.path / name)
                else:
                    (self.path / name).unlink(missing_ok=True)
                    _draft_of(self.path / name).unlink(missing_ok=True)
            self._current.rename(self._work / "done")
        shutil.rmtree(self._work, ignore_errors=True)

    def _copy(self, names: Iterable[str], target: Path) -> None:
        target.mkdir(parents=True)
        for name in names:
            if (self.path / name).exists():
                _copy_file(self.path / name, target / name)


@contextmanager
def holding(path: Path) -> Iterator[HeldFolder]:
    """For one writer at a time. What a killed one left is settled first."""
    path.mkdir(parents=True, exist_ok=True)
    with FileLock(path / ".lock"):
        (folder := HeldFolder(path)).settle()
        try:
            yield folder
        finally:
            folder.settle()


def _write(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    flush(path)


def _copy_file(source: Path, target: Path) -> None:
    with _replacing(target) as draft:
        shutil.copyfile(source, draft)
        flush(draft)


def _link(path: Path, target: Path) -> None:
    with _replacing(path) as draft:
        draft.symlink_to(os.path.relpath(target, path.parent.resolve()))


@contextmanager
def _replacing(path: Path) -> Iterator[Path]:
    """The draft's name is fixed, so that a repeat takes away one that a kill has left."""
    path.parent.mkdir(parents=True, exist_ok=True)
    (draft := _draft_of(path)).unlink(missing_ok=True)
    yield draft
    draft.replace(path)


def _draft_of(path: Path) -> Path:
    return path.with_name(f".{path.name}.draft")
