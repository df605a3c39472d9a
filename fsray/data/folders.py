"""The class-folder layout, with its class splits."""

import itertools
import unicodedata
from pathlib import Path

from fsray.config.errors import InputError, first_few, nearest
from fsray.data.dataset import Dataset
from fsray.data.files import IMAGE_SUFFIXES, ImageFile, file_digests

LAYOUT = "one folder of images for each class, and optionally splits/{train,val,test}.txt"
_SPLITS = ("train", "val", "test")
_SPLIT_FOLDERS = {*_SPLITS, "valid", "validation"}
_LITTER = {"__macosx", "thumbs.db", "desktop.ini"}


def read_class_folders(name: str, root: Path, cache: Path | None = None) -> Dataset:
    """Read `root/CLASS/IMAGE`, or `root/{train,val,test}/CLASS/IMAGE` with disjoint classes.

    Folders that only wrap these, like EuroSAT's `2750`, are passed through.
    """
    try:
        folders, splits = _find_classes(root)
        notes: list[str] = []
        labelled = [
            (label, path) for label in sorted(folders) for path in _images_in(folders[label], notes)
        ]
        if not labelled:
            raise InputError(f"No images in class folders under {root}. Expected {LAYOUT}.")
        digests = file_digests([path for _, path in labelled], cache)
    except OSError as error:
        raise InputError(f"Cannot read {error.filename}: {error.strerror}.") from error

    items = tuple(
        ImageFile(label, str(path), digest)
        for (label, path), digest in zip(labelled, digests, strict=True)
    )
    _check_splits(root, splits, {item.label for item in items})
    left_out = (f"{name}: left out {first_few(notes)}.",) if notes else ()
    return Dataset(name, str(root), items, splits, left_out)


def _find_classes(root: Path) -> tuple[dict[str, Path], dict[str, list[str]]]:
    splits: dict[str, list[str]] = {}
    level = root
    while True:
        splits = _read_split_files(level / "splits") or splits
        folders = _class_folders(level)
        if len(folders) != 1:
            break
        (only,) = folders.values()
        if not _class_folders(only):
            break
        level = only

    by_split = {name.lower(): _class_folders(folder) for name, folder in folders.items()}
    if not (set(by_split) <= _SPLIT_FOLDERS and any(by_split.values())):
        return folders, splits
    named = {"val" if split.startswith("val") else split: list(c) for split, c in by_split.items()}
    _check_disjoint(named, f"the folders of {level}", " Point at one of these folders instead.")
    merged = {label: path for classes in by_split.values() for label, path in classes.items()}
    return merged, splits or named


def _class_folders(level: Path) -> dict[str, Path]:
    entries = _entries(level)
    folders = {
        _text(path.name): path for path in entries if path.is_dir() and path.name != "splits"
    }
    loose = [path.name for path in entries if _is_image(path)]
    if folders and loose:
        raise InputError(
            f"{level} holds both folders ({first_few(folders, 3)}) and images "
            f"({first_few(loose, 3)}), so the classes are unclear. Expected {LAYOUT}."
        )
    return folders


def _images_in(folder: Path, left_out: list[str]) -> list[Path]:
    entries = _entries(folder)
    if nested := [path.name for path in entries if path.is_dir()]:
        raise InputError(
            f"The class folder {folder} holds further folders ({first_few(nested, 3)}). "
            f"Expected {LAYOUT}."
        )
    images = [path for path in entries if _is_image(path)]
    if images:
        left_out += [f"{folder.name}/{path.name}" for path in entries if not _is_image(path)]
    else:
        left_out.append(f"{folder.name}/ (no images)")
    return images


def _entries(folder: Path) -> list[Path]:
    visible = (path for path in folder.iterdir() if not path.name.startswith("."))
    kept = (path for path in visible if path.name.lower() not in _LITTER)
    return sorted(kept, key=lambda path: _text(path.name))


def _is_image(path: Path) -> bool:
    return path.suffix.lower() in IMAGE_SUFFIXES and not path.is_dir()


def _text(name: str) -> str:
    """macOS spells accents in file names differently from text editors."""
    return unicodedata.normalize("NFC", name)


def _read_split_files(folder: Path) -> dict[str, list[str]]:
    splits = {}
    for path in _entries(folder) if folder.is_dir() else ():
        if path.stem.lower() not in _SPLITS or path.suffix.lower() != ".txt":
            continue
        try:
            lines = path.read_text(encoding="utf-8-sig").splitlines()
        except UnicodeDecodeError:
            raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
        splits[path.stem.lower()] = [_text(line.strip()) for line in lines if line.strip()]
    if folder.is_dir() and not splits:
        raise InputError(f"{folder} holds none of train.txt, val.txt and test.txt.")
    return splits


def _check_splits(root: Path, splits: dict[str, list[str]], classes: set[str]) -> None:
    for split, names in splits.items():
        if absent := [name for name in names if name not in classes]:
            match = nearest(absent[0], classes)
            raise InputError(
                f"The {split} split of {root} names classes that have no images: "
                f"{first_few(map(repr, absent))}."
                + (f" Did you mean {match!r}?" if match else "")
                + " A split file lists one class folder a line."
            )
    _check_disjoint(splits, f"the split files of {root}")


def _check_disjoint(splits: dict[str, list[str]], where: str, advice: str = "") -> None:
    for first, second in itertools.combinations(splits, 2):
        if shared := sorted(set(splits[first]) & set(splits[second])):
            raise InputError(
                f"In {where}, {first} and {second} share classes ({first_few(shared)}), "
                f"but a few-shot split gives each class to one part.{advice}"
            )
