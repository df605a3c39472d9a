"""Where things are read and written. None of it changes a result."""

import os
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from fsray.config.errors import InputError
from fsray.store.disk import Store

Location = str | os.PathLike[str]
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
        store = _absolute(storage) if storage else _absolute(out) / "store"
        return cls(
            _absolute(data or os.environ.get("FSRAY_DATA") or "data"), _absolute(out), Store(store)
        )

    @property
    def digest_cache(self) -> Path:
        return self.out / "digests"

    def create(self) -> None:
        for folder in (self.out, self.store.root):
            try:
                folder.mkdir(parents=True, exist_ok=True)
                tempfile.TemporaryFile(dir=folder).close()
            except OSError as error:
                raise InputError(f"Cannot write to {folder}: {error.strerror}.") from error


def _absolute(location: Location) -> Path:
    return Path(location).expanduser().resolve()
