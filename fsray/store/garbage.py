"""What can be deleted from a store. Manifests and episode results never can."""

from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from fsray.store.accuracies import EPISODES_FILE
from fsray.store.disk import DiskFiles
from fsray.store.files import Entry
from fsray.store.store import Artifact, Store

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
_DRAFTS = "half-written files"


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
    has_manifest = {Path(each.name).stem for each in store.files.list("manifests")}

    def reason_for(entry: Entry) -> str | None:
        folder, *parts = entry.name.split("/")
        key = parts[0].partition(".")[0]
        if parts[-1] == EPISODES_FILE or parts[-1].endswith(".lock"):
            return None
        if parts[-1].startswith("."):
            return _DRAFTS
        if folder == "checkpoints":
            if key in done:
                return "checkpoints of finished stages"
            return "unused checkpoints" if used is not None and key not in used else None
        if folder == "leases":  # nothing is deleted while a command runs
            return _ABANDONED
        if folder == "logs":
            return "unused logs" if used is not None and key not in used else None
        if folder != "artifacts" or len(parts) != 3:
            return None
        if key not in done:  # under a damaged manifest, the files may be all that is left
            return None if key in has_manifest else _ABANDONED
        return _reason_for_stage(done[key], parts[1], kinds, used)

    return [
        Garbage(entry.name, entry.size, reason)
        for entry in entries
        if (reason := reason_for(entry))
    ]


def _reason_for_stage(
    artifact: Artifact, attempt: str, kinds: Collection[str], used: Collection[str] | None
) -> str | None:
    manifest = artifact.manifest
    if attempt != manifest.attempt:
        return _ABANDONED
    if manifest.kind == "evaluate":
        return None
    if manifest.kind in kinds:
        return manifest.kind
    return f"unused {manifest.kind}" if used is not None and manifest.key not in used else None


def delete_garbage(store: Store, garbage: Iterable[Garbage]) -> None:
    names = [each.name for each in garbage]
    list(store.files.map(store.files.delete, names))
    if isinstance(store.files, DiskFiles):
        for folder in _emptied(names):
            with suppress(OSError):  # it holds something still
                (store.files.root / folder).rmdir()


def _emptied(names: Iterable[str]) -> Iterator[Path]:
    for name in names:
        yield from Path(name).parents[:-2]
