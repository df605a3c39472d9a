"""Where things are read and written. None of it changes a result."""

import os
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from fsray.config.errors import InputError
from fsray.config.paths import Location, absolute
from fsray.data.workspace import Reporter, Workspace
from fsray.store.store import Store

DEFAULT_OUT = "fsray-out"


@dataclass(frozen=True)
class Places:
    """Absolute paths, since trials run in folders of their own."""

    data: Path
    out: Path
    store: Store

    @classmethod
    def of(cls, data: Location | None, out: Location, storage: Location | None) -> Self:
        if "://" in str(storage):
            raise InputError(f"--storage takes a folder on a local or shared disk, not {storage}.")
        store = absolute(storage) if storage else absolute(out) / "store"
        return cls(
            absolute(data or os.environ.get("FSRAY_DATA") or "data"), absolute(out), Store(store)
        )

    def workspace(self, report: Reporter) -> Workspace:
        return Workspace(self.out / "cache", report)

    def create(self, with_store: bool = True) -> None:
        for folder in (self.out, self.store.root) if with_store else (self.out,):
            try:
                folder.mkdir(parents=True, exist_ok=True)
                with tempfile.NamedTemporaryFile(dir=folder) as probe:
                    if folder == self.store.root:
                        _require_hard_links(Path(probe.name))
            except OSError as error:
                raise InputError(f"Cannot write to {folder}: {error.strerror}.") from error


def _require_hard_links(file: Path) -> None:
    link = file.with_suffix(".link")
    try:
        os.link(file, link)
    except OSError as error:
        raise InputError(
            f"The store needs hard links, which {file.parent} does not give ({error.strerror}). "
            "Put it on another file system with --storage DIR."
        ) from error
    link.unlink()
