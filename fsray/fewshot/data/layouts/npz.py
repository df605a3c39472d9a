"""Arrays of images and of their labels in one `.npz`, as MedMNIST and Keras save them."""

import re
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fsray.errors import InputError, counted, first_few
from fsray.fewshot.data import archives
from fsray.fewshot.data.layouts.column_roles import UNITS
from fsray.fewshot.data.layouts.listing import Entry, Listing, part_named, reading
from fsray.fewshot.data.options import NONE, Options
from fsray.fewshot.data.workspace import Workspace
from fsray.table_reading import require_size

_WORDS = {
    "image": "images?|imgs?|x|data",
    "label": "labels?|y|targets?",
    "group": rf"(group|{UNITS})s?([_-]?ids?)?",
}


def npz_file(path: Path, workspace: Workspace, options: Options) -> Listing:
    folder = workspace.unpacked(path, partial(archives.unpack, path, report=workspace.report))
    files = {file.stem: file for file in sorted(folder.glob("*.npy"))}
    images, labels, groups = (_by_part(files, role, options) for role in _WORDS)
    pairs = [part for part in images if part in labels]
    absent = "group" in options.columns and options.group != NONE and not groups
    if not pairs or absent or (groups and not groups.keys() >= set(pairs)):
        raise InputError(
            f"{path} holds the arrays {first_few(files, 12)}. Say which to read after its name, "
            "as in #image=NAME#label=NAME, and #group=NAME if it has groups."
        )
    entries = []
    for part in pairs:
        with reading(path):
            pixels = np.load(images[part], mmap_mode="r")
            _require_pictures(path, images[part].stem, pixels)
            names = _names(path, labels[part], len(pixels))
            own = _names(path, groups[part], len(pixels)) if groups else [""] * len(pixels)
        entries += [
            Entry(label, str(images[part]), part_named(part), own[row], row)
            for row, label in enumerate(names)
        ]
    unlabelled = [file.stem for part, file in images.items() if part not in labels]
    return Listing(
        f"the arrays {', '.join(images[part].stem for part in pairs)} of {path.name}",
        sorted(entries, key=lambda entry: entry.label),
        [f"left out {first_few(unlabelled)}, without labels."] if unlabelled else [],
        has_columns=True,
    )


def _by_part(files: dict[str, Path], role: str, options: Options) -> dict[str, Path]:
    """A role's arrays, by the rest of their names: `train` for `train_images` and `y_train`."""
    named = options.columns.get(role)
    word = re.compile(
        rf"(?<![^\W_])({re.escape(named) if named else _WORDS[role]})(?![^\W_])", re.IGNORECASE
    )
    found = ((word.subn("", name, count=1), file) for name, file in files.items())
    return {rest.strip("_- ").lower(): file for (rest, count), file in found if count}


def _require_pictures(path: Path, name: str, pixels: NDArray[Any]) -> None:
    shape = pixels.shape[1:]
    is_colour = len(shape) == 3 and (shape[2] in (1, 3) or (shape[0] in (1, 3) and shape[2] > 4))
    if pixels.dtype != np.uint8 or not (len(shape) == 2 or is_colour):
        raise InputError(
            f"In {path}, {name} is {pixels.dtype} of {list(pixels.shape)}. fsray reads flat images "
            "of uint8, with 1 or 3 channels."
        )
    require_size(path, len(pixels), 1)


def _names(path: Path, file: Path, count: int) -> list[str]:
    values = np.load(file)
    if values.shape[:1] != (count,):
        images = counted(count, "image")
        raise InputError(f"In {path}, {file.stem} is {list(values.shape)}, for {images}.")
    values = values.reshape(count, -1) if count else values.reshape(0, 1)
    if values.shape[1] > 1:
        if not (np.isin(values, (0, 1)).all() and (values.sum(axis=1) == 1).all()):
            raise InputError(f"In {path}, {file.stem} does not give each image just one class.")
        values = values.argmax(axis=1, keepdims=True)
    if values.dtype.kind == "f":
        if not (np.isfinite(values) & (values == values.round())).all():
            raise InputError(f"In {path}, {file.stem} holds numbers that are not whole.")
        values = values.astype(np.int64)
    return [
        each.decode() if isinstance(each, bytes) else str(each) for each in values[:, 0].tolist()
    ]
