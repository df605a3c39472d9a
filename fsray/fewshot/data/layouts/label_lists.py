"""Layouts in which a file lists the images: label tables and CloserLookFewShot's JSON."""

import json
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from fsray.errors import InputError, first_few
from fsray.fewshot.data.layouts.groups import folder_doubts
from fsray.fewshot.data.layouts.label_table import LabelTable
from fsray.fewshot.data.layouts.listing import (
    BOTH,
    Entry,
    Listing,
    by_class,
    part_named,
    part_of,
    reading,
)
from fsray.fewshot.data.layouts.locator import Locator
from fsray.fewshot.data.layouts.tree import Tree, text
from fsray.table_reading import require_bytes


def label_tables(tree: Tree, tables: Sequence[LabelTable]) -> Listing:
    entries = []
    for table in tables:
        part = part_of(table.path)
        paths = Locator(tree, table.path.parent, part).find_all(table.images)
        rows = zip(table.labels, paths, table.groups, table.part_names, strict=True)
        entries += [
            Entry(label, path, part_named(name) or part, group, part_name=name)
            for label, path, group, name in rows
        ]
    names = ", ".join(table.path.name for table in tables)
    if len({bool(entry.group) for entry in entries}) > 1:
        raise InputError(f"Only some of {names} have a group column.")
    descriptions = "; ".join(sorted({table.description for table in tables}))
    numbers = {
        label: int(number)
        for table in tables
        for label, number in zip(table.labels, table.numbers, strict=True)
        if number.isdecimal()
    }
    listing = _listing(f"{names} ({descriptions})", entries)
    listing = replace(listing, has_columns=True, numbered=sorted(numbers, key=numbers.__getitem__))
    doubts = [doubt for table in tables for doubt in table.group_doubts][:1]
    if not (doubts or entries[0].group):
        # A missing file's folder is not known.
        doubts += folder_doubts([e for e in listing.entries if os.path.isfile(e.path)])  # noqa: PTH113
    return listing.group_doubt(*doubts)


def closer_look_lists(tree: Tree, lists: Sequence[Path]) -> Listing:
    entries = []
    for path in lists:
        with reading(path):
            require_bytes(path)
            content = json.loads(path.read_bytes())
            names, part = dict(enumerate(content["label_names"])), part_of(path)
            labels = [text(str(names[label])).strip() for label in content["image_labels"]]
            paths = Locator(tree, path.parent).find_all(content["image_names"])
            entries += [Entry(label, file, part) for label, file in zip(labels, paths, strict=True)]
    return _listing(f"CloserLookFewShot's {', '.join(path.name for path in lists)}", entries)


def _listing(layout: str, entries: list[Entry]) -> Listing:
    """List each image once, since one that is listed twice could meet itself in an episode."""
    by_path: dict[str, Entry] = {}
    repeated = []
    for entry in entries:
        first = by_path.setdefault(entry.path, entry)
        if (first.label, first.group) != (entry.label, entry.group):
            said = (" in ".join(filter(None, (each.label, each.group))) for each in (first, entry))
            raise InputError(f"{layout}: {entry.path} is listed as both {' and '.join(said)}.")
        if first is not entry:
            repeated.append(Path(entry.path).name)
        if entry.part and first.part and entry.part not in first.part.split(BOTH):
            by_path[entry.path] = replace(first, part=first.part + BOTH + entry.part)
    warnings = [f"listed twice, and counted once: {first_few(repeated)}."] if repeated else []
    return Listing(layout, by_class(list(by_path.values())), warnings)
