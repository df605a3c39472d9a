"""Reads a CSV or TSV of images and labels: which column is which. Every value stays text."""

import re
from dataclasses import dataclass
from pathlib import Path

from fsray.data.layouts import column_roles
from fsray.data.layouts.listing import part_named, part_of
from fsray.data.layouts.locator import Locator
from fsray.data.layouts.sheet import GIVE_A_HEADER, NoLabelsError, Sheet, read_sheet
from fsray.data.layouts.sheet_top import is_file_name
from fsray.data.layouts.tree import Tree, text
from fsray.errors import first_few


@dataclass(frozen=True)
class LabelTable:
    path: Path
    images: list[str]
    labels: list[str]
    groups: list[str]
    parts: list[str]
    description: str
    warnings: list[str]
    label_is_guessed: bool
    image_is_guessed: bool  # neither a heading nor an extension says so


def read_label_table(tree: Tree, path: Path, grouped: bool = True) -> LabelTable:
    sheet = read_sheet(path, Locator(tree, path.parent, part_of(path)))
    header, blank = sheet.header, [""] * len(sheet.rows)
    image = _image_column(sheet)
    groups = column_roles.matching(header, column_roles.GROUP) if grouped else []
    group = groups[0] if groups else None
    part = next(
        (
            i
            for i in column_roles.matching(header, column_roles.PART)
            if any(map(part_named, sheet.column(i)))
        ),
        None,
    )
    others = [
        i for i in range(len(header)) if i not in (image, group, part) and any(sheet.column(i))
    ]

    named = [
        index for index in column_roles.matching(header, column_roles.LABEL) if index in others
    ]
    if candidates := named or (others if len(others) == 1 else []):
        labels = sheet.filled_column(candidates[0])
        column_roles.require_agreement([(header[i], sheet.column(i)) for i in candidates], path)
        description = f"labels from {header[candidates[0]] or 'its other column'!r}"
    elif others and not any(header):
        raise NoLabelsError(
            f"{path} has no header to say which column is the label. {GIVE_A_HEADER}"
        )
    else:
        labels, description = _one_hot_labels(sheet, others), "one-hot labels"

    might_group = [i for i in others if re.search("patient|subject|group", header[i].lower())]
    unused = [repr(header[index]) for index in (groups[1:] if groups else might_group)]
    warning = (
        f"{first_few(unused)} in {path.name} does not group the images. To use it, make it the "
        "one column called 'group'."
    )
    return LabelTable(
        path,
        images=sheet.filled_column(image),
        labels=list(map(_tidy, labels)),
        groups=blank if group is None else list(map(_tidy, sheet.filled_column(group))),
        parts=blank if part is None else _parts(sheet, part),
        description=description + ("" if group is None else f", groups from {header[group]!r}"),
        warnings=[warning] if grouped and unused else [],
        label_is_guessed=bool(candidates and not named),
        image_is_guessed=not column_roles.matching(header, column_roles.IMAGE)
        and not any(map(is_file_name, sheet.column(image))),
    )


def _image_column(sheet: Sheet) -> int:
    named = column_roles.matching(sheet.header, column_roles.IMAGE)
    with_files = [index for index, field in enumerate(sheet.rows[0]) if is_file_name(field)]
    seen = [] if sheet.images is None else [sheet.images]
    return ([index for index in named if index in with_files] or with_files or named or seen)[0]


def _parts(sheet: Sheet, index: int) -> list[str]:
    parts = list(map(part_named, sheet.column(index)))
    if "" in parts:
        row = parts.index("")
        raise sheet.error(row, f"has {sheet.rows[row][index]!r} where train, val or test belongs.")
    return parts


def _one_hot_labels(sheet: Sheet, others: list[int]) -> list[str]:
    """A column of nearly all 0 and 1 counts, so a stray value is named and hides no class."""
    strays_allowed = max(len(sheet.rows) // 100, 1) if len(sheet.rows) > 3 else 0
    bits = {index: list(map(_bit, sheet.column(index))) for index in others if sheet.header[index]}
    bits = {index: column for index, column in bits.items() if column.count(None) <= strays_allowed}
    if len(bits) < 2:
        raise NoLabelsError(
            f"{sheet.path} has no column of labels. Name one 'label', or use one-hot columns."
        )
    labels = []
    for row, fields in enumerate(sheet.rows):
        for index, column in bits.items():
            if column[row] is None:
                raise sheet.error(
                    row, f"has {fields[index]!r} under {sheet.header[index]!r}, not 0 or 1."
                )
        marked = [sheet.header[index] for index, column in bits.items() if column[row]]
        if len(marked) != 1:
            raise sheet.error(row, f"marks {len(marked)} of its one-hot columns, not 1.")
        labels += marked
    return labels


def _bit(field: str) -> bool | None:
    try:
        return {0.0: False, 1.0: True}.get(float(field.replace(",", ".")))
    except ValueError:
        return {"": False, "false": False, "true": True}.get(field.lower())


def _tidy(name: str) -> str:
    """Spreadsheets leave spaces that do not break, and line breaks, inside cells."""
    return " ".join(text(name).replace("\0", "").split())
