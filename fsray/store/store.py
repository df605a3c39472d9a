"""The store on a local disk or a shared file system."""

import json
import os
import shutil
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from fsray.config.errors import InputError
from fsray.store.keys import checksum, key_of
from fsray.store.manifest import FORMAT, Manifest, Report


@dataclass(frozen=True)
class Artifact:
    manifest: Manifest
    folder: Path

    @property
    def content(self) -> str:
        """Two attempts at one key can differ in this, since hardware rounds differently."""
        return key_of(self.manifest.checksums)

    def was_made_from(self, parents: Mapping[str, "Artifact"]) -> bool:
        return self.manifest.inputs == {role: parent.content for role, parent in parents.items()}

    def is_intact(self) -> bool:
        """Whether every file still has its checksum. This reads them all."""
        return all(
            (self.folder / name).is_file() and checksum(self.folder / name) == expected
            for name, expected in self.manifest.checksums.items()
        )


@dataclass(frozen=True)
class Store:
    """An attempt writes under its own name; only a published manifest means "done".

    Writers need no lock: of two that race, the second finds the manifest taken and adopts it.
    """

    root: Path

    def find(self, key: str) -> Artifact | None:
        path = self._manifest_path(key)
        try:
            fields = json.loads(path.read_bytes())
            if fields["format"] > FORMAT:
                raise InputError(
                    f"{path} has store format {fields['format']}, and this fsray reads up to "
                    f"{FORMAT}. Upgrade fsray, or use another store."
                )
            manifest = Manifest.model_validate(fields)
        except InputError:
            raise
        except (FileNotFoundError, NotADirectoryError, ValueError, KeyError, TypeError):
            return None  # a damaged manifest vouches for nothing
        return Artifact(manifest, self.root / "artifacts" / key / manifest.attempt)

    def get(self, key: str) -> Artifact:
        artifact = self.find(key)
        if artifact is None:
            raise FileNotFoundError(f"The store at {self.root} has no finished stage {key}.")
        return artifact

    @contextmanager
    def attempt(self, key: str) -> Iterator[Path]:
        """A private folder to write into, removed afterwards unless it was published."""
        folder = self.root / "artifacts" / key / uuid.uuid4().hex
        folder.mkdir(parents=True)
        try:
            yield folder
        finally:
            published = self.find(key)
            if published is None or published.folder != folder:
                shutil.rmtree(folder)

    def publish(self, folder: Path, report: Report) -> Artifact:
        """Make an attempt the result for its key, or return the attempt that got there first."""
        files = sorted(folder.iterdir())
        manifest = Manifest(
            **dict(report),
            format=FORMAT,
            attempt=folder.name,
            checksums={file.name: checksum(file) for file in files},
        )
        draft = folder / "manifest.draft"
        draft.write_text(manifest.model_dump_json(indent=1), encoding="utf-8")
        for file in (*files, draft):
            flush(file)

        path = self._manifest_path(report.key)
        path.parent.mkdir(exist_ok=True)
        try:
            os.link(draft, path)
        except FileExistsError:
            if self.find(report.key) is None:
                draft.replace(path)
        draft.unlink(missing_ok=True)
        self._checkpoint_path(report.key).unlink(missing_ok=True)
        return self.get(report.key)

    def withdraw(self, key: str) -> None:
        """Mark a damaged or outdated artifact as not done. Its files stay."""
        self._manifest_path(key).unlink(missing_ok=True)

    def write_checkpoint(self, key: str, content: bytes) -> None:
        path = self._checkpoint_path(key)
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_suffix(f".{uuid.uuid4().hex}")
        try:
            draft.write_bytes(content)
            flush(draft)
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)

    def read_checkpoint(self, key: str) -> bytes | None:
        try:
            return self._checkpoint_path(key).read_bytes()
        except FileNotFoundError:
            return None

    @contextmanager
    def scratch(self, key: str) -> Iterator[Path]:
        """A file too large to rewrite at each checkpoint. It outlasts an attempt, one at a time."""
        path = self._checkpoint_path(key).with_suffix(".scratch")
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_suffix(".lock")):
            yield path

    def _manifest_path(self, key: str) -> Path:
        return self.root / "manifests" / f"{key}.json"

    def _checkpoint_path(self, key: str) -> Path:
        return self.root / "checkpoints" / key


def flush(path: Path) -> None:
    """Without this, a power cut could keep a file's name and lose its bytes."""
    with path.open("rb") as file:
        os.fsync(file.fileno())
