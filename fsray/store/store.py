"""The store: artifacts by key, on a disk or on S3."""

import hashlib
import json
import os
import shutil
import uuid
from collections.abc import Collection, Container, Iterable, Iterator, Mapping, Set
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any, TypeVar

from filelock import FileLock

from fsray.errors import DamageError, InputError
from fsray.host.paths import Location
from fsray.store.cache import cache_folder, make_room
from fsray.store.disk import DiskFiles
from fsray.store.files import open_files
from fsray.store.keys import checksum, key_of
from fsray.store.manifest import FORMAT, Manifest, Record, Report, require_known_format
from fsray.store.migrations.takeover import Takeover
from fsray.store.migrations.upgrade import Upgraded

R = TypeVar("R", bound=Record)

_MARKER = "store.json"
_BLOCK_BYTES = 2**20


@dataclass(frozen=True)
class Artifact:
    manifest: Manifest
    folder: Path  # where `Store.fetch` has its files on this machine

    @cached_property
    def content(self) -> str:
        """The digest of its files, in which rounding can make two attempts at one key differ."""
        return key_of(self.manifest.checksums)

    @property
    def prefix(self) -> str:
        return self.manifest.prefix

    def without(self, names: Container[str]) -> "Artifact":
        """The artifact less some files, for a reader that need not fetch or verify them."""
        rest = {name: each for name, each in self.manifest.checksums.items() if name not in names}
        return Artifact(self.manifest.model_copy(update={"checksums": rest}), self.folder)

    def was_made_from(self, parents: Mapping[str, "Artifact"]) -> bool:
        return self.manifest.inputs == {role: parent.content for role, parent in parents.items()}


class Store:
    """Artifacts by key. An attempt writes under its own name; only a manifest means "done".

    Writers need no lock: of two that race, the second finds the manifest taken and adopts it.
    Stages work on files under `root`, which is the store itself or this machine's cache of it.
    """

    def __init__(self, location: Location, cached: bool = True) -> None:
        """A folder is cached only if FSRAY_CACHE is set, and S3 always."""
        self.files = files = open_files(location)
        in_place = isinstance(files, DiskFiles) and not (cached and os.environ.get("FSRAY_CACHE"))
        self.root = Path(files.location) if in_place else cache_folder()
        self.is_cached = str(self.root) != files.location
        self._verified: set[tuple[object, ...]] = set()

    def __reduce__(self) -> tuple[object, tuple[str]]:
        return _store_of_this_process, (self.files.location,)

    def __str__(self) -> str:
        return self.files.location

    def exists(self) -> bool:
        """Whether there is a store. A newer format is refused; an older reads as if upgraded."""
        if (marker := self.files.read(_MARKER)) is None and not any(self.files.list("manifests")):
            return False
        is_old = marker is None
        with suppress(json.JSONDecodeError, UnicodeError, KeyError, TypeError):
            state = json.loads(marker or b"")
            require_known_format(state["format"], f"The store at {self}")
            is_old = state["format"] < FORMAT or "is_upgrading" in state
        if is_old and not isinstance(self.files, Upgraded):
            self.files = Upgraded(self.files)
        return True

    def create(self) -> None:
        """Make sure that the store is there, has today's format and can settle a race."""
        if self.exists() and isinstance(self.files, Upgraded):
            self.files.save(_MARKER)
            self.files = self.files.files
        marker = json.dumps({"format": FORMAT}).encode()
        if self.files.create(_MARKER, marker) and self.files.create(_MARKER, marker):
            raise InputError(
                f"The server of {self} ignores If-None-Match, so two writers could both publish "
                "one stage. Use a folder, or a server with conditional writes, such as AWS's S3."
            )

    @cached_property
    def takeover(self) -> Takeover:
        return Takeover.of(self.files)

    def find(self, key: str) -> Artifact | None:
        if (content := self.files.read(_manifest(key))) is None:
            return None
        manifest = parse_record(Manifest, content, f"{self}/{_manifest(key)}")
        if manifest is None or manifest.key != key:  # a damaged one vouches for nothing
            return None
        return Artifact(manifest, self.root / manifest.prefix)

    def find_recorded(self, key: str) -> Artifact | None:
        """Finds an artifact by a result folder's key, which may be from before an upgrade."""
        return self.find(self.takeover.keys.get(key, key)) if self.exists() else None

    def find_all(self, keys: Iterable[str] | None = None) -> dict[str, Artifact]:
        """The artifacts of the keys that are done; without keys, all of them."""
        if keys is None:
            names = (Path(entry.name) for entry in self.files.list("manifests"))
            keys = [name.stem for name in names if name.suffix == ".json"]
        return {each.manifest.key: each for each in self.files.map(self.find, keys) if each}

    def get(self, key: str) -> Artifact:
        artifact = self.find(key)
        if artifact is None:
            raise FileNotFoundError(f"The store at {self} has no finished stage {key}.")
        return artifact

    def is_intact(self, artifact: Artifact) -> bool:
        """Whether every file in the store still has its checksum. This reads them all."""
        for name, expected in artifact.manifest.checksums.items():
            digest = hashlib.sha256()
            with suppress(FileNotFoundError), self.files.open(f"{artifact.prefix}/{name}") as file:
                while block := file.read(_BLOCK_BYTES):
                    digest.update(block)
            if digest.hexdigest() != expected:
                return False
        return True

    def fetch(self, artifact: Artifact) -> Path:
        """The artifact's folder on this machine, with every file verified."""
        for name, expected in artifact.manifest.checksums.items():
            path = artifact.folder / name
            if self.is_cached and not self._holds(path, expected):
                self._download(f"{artifact.prefix}/{name}", path, expected)
            if not self._holds(path, expected):
                raise DamageError(
                    f"{self}/{artifact.prefix}/{name} is missing or altered. The same command "
                    "computes it again."
                )
        if self.is_cached:
            os.utime(artifact.folder)  # the cache drops what has gone unused
        return artifact.folder

    @contextmanager
    def attempt(self, key: str) -> Iterator[Path]:
        """A private folder to write into, removed afterwards unless it was published."""
        folder = self.root / "artifacts" / key / uuid.uuid4().hex
        folder.mkdir(parents=True)
        if self.is_cached:
            make_room(self.root)
        try:
            yield folder
        finally:
            published = self.find(key)
            if published is None or published.folder != folder:
                for file in folder.iterdir() if self.is_cached else ():
                    self.files.delete(file.relative_to(self.root).as_posix())
                shutil.rmtree(folder)

    def publish(
        self, folder: Path, report: Report, needed_files: Set[str] = frozenset()
    ) -> Artifact:
        """Make an attempt the result for its key, or return the attempt that got there first."""
        files = sorted(folder.iterdir())
        manifest = Manifest(
            **dict(report),
            format=FORMAT,
            attempt=folder.name,
            checksums={file.name: checksum(file) for file in files},
        )
        for file in files:
            self.files.upload(file.relative_to(self.root).as_posix(), file)
        name, content = _manifest(report.key), manifest.model_dump_json(indent=1).encode()
        if not self.files.create(name, content):
            earlier = self.find(report.key)
            if earlier is None or not earlier.manifest.is_whole(needed_files):
                self.files.write(name, content)
        self.drop_checkpoint(report.key)
        return self.get(report.key)

    def withdraw(self, key: str) -> None:
        """Mark a damaged or outdated artifact as not done. Its files stay."""
        self.files.delete(_manifest(key))

    def mark_again(self, keys: Iterable[str]) -> None:
        """Has later plans do these stages again, under keys of their own."""
        list(self.files.map(lambda key: self.files.write(f"again/{key}", b""), list(keys)))

    def marked_again(self) -> set[str]:
        return {entry.name.removeprefix("again/") for entry in self.files.list("again")}

    def write_checkpoint(self, key: str, content: bytes) -> None:
        self.files.write(_checkpoint(key), content)

    def drop_checkpoint(self, key: str) -> None:
        self.files.delete(_checkpoint(key))

    def find_whole(self, keys: Collection[str]) -> dict[str, Artifact]:
        """The artifacts that were made from their current parents. `keys` has parents first."""
        found, done = self.find_all(keys), dict[str, Artifact]()
        for key in keys:
            if artifact := found.get(key):
                roles = artifact.manifest.parents.items()
                if artifact.was_made_from({role: done[e] for role, e in roles if e in done}):
                    done[key] = artifact
        return done

    def write_outline(self, content: bytes) -> str:
        """Stores an outline and returns its digest, which is also its name."""
        digest = hashlib.sha256(content).hexdigest()
        self.files.write(f"outlines/{digest}.json", content)
        return digest

    def read_outline(self, digest: str) -> dict[str, Any]:
        content = self.files.read(name := f"outlines/{digest}.json") or b""
        if hashlib.sha256(content).hexdigest() != digest:
            raise DamageError(
                f"{self}/{name} is missing or altered. The study's own command writes it again, "
                "and computes nothing that the store has."
            )
        fields: dict[str, Any] = json.loads(content)
        require_known_format(fields["format"], f"{self}/{name}")
        return fields

    def with_checkpoints(self) -> set[str]:
        """The keys of the stages that have one."""
        return {each.name.rpartition("/")[2] for each in self.files.list("checkpoints")}

    def read_checkpoint(self, key: str) -> bytes | None:
        return self.files.read(_checkpoint(key))

    @contextmanager
    def scratch(self, key: str) -> Iterator[Path]:
        """A file too large to rewrite at each checkpoint. It outlasts an attempt, one at a time."""
        path = self.root / f"{_checkpoint(key)}.scratch"
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_suffix(".lock")):
            yield path

    def _download(self, name: str, path: Path, expected: str) -> None:
        """Downloads a file, once for all of a machine's workers that need it at the same time."""
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.parent.with_suffix(".lock")), suppress(FileNotFoundError):
            if not self._holds(path, expected):
                make_room(self.root)
                self.files.download(name, path)

    def _holds(self, path: Path, expected: str) -> bool:
        """Whether a file has that checksum. A process reads it once, unless it changes."""
        try:
            status = path.stat()
            state = expected, path, status.st_ino, status.st_size, status.st_ctime_ns
            if state not in self._verified and checksum(path) == expected:
                self._verified.add(state)
        except (FileNotFoundError, NotADirectoryError):
            return False
        return state in self._verified


def parse_record(model: type[R], content: bytes, what: str) -> R | None:
    """Parses a stored record, or gives None if it is damaged. A newer format is refused."""
    try:
        fields = json.loads(content)
        require_known_format(fields["format"], what)
        return model.model_validate(fields)
    except InputError:
        raise
    except (ValueError, KeyError, TypeError):
        return None


@cache
def _store_of_this_process(location: str) -> Store:
    """Opens a store once in each worker, with its own cache, credentials and connection."""
    store = Store(location)
    store.files.has_answered = True  # to the driver
    return store


def _manifest(key: str) -> str:
    return f"manifests/{key}.json"


def _checkpoint(key: str) -> str:
    return f"checkpoints/{key}"
