"""Where a command finds its data sets: in a folder, or in this machine's copy of those on S3."""

from pathlib import Path

from fsray.errors import InputError
from fsray.fewshot.data.workspace import Workspace
from fsray.host.output import Reporter
from fsray.study.places import Places, refusing


class DataLocation:
    def __init__(self, places: Places, report: Reporter) -> None:
        self.workspace, self._remote = Workspace(places.out / "cache", report), None
        if isinstance(places.data, Path):
            self.folder = places.data
        else:
            from fsray.fewshot.data.remote import RemoteData  # boto3 is slow to import

            with refusing("Cannot use S3"):
                self._remote = RemoteData(places.data)
            self.folder = self._remote.folder

    def bring(self, name: str, download: bool = True) -> None:
        """Brings the copy of a data set up to date, if its original is on S3."""
        if self._remote:
            self._remote.bring(name, self.workspace.report, download)

    def own_folder(self, what: str) -> Path:
        """The folder, for work that cannot use an address."""
        if self._remote:
            raise InputError(f"{what} needs a folder as --data, not {self._remote.address}.")
        return self.folder
