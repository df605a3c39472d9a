"""Replaces many files of a folder, and leaves its other files alone.

The new files are first written beside the old, and then take their places one by one. If a kill
falls in between, the next holder of the folder finishes the replacement.
"""

import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock

from fsray.store.disk import DiskFiles, flush


class HeldFolder:
    def __init__(self, path: Path) -> None:
        self.path, self._work = path, path / ".replacing"
        self._current, self._names = self._work / "current", self._work / "names"

    def replace(self, files: Mapping[str, bytes], remove: Iterable[str] = ()) -> None:
        """Writes `files`, and then removes those of `remove` that are not among them."""
        names = dict.fromkeys([*files, *(name for name in remove if (self.path / name).is_file())])
        DiskFiles(self._work).write(self._names.name, "\n".join(names).encode())
        self._make_folder(files, self._current)
        self.settle()

    def copy(self, names: Iterable[str], target: Path) -> None:
        """Copies files to a new folder within this one."""
        self._make_folder({name: (self.path / name).read_bytes() for name in names}, target)

    def settle(self) -> None:
        """Gives each listed name what `current` has for it. It can be cut short and repeated."""
        if self._current.exists():
            for name in self._names.read_text(encoding="utf-8").splitlines():
                if (self._current / name).exists():
                    flush(draft := shutil.copyfile(self._current / name, self._work / "draft"))
                    (self.path / name).parent.mkdir(exist_ok=True)
                    shutil.move(draft, self.path / name)
                else:
                    (self.path / name).unlink(missing_ok=True)
            self._current.rename(self._work / "done")
        shutil.rmtree(self._work, ignore_errors=True)

    def _make_folder(self, files: Mapping[str, bytes], target: Path) -> None:
        """The folder appears whole or not at all."""
        (draft := self._work / "new").mkdir(parents=True)
        for name, content in files.items():
            DiskFiles(draft).write(name, content)
        target.parent.mkdir(exist_ok=True)
        draft.rename(target)


@contextmanager
def holding(path: Path) -> Iterator[HeldFolder]:
    """Locks the folder, and first finishes what a killed holder left."""
    path.mkdir(parents=True, exist_ok=True)
    with FileLock(path / ".lock"):
        (folder := HeldFolder(path)).settle()
        try:
            yield folder
        finally:
            folder.settle()
