"""Tells which layout a folder or file has."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from fsray.data.archives import is_archive
from fsray.data.delimited import TooLargeError
from fsray.data.layouts import arrays, known_layouts
from fsray.data.layouts.folders import class_folders
from fsray.data.layouts.label_lists import closer_look_lists, label_tables
from fsray.data.layouts.label_table import LabelTable, read_label_table
from fsray.data.layouts.listing import Listing, part_of
from fsray.data.layouts.locator import Locator
from fsray.data.layouts.parquet import parquet_files
from fsray.data.layouts.sheet import NoLabelsError
from fsray.data.layouts.tree import Tree
from fsray.data.workspace import Workspace
from fsray.errors import InputError, first_few

LAYOUTS = (
    "one folder of images for each class, a CSV or TSV of paths and labels, "
    "CloserLookFewShot's JSON lists or Parquet files; or a zip or tar of any of these"
)

# Their files are unmistakable, so they are recognised under any name.
_SIGNED = (
    *(
        known_layouts.chestx,
        known_layouts.isic,
        known_layouts.cars,
        known_layouts.flowers,
        known_layouts.aircraft,
    ),
    *(
        known_layouts.cub,
        known_layouts.mscoco,
        known_layouts.omniglot,
        arrays.cifar_100,
        arrays.mini_imagenet_caches,
    ),
)

_FEW = 10  # pictures that illustrate a data set's description, and are not its images


def list_file(path: Path, workspace: Workspace) -> Listing:
    """One label file. The images that it names may be anywhere under its folder."""
    if re.fullmatch(known_layouts.CHESTX_TABLE, path.name):
        return known_layouts.chestx_table(Tree(path.parent), path)
    if re.fullmatch(known_layouts.ISIC_TABLE, path.name):
        root = path.parents[1] if path.parent.name == path.stem else path.parent
        return known_layouts.isic_table(Tree(root), path)
    match path.suffix.lower():
        case ".csv" | ".tsv" | ".txt":
            tree = Tree(path.parent)
            return label_tables(tree, [read_label_table(tree, path)])
        case ".json":
            return closer_look_lists(Tree(path.parent), [path])
        case ".parquet":
            return parquet_files([path], workspace)
    raise InputError(f"{path} is not a data set that fsray reads. Expected {LAYOUTS}.")


def list_folder(
    tree: Tree, readers: Sequence[known_layouts.Reader], workspace: Workspace
) -> Listing:
    for read in (*readers, *_SIGNED):
        if listing := read(tree, workspace):
            return listing
    if (
        len(tree.images) < 2
        and (files := tree.named(r".*\.parquet"))
        and sum(map(len, tree.images.values())) < _FEW
    ):
        return parquet_files(files, workspace)
    if tree.first(r"(base|novel)\.json"):
        lists = _one_set(tree, tree.named(r"(base|val|novel)\.json"))
        return _with_unlisted(tree, closer_look_lists(tree, lists))

    tables, others = _label_tables(tree)
    has_class_folders = len(tree.images) > 1
    if has_class_folders:
        # Beside class folders, a table must say that it holds labels: it may hold captions.
        others += [f"{t.path} has no column called 'label'." for t in tables if t.label_is_guessed]
        tables = [table for table in tables if not table.label_is_guessed]
    if tables:
        _one_set(tree, [table.path for table in tables])
        return _with_unlisted(tree, label_tables(tree, tables))
    listing = class_folders(tree)
    if len(listing.classes) < 2 and others:
        raise InputError(others[0])
    packed = [path.name for path in tree.named(".*", depth=1) if is_archive(path)]
    if packed and not listing.entries:
        raise InputError(
            f"{tree.root} holds archives ({first_few(packed)}). Unpack them there, or point at one."
        )
    return listing.warning(
        *(f"the folders are taken for the classes, since {reason}" for reason in others),
        *([f"left out the archives {first_few(packed)}."] if packed else []),
    )


def _label_tables(tree: Tree) -> tuple[list[LabelTable], list[str]]:
    """The tables that label images, and why the others do not.

    A table inside one of several image folders describes that folder, like GTSRB's.
    """
    tables, others = [], []
    for path in tree.named(r".*\.[ct]sv"):
        folder = path.parent.relative_to(tree.root).parts
        is_above_all = all(holder[: len(folder)] == folder for holder in tree.images)
        if not (is_above_all or folder not in tree.images or part_of(path)):
            continue
        try:
            table = read_label_table(tree, path)
        except (NoLabelsError, TooLargeError) as error:
            others.append(str(error))
            continue
        files = map(Locator(tree, path.parent, part_of(path)).find, table.images)
        if tree.images and not any(map(os.path.isfile, files)):
            others.append(
                f"{path} names none of the images here, but {table.images[0]!r} and so on."
            )
        else:
            tables.append(table)
    # Beside a table that surely names images, the numbers of a log may only happen to.
    if not all(table.image_is_guessed for table in tables):
        tables = [table for table in tables if not table.image_is_guessed or part_of(table.path)]
    return tables, others


def _one_set(tree: Tree, files: list[Path]) -> list[Path]:
    """Several lists belong together only as the train, val and test parts of one data set."""
    parts = [part_of(file) for file in files]
    if len(files) > 1 and not (all(parts) and len(set(parts)) == len(parts)):
        names = first_few(str(file.relative_to(tree.root)) for file in files)
        raise InputError(
            f"{tree.root} has several label files ({names}). Point at the one you mean."
        )
    return files


def _with_unlisted(tree: Tree, listing: Listing) -> Listing:
    listed = {entry.path for entry in listing.entries}
    unlisted = [
        name
        for folder, names in tree.images.items()
        for name in names
        if tree.path(folder, name) not in listed
    ]
    if unlisted:
        return listing.warning(f"left out images that no row names: {first_few(unlisted)}.")
    return listing
