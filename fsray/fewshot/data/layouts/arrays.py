"""Data sets that come as arrays: CIFAR-100's and miniImageNet's pickles, and QuickDraw."""

import json
import pickle
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fsray.errors import InputError
from fsray.fewshot.data.layouts.listing import Entry, Listing, part_of, reading
from fsray.fewshot.data.layouts.tree import Tree
from fsray.fewshot.data.workspace import Workspace

QUICKDRAW_PER_CLASS = 1000  # of 50 million; an episode uses 500 at the most
QUICKDRAW_BYTES = QUICKDRAW_PER_CLASS * 28 * 28 + 4096  # of a class's file, with room for a header

_PLAIN_DATA = {
    *(
        (f"numpy.{core}.multiarray", name)
        for core in ("core", "_core")
        for name in ("_reconstruct", "scalar")
    ),
    *((f"numpy.{core}.numeric", "_frombuffer") for core in ("core", "_core")),
    ("numpy", "ndarray"),
    ("numpy", "dtype"),
    ("_codecs", "encode"),
    ("collections", "OrderedDict"),
}


class _DataUnpickler(pickle.Unpickler):
    """Builds arrays and containers, and refuses to call anything else."""

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) not in _PLAIN_DATA:
            raise pickle.UnpicklingError(
                f"it asks to run {module}.{name}, which plain data never does"
            )
        return super().find_class(module.replace("numpy.core.", "numpy._core."), name)


def _unpickle(path: Path) -> dict[str, Any]:
    with reading(path), path.open("rb") as file:
        content = _DataUnpickler(file, encoding="latin1").load()
        return {_word(key): value for key, value in content.items()}


def _word(word: str | bytes) -> str:
    return word.decode() if isinstance(word, bytes) else str(word)


def _pickled_rows(
    path: Path,
    workspace: Workspace,
    convert: Callable[[dict[str, Any]], tuple[NDArray[np.uint8], list[tuple[int, Any]]]],
) -> tuple[str, list[tuple[int, Any]]]:
    """An array file with the pickle's images, and its (row, label) pairs."""

    def unpack(folder: Path) -> None:
        pixels, labels = convert(_unpickle(path))
        if pixels.dtype != np.uint8 or not all(0 <= row < len(pixels) for row, _ in labels):
            raise InputError(f"{path} does not hold an 8-bit image for each label.")
        np.save(folder / "pixels.npy", np.ascontiguousarray(pixels))
        (folder / "labels.json").write_text(json.dumps(labels))

    with reading(path):
        folder = workspace.unpacked(path, unpack)
        return str(folder / "pixels.npy"), json.loads((folder / "labels.json").read_bytes())


def cifar_100(tree: Tree, workspace: Workspace) -> Listing | None:
    meta = tree.first("meta")
    if meta is None or not meta.with_name("train").is_file():
        return None

    def convert(batch: dict[str, Any]) -> tuple[NDArray[np.uint8], list[tuple[int, Any]]]:
        pixels = batch["data"].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)
        return pixels, list(enumerate(map(int, batch["fine_labels"])))

    entries = []
    with reading(meta):
        names = list(map(_word, _unpickle(meta)["fine_label_names"]))
        for part in ("train", "test"):
            array, labels = _pickled_rows(meta.with_name(part), workspace, convert)
            entries += [Entry(names[label], array, row=row) for row, label in labels]
    return Listing(
        "CIFAR-100's pickles, both parts", sorted(entries, key=lambda entry: entry.label)
    )


def mini_imagenet_caches(tree: Tree, workspace: Workspace) -> Listing | None:
    def convert(cache: dict[str, Any]) -> tuple[NDArray[np.uint8], list[tuple[int, Any]]]:
        rows = cache["class_dict"].items()
        return cache["image_data"], [(int(row), _word(name)) for name, each in rows for row in each]

    entries = []
    for path in tree.named(r"mini-imagenet-cache-\w+\.pkl"):
        (array, labels), part = _pickled_rows(path, workspace, convert), part_of(path)
        entries += [Entry(label, array, part, row=row) for row, label in labels]
    entries.sort(key=lambda entry: entry.label)
    return Listing("miniImageNet's 84 px caches", entries) if entries else None


def save_first_drawings(start: Path, target: Path) -> None:
    """An array file of the drawings that are used, from the start of one that was cut off."""
    with reading(start), start.open("rb") as file:
        np.lib.format.read_magic(file)
        shape, by_column, kind = np.lib.format.read_array_header_1_0(file)
        if by_column or kind != np.uint8:
            raise InputError(f"{start} does not hold QuickDraw's drawings.")
        rows = min(shape[0], QUICKDRAW_PER_CLASS)
        np.save(target, np.fromfile(file, np.uint8, rows * shape[1]).reshape(rows, shape[1]))


def quickdraw(tree: Tree, _: Workspace) -> Listing | None:
    entries = []
    for path in tree.named(r".*\.npy"):
        with reading(path):
            drawings = np.load(path, mmap_mode="r")
        if drawings.dtype != np.uint8 or drawings.shape[1:] != (28 * 28,):
            raise InputError(f"{path} does not hold QuickDraw's 28 × 28 drawings.")
        label, file = path.stem.removeprefix("full_numpy_bitmap_"), str(path)
        entries += [
            Entry(label, file, row=row) for row in range(min(len(drawings), QUICKDRAW_PER_CLASS))
        ]
    entries.sort(key=lambda entry: entry.label)
    layout = f"QuickDraw's arrays, the first {QUICKDRAW_PER_CLASS:,} drawings of each class"
    return Listing(layout, entries) if entries else None
