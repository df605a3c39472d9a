"""Where things are read and written. None of it changes a result."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Self

from fsray.errors import InputError, cause_of
from fsray.fewshot.data.workspace import Reporter, Workspace
from fsray.host.paths import Location, absolute
from fsray.store.files import is_address
from fsray.store.store import Store
from fsray.tracking.addresses import default_uri

if TYPE_CHECKING:
    from fsray.fewshot.planning.chains import Inputs
    from fsray.fewshot.planning.remote_data import RemoteData

DEFAULT_OUT = "fsray-out"
OPTUNA_FILE = "optuna.db"


@dataclass(frozen=True)
class Places:
    """Absolute paths, since trials run in folders of their own."""

    data: Path
    out: Path
    store: Store
    remote_data: "RemoteData | None" = None  # of which `data` is the copy

    @classmethod
    def of(cls, data: Location | None, out: Location, storage: Location | None) -> Self:
        if is_address(out):
            raise InputError("--out takes a folder. The store can be on S3, with --storage.")
        data = data or os.environ.get("FSRAY_DATA") or "data"
        with refusing("Cannot use S3"):
            store = Store(storage or os.environ.get("FSRAY_STORAGE") or absolute(out) / "store")
            if not is_address(data):
                return cls(absolute(data), absolute(out), store)
            from fsray.fewshot.planning.remote_data import RemoteData

            remote = RemoteData(str(data))
            return cls(remote.folder, absolute(out), store, remote)

    def workspace(self, report: Reporter) -> Workspace:
        return Workspace(self.out / "cache", report)

    def inputs(self, report: Reporter, download: bool) -> "Inputs":
        from fsray.fewshot.planning.chains import Inputs

        def bring(name: str) -> None:
            if self.remote_data:
                self.remote_data.bring(name, report, download)

        return Inputs(self.data, self.workspace(report), download, bring)

    def data_folder(self, what: str) -> Path:
        """For what cannot work on an address."""
        if self.remote_data:
            raise InputError(f"{what} needs a folder as --data, not {self.remote_data.address}.")
        return self.data

    def tracking_uri(self, given: str | None) -> str:
        return given_tracking_uri(given) or default_uri(self.out)

    def create(self, with_store: bool = True) -> None:
        with refusing(f"Cannot write to {self.out}", with_path=False):
            self.out.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=self.out).close()
        if with_store:
            with refusing(f"Cannot write to {self.store}", with_path=False):
                self.store.create()
            self.store.takeover.rename_stages_of_trials(self.out / OPTUNA_FILE)

    def has_store(self) -> bool:
        """Refuses one that cannot be read, or is of a newer format."""
        with refusing(f"Cannot read {self.store}", with_path=False):
            return self.store.exists()


def given_tracking_uri(given: str | None) -> str | None:
    return given or os.environ.get("FSRAY_TRACKING_URI")


@contextmanager
def refusing(what: str, with_path: bool = True) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        cause = cause_of(error) if with_path else f"{error.strerror or error}."
        raise InputError(f"{what}: {cause}") from error
