"""Groups that no column gives: those that file names show, and folders that may be groups."""

import re
from collections.abc import Sequence
from dataclasses import replace

from fsray.data.layouts import column_roles
from fsray.data.layouts.listing import Entry, Listing, divides_classes, part_named
from fsray.data.layouts.locator import Locator
from fsray.data.layouts.sheet import read_sheet
from fsray.data.layouts.tree import Tree, stem_of, text
from fsray.data.options import Options
from fsray.errors import first_few

ISIC_LESIONS = "ISIC2018_Task3_Training_LesionGroupings.csv"
_ISIC_IMAGE = re.compile(r"ISIC_\d{7}")
_GTSRB_IMAGE = re.compile(r"(\d{5}_)?\d{5}_\d{5}")  # perhaps the class, then track and frame
_CHESTX_IMAGE = re.compile(r"\d{8}_\d{3}")  # patient and visit
_NUMBERED = re.compile(rf"(?<![a-z])({column_roles.UNITS})[_ -]?(\d+)")


def with_known_groups(listing: Listing, tree: Tree, is_published: bool) -> Listing:
    """Group by GTSRB's tracks, ChestX's patients, ISIC's lesions, or names such as `patient7_a`."""
    entries = listing.entries
    stems = [stem_of(entry.path) for entry in entries]
    if all(map(_GTSRB_IMAGE.fullmatch, stems)):
        kind = "track"
        groups = [f"{e.label} {stem[:-6]}" for e, stem in zip(entries, stems, strict=True)]
    elif all(map(_CHESTX_IMAGE.fullmatch, stems)):
        kind, groups = "patient", [stem[:8] for stem in stems]
    elif all(map(_ISIC_IMAGE.match, stems)):
        lesions = _isic_lesions(tree)
        if is_published and not lesions:
            return listing.group_doubt(
                f"many of its lesions are in several images, and {ISIC_LESIONS} says which. Get "
                f"it from challenge.isic-archive.com/data, and put it in {tree.root}."
            )
        kind, groups = "lesion", [lesions.get(stem[:12], "") for stem in stems]
    else:
        found = (_NUMBERED.search(stem.lower()) for stem in stems)
        kind, groups = "the numbered names", [f"{e[1]} {e[2]}" if e else "" for e in found]
    if len(set(groups)) == 1:
        return listing
    groups = [own or e.group or f"{e.path} {e.row}" for own, e in zip(groups, entries, strict=True)]
    if not divides_classes(groups, [entry.label for entry in entries]):
        return listing
    grouped = [replace(entry, group=own) for entry, own in zip(entries, groups, strict=True)]
    layout = f"{listing.layout}; grouped by {kind}"
    return replace(listing, layout=layout, entries=grouped, groups_are_inferred=True)


def _isic_lesions(tree: Tree) -> dict[str, str]:
    """By image, from the challenge's table or from HAM10000's."""
    path = tree.first(rf"{re.escape(ISIC_LESIONS)}|HAM10000_metadata(\.csv|\.tab)?")
    if path is None:
        return {}
    sheet = read_sheet(path, Locator(tree, path.parent), ["lesion_id"])
    (lesion,) = column_roles.for_role(sheet.header, "group", Options(group="lesion_id"), path)
    images = column_roles.matching(sheet.header, column_roles.IMAGE)
    return dict(zip(sheet.column(images[0]), sheet.column(lesion), strict=True)) if images else {}


def folder_doubts(entries: Sequence[Entry]) -> list[str]:
    """Ask about the innermost level of folders that divides a class, unless into train and test."""
    paths, labels = [e.path.split("/") for e in entries], [e.label for e in entries]
    for height in range(1, min(map(len, paths), default=0)):
        names = [path[-1 - height] for path in paths]
        if divides_classes(names, labels) and not all(map(part_named, set(names))):
            return [
                f"the folders {first_few(map(text, sorted(set(names))), 3)} may be patients or "
                f"other groups. After the data set's name, #group={{}}{'/*' * height} keeps each "
                "together."
            ]
    return []
