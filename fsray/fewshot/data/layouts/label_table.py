"""Reads a table of images and labels: which column is which. Every value stays text."""

import re
from dataclasses import dataclass
from pathlib import Path

from fsray.errors import first_few
from fsray.fewshot.data.layouts import column_roles
from fsray.fewshot.data.layouts.column_roles import NoLabelsError
from fsray.fewshot.data.layouts.label_checks import plain_spelling
from fsray.fewshot.data.layouts.label_sheet import (
    GIVE_A_HEADER,
    JSON_SUFFIXES,
    column_with_images,
    is_file_name,
    read_json_sheet,
    read_label_sheet,
)
from fsray.fewshot.data.layouts.listing import part_named, part_of
from fsray.fewshot.data.layouts.locator import Locator
from fsray.fewshot.data.layouts.tree import Tree, text
from fsray.fewshot.data.options import NONE, Options
from fsray.table_reading import Sheet


@dataclass(frozen=True)
class LabelTable:
    path: Path
    images: list[str]
    labels: list[str]
    groups: list[str]
    part_names: list[str]
    numbers: list[str]  # of the labels, where it has both
    description: str
    group_doubts: list[str]
    label_is_guessed: bool
    image_is_guessed: bool  # neither a heading nor an extension says so


def read_label_table(tree: Tree, path: Path, grouped: bool = True) -> LabelTable:
    options, locator = tree.options, Locator(tree, path.parent, part_of(path))
    sheet = _sheet(path, options, locator)
    header, blank = sheet.header, [""] * len(sheet)

    def columns(role: str) -> list[int]:
        return column_roles.for_role(header, role, options, path)

    image = _image_column(sheet, columns("image"), options, locator)
    groups = columns("group") if grouped or options.group else []
    group = groups[0] if groups and (not options.group or "group" in options.columns) else None
    parts = (i for i in columns("part") if options.part or any(map(part_named, sheet.column(i))))
    part = next(parts, None)
    others = [
        i for i in range(len(header)) if i not in (image, group, part) and any(sheet.column(i))
    ]
    others = [i for i in others if not _is_row_number(sheet, i)] or others

    named = [index for index in columns("label") if index in others or options.label]
    if candidates := named or (others if len(others) == 1 and not columns("label") else []):
        labels = sheet.filled_column(candidates[0])
        column_roles.require_agreement([(header[i], sheet.column(i)) for i in candidates], path)
        description = f"labels from {header[candidates[0]] or 'its other column'!r}"
    elif others and not any(header):
        raise NoLabelsError(
            f"{path} has no header to say which column is the label. {GIVE_A_HEADER}, or add "
            f"the column's number to the data set's name, as in #label={others[0] + 1}"
        )
    else:
        labels, description = _one_hot_labels(sheet, others), "one-hot labels"

    names = blank if group is None else sheet.filled_column(group)
    # `P7` and `p7` are one patient more likely than two, and to join two leaks nothing.
    spelled = {name: plain_spelling(_tidy(name)) for name in set(names)}
    own_groups = [spelled[name] for name in names]
    unused = {header[i]: sheet.column(i) for i in others if column_roles.may_group(header[i])}
    return LabelTable(
        path,
        images=sheet.filled_column(image),
        labels=list(map(_tidy, labels)),
        groups=own_groups,
        part_names=blank if part is None else _part_names(sheet, part),
        numbers=sheet.column(header.index("label_id")) if "label_id" in header else blank,
        description=description + ("" if group is None else f", groups from {header[group]!r}"),
        group_doubts=column_roles.group_doubts(unused, labels, own_groups, path.name),
        label_is_guessed=bool(candidates and not named),
        image_is_guessed=not columns("image") and not any(map(is_file_name, sheet.column(image))),
    )


def _sheet(path: Path, options: Options, locator: Locator) -> Sheet:
    if path.suffix.lower() in JSON_SUFFIXES:
        return read_json_sheet(path, bool(options.image))
    named = (name for name in options.columns.values() if name != NONE)
    headings = [name for name in named if not name.isdecimal()]
    return read_label_sheet(path, locator, headings)


def _is_row_number(sheet: Sheet, index: int) -> bool:
    """Whether a column is the index that pandas and R write by default."""
    column = sheet.column(index)
    return (
        any(sheet.header)
        and re.fullmatch(r"|unnamed\d+|index", column_roles.plain(sheet.header[index])) is not None
        and all(map(str.isdecimal, column))
        and len(set(column)) == len(column)
    )


def _image_column(sheet: Sheet, named: list[int], options: Options, locator: Locator) -> int:
    if options.image:
        return named[0]
    with_files = [index for index, field in enumerate(next(sheet.rows())) if is_file_name(field)]
    if found := [index for index in named if index in with_files] or with_files or named:
        return found[0]
    if (seen := column_with_images(sheet, locator)) is not None:
        return seen
    raise NoLabelsError(f"{sheet.path} has no column of images. Name it with #image=COLUMN.")


def _part_names(sheet: Sheet, index: int) -> list[str]:
    for name in dict.fromkeys(names := sheet.column(index)):
        if not part_named(name):
            raise sheet.error(names.index(name), f"has {name!r} where train, val or test belongs.")
    return names


def _one_hot_labels(sheet: Sheet, others: list[int]) -> list[str]:
    """Labels from the columns of nearly all 0 and 1, so that a stray value hides no class."""
    strays_allowed = max(len(sheet) // 100, 1) if len(sheet) > 3 else 0
    bits = {index: list(map(_bit, sheet.column(index))) for index in others if sheet.header[index]}
    bits = {index: column for index, column in bits.items() if column.count(None) <= strays_allowed}
    if len(bits) < 2:
        raise NoLabelsError(f"{sheet.path} has no column of labels. {_choice(sheet, others)}")
    labels = []
    for row, fields in enumerate(sheet.rows()):
        for index, column in bits.items():
            if column[row] is None:
                raise sheet.error(
                    row, f"has {fields[index]!r} under {sheet.header[index]!r}, not 0 or 1."
                )
        marked = [sheet.header[index] for index, column in bits.items() if column[row]]
        if len(marked) != 1:
            problem = f"marks {len(marked)} of its one-hot columns, not 1."
            raise sheet.error(row, f"{problem} {_choice(sheet, list(bits))}")
        labels += marked
    return labels


def _choice(sheet: Sheet, columns: list[int]) -> str:
    if not (names := [sheet.header[index] for index in columns if sheet.header[index]]):
        return "Name one 'label', or use one-hot columns."
    return (
        f"If one of {first_few(map(repr, names), 10)} is the label, say so after the data set's "
        f"name, as in #label={names[0]}"
    )


def _bit(field: str) -> bool | None:
    try:
        return {0.0: False, 1.0: True}.get(float(field.replace(",", ".")))
    except ValueError:
        return {"": False, "false": False, "true": True}.get(field.lower())


def _tidy(name: str) -> str:
    """Normalise white space, including a spreadsheet's non-breaking spaces and line breaks."""
    return " ".join(text(name).replace("\0", "").split())
