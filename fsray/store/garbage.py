"""What can be deleted from a store. Manifests and results never can."""

import re
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from fsray.store.disk import DiskFiles
from fsray.store.keys import KEY
from fsray.store.manifest import RESULT_FILE
from fsray.store.store import Store

_ID, _KEY = "[0-9a-f]{32}", f"(?P<key>{KEY.pattern})"
# The names that fsray gives. A store's folder may hold anything else, and that is the user's.
_ARTIFACT = re.compile(f"(?P<prefix>artifacts/{_KEY}/{_ID})/(?P<file>[^/]+)")
_OF_A_STAGE = re.compile(rf"(checkpoints|leases|logs)/{_KEY}(\.scratch|\.txt)?")
_DRAFT = re.compile(rf"[a-z]+/\.{_ID}")
_FOLDERS = (
    "artifacts",
    "checkpoints",
    "leases",
    "logs",
    "manifests",
    "outlines",
    "runs",
    "searches",
)
_ABANDONED = "attempts that were stopped or replaced"


@dataclass(frozen=True)
class Garbage:
    name: str
    size: int
    reason: str


def find_garbage(
    store: Store, kinds: Collection[str] = (), used: Collection[str] | None = None
) -> list[Garbage]:
    """Leftovers; the files of `kinds` of stage; and, given the keys in use, those of the rest."""
    # Files are listed before manifests, so that a stage that ends meanwhile counts as done.
    entries = [each for folder in _FOLDERS for each in store.files.list(folder)]
    done = store.find_all()
    published = {each.prefix: each.manifest for each in done.values()}
    damaged = {Path(each.name).stem for each in store.files.list("manifests")} - done.keys()
    # A damaged manifest no longer says which old key its files lie under.
    damaged |= {old for old, new in store.takeover.keys.items() if new in damaged}

    def is_unused(key: str) -> bool:
        return used is not None and key not in used

    def of_artifact(prefix: str, key: str, file: str) -> str | None:
        if file == RESULT_FILE:
            return None
        if (manifest := published.get(prefix)) is None:
            # Under a damaged manifest, the files may be all that is left.
            return None if key in damaged else _ABANDONED
        if RESULT_FILE in manifest.checksums or file not in manifest.checksums:
            return None
        if manifest.kind in kinds:
            return manifest.kind
        return f"unused {manifest.kind}" if is_unused(manifest.key) else None

    def reason_for(name: str) -> str | None:
        if _DRAFT.fullmatch(name):
            return "half-written files"
        if artifact := _ARTIFACT.fullmatch(name):
            return of_artifact(**artifact.groupdict())
        if not (file := _OF_A_STAGE.fullmatch(name)):
            return None
        if file[1] == "leases":  # nothing is deleted while a command runs
            return _ABANDONED
        if file[1] == "checkpoints" and file["key"] in done:
            return "checkpoints of finished stages"
        return f"unused {file[1]}" if is_unused(file["key"]) else None

    return [Garbage(e.name, e.size, reason) for e in entries if (reason := reason_for(e.name))]


def delete_garbage(store: Store, garbage: Iterable[Garbage]) -> None:
    names = [each.name for each in garbage]
    list(store.files.map(store.files.delete, names))
    if isinstance(store.files, DiskFiles):
        for folder in (each for name in names for each in Path(name).parents[:-2]):
            with suppress(OSError):  # it holds something still
                (store.files.root / folder).rmdir()
