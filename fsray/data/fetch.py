"""Gets a published data set, and its class split, from where they were published."""

import csv
import hashlib
import json
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import quote, unquote

from filelock import FileLock

from fsray.data import archives
from fsray.data.known import KNOWN, Download, SplitOrigin
from fsray.data.layouts.listing import PARTS, reading
from fsray.data.transfer import download
from fsray.data.workspace import Reporter
from fsray.errors import InputError

_PARTS = ("train", "val", "test")


def fetch_images(name: str, data: Path, report: Reporter) -> None:
    """`data/name` appears only when it is whole. Finished downloads are kept until then."""
    known, target = KNOWN[name], data / name
    by_hand = f"Get {name} from {known.origin}, and put it in {target} as it comes."
    if not known.is_downloadable:
        raise InputError(
            f"fsray cannot download {name}: it needs a login or has no public home. {by_hand}"
        )
    with _advising(by_hand):
        downloads = list(known.downloads)
        if known.file_of_class and known.split:
            names = sorted(each for part in _published_split(known.split).values() for each in part)
            downloads += [Download(known.file_of_class.format(name=quote(each))) for each in names]

        staging = data / ".downloads" / name
        staging.mkdir(parents=True, exist_ok=True)
        with FileLock(staging.with_suffix(".lock")):
            if not target.exists():  # else another process has just fetched it
                _download_and_unpack(downloads, staging, report).rename(target)
            shutil.rmtree(staging, ignore_errors=True)


def fetch_split(name: str, folder: Path) -> None:
    origin = KNOWN[name].split
    assert origin is not None
    with _advising(
        f"List the classes of {name} in {folder}/train.txt, val.txt and test.txt, one a line."
    ):
        split = _published_split(origin)
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".", dir=folder.parent) as scratch:
            draft = Path(scratch, "splits")
            draft.mkdir()
            for part, classes in split.items():
                if classes:
                    (draft / f"{part}.txt").write_text("\n".join(classes) + "\n", encoding="utf-8")
            draft.rename(folder)


def split_digest(split: dict[str, list[str]]) -> str:
    classes = [sorted(split.get(part, [])) for part in _PARTS]
    return hashlib.sha256(json.dumps(classes).encode()).hexdigest()[:16]


@contextmanager
def _advising(advice: str) -> Iterator[None]:
    try:
        yield
    except (InputError, OSError) as error:
        raise InputError(f"{error} {advice}") from error


def _download_and_unpack(downloads: list[Download], staging: Path, report: Reporter) -> Path:
    files = [staging / unquote(each.url.rpartition("/")[2]) for each in downloads]
    for each, file in zip(downloads, files, strict=True):
        download(each.url, file, each.md5, report)
    unpacked = staging / "unpacked"
    shutil.rmtree(unpacked, ignore_errors=True)
    unpacked.mkdir()
    for file in files:
        if archives.is_archive(file):
            try:
                archives.unpack(file, unpacked, report)
            except archives.DamagedArchiveError:
                file.unlink()
                raise
        else:
            (unpacked / file.name).hardlink_to(file)
    return unpacked


def _published_split(origin: SplitOrigin) -> dict[str, list[str]]:
    split: dict[str, list[str]] = {}
    with tempfile.TemporaryDirectory() as scratch:
        for part in _PARTS if "{part}" in origin.url else ("",):
            url, file = origin.url.format(part=part), Path(scratch, part or "split")
            download(url, file, None, lambda _activity, _share: None)
            with reading(url):
                split |= _parse_split(url, file.read_text(encoding="utf-8"), part)
    if split_digest(split) != origin.digest:
        raise InputError(f"{origin.url} does not hold the published split.")
    return split


def _parse_split(url: str, content: str, part: str) -> dict[str, list[str]]:
    """The three forms: a CSV of images, a list of classes for one part, or lists by part."""
    if url.endswith(".csv"):
        return {part: sorted({row["label"] for row in csv.DictReader(content.splitlines())})}
    lists = {part: json.loads(content)} if part else json.loads(content)
    return {
        # torchmeta gives a CIFAR class as its coarse and fine label.
        PARTS[key]: sorted(
            (each if isinstance(each, str) else each[-1]).strip() for each in classes
        )
        for key, classes in lists.items()
    }
