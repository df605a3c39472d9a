"""Class folders, at any depth and with or without train, val and test folders."""

from fsray.data.layouts.listing import Entry, Listing, part_named
from fsray.data.layouts.tree import SIDE_FILES, Parts, Tree, text
from fsray.errors import InputError, first_few


def class_folders(tree: Tree) -> Listing:
    """A class is a folder that holds images, named by what sets its path apart from the others."""
    folders = _class_folders(tree)
    part_level = _part_level(folders)
    paths = [tuple(name for level, name in enumerate(f) if level != part_level) for f in folders]
    labels = ["/".join(map(text, name)) for name in _distinctive(paths)]

    entries = [
        Entry(
            label,
            tree.path(folder, name),
            "" if part_level is None else part_named(folder[part_level]),
        )
        for label, folder in sorted(zip(labels, folders, strict=True))
        for name in tree.images[folder]
    ]
    layout = "class folders" + ("" if part_level is None else " in train, val or test folders")
    if nested := [label for label in labels if "/" in label]:
        layout += f"; the innermost are the classes, such as {nested[0]}"
    listing = Listing(layout, entries)
    if left_out := _left_out(tree, set(folders)):
        listing = listing.warning(f"left out {first_few(left_out)}.")
    has_part = any(part_named(name) for label in nested for name in label.split("/")[:-1])
    if has_part or 0 < len(nested) < len(labels):
        listing = listing.warning(f"these may not be classes: {first_few(sorted(labels), 8)}.")
    return listing


def _class_folders(tree: Tree) -> list[Parts]:
    """Those with images and no images below them. A stray picture above all classes is left out."""
    holders = [folder for folder in tree.images if folder]
    above = {folder[:length] for folder in holders for length in range(len(folder))}
    innermost = [folder for folder in holders if folder not in above]
    for folder in above.intersection(holders):
        if not all(inner[: len(folder)] == folder for inner in innermost):
            raise InputError(
                f"{tree.root.joinpath(*folder)} holds both images and folders of images, so the "
                "classes are unclear. Give each class one folder."
            )
    return innermost


def _part_level(folders: list[Parts]) -> int | None:
    """The depth, if any, at which every path says train, val or test."""
    named = [
        level
        for level in range(min(map(len, folders), default=0))
        if all(len(folder) > 1 and part_named(folder[level]) for folder in folders)
    ]
    if not named and len({len(folder) for folder in folders}) > 1:
        parts = {name for folder in folders for name in folder if part_named(name)}
        if len(parts) > 1:
            raise InputError(
                f"The folders {first_few(sorted(parts))} are laid out differently. "
                f"Point at one of them."
            )
    return max(named, key=lambda level: len({folder[level] for folder in folders}), default=None)


def _distinctive(paths: list[Parts]) -> list[Parts]:
    """Drop what all paths begin or end with, like EuroSAT's `2750` or a trailing `images`."""
    for end, rest in ((0, slice(1, None)), (-1, slice(None, -1))):
        while all(len(path) > 1 for path in paths) and len({path[end] for path in paths}) == 1:
            paths = [path[rest] for path in paths]
    return paths


def _left_out(tree: Tree, classes: set[Parts]) -> list[str]:
    parents = {folder[:-1] for folder in classes}
    with_images_below = {folder[:length] for folder in classes for length in range(len(folder))}
    left_out = []
    for folder, names in tree.files.items():
        images = tree.images.get(folder, [])
        if folder in classes:
            strays = set(names).difference(images) if len(names) > len(images) else set()
            files = sorted(name for name in strays if not name.lower().endswith(SIDE_FILES))
        else:
            files = images
            is_empty_class = folder[:-1] in parents and folder not in with_images_below
            if is_empty_class and not (
                names and all(n.lower().endswith(SIDE_FILES) for n in names)
            ):
                left_out.append("/".join(folder) + "/ (no images)")
        left_out += ["/".join((*folder[-1:], name)) for name in files]
    return list(map(text, left_out))
