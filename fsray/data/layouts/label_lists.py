"""Layouts in which a file lists the images: label tables and CloserLookFewShot's JSON."""

import json
import re
from collections.abc import Sequence
from pathlib import Path

from fsray.config.errors import InputError, first_few
from fsray.data.layouts.label_table import read_label_table
from fsray.data.layouts.listing import PARTS, Entry, Listing, by_class, reading
from fsray.data.layouts.tree import Tree, text


def part_of(path: Path) -> str:
    """As in `train.csv`, `test-00000-of-00001.parquet` or `val/0000.parquet`."""
    words = [*re.split(r"[\W_]+", path.stem.lower()), path.parent.name.lower()]
    return next((PARTS[word] for word in words if word in PARTS), "")


def label_tables(tree: Tree, tables: Sequence[Path], grouped: bool = True) -> Listing:
    entries, descriptions = [], set()
    for table in tables:
        rows, description = read_label_table(table, grouped)
        descriptions.add(description)
        part, beside = part_of(table), table.parent
        entries += [
            Entry(row.label, tree.locate(row.image, beside), row.part or part, row.group)
            for row in rows
        ]
    names = ", ".join(table.name for table in tables)
    if len({bool(entry.group) for entry in entries}) > 1:
        raise InputError(f"Only some of {names} have a group column.")
    return _listing(f"{names} ({'; '.join(sorted(descriptions))})", entries)


def closer_look_lists(tree: Tree, lists: Sequence[Path]) -> Listing:
    entries = []
    for path in lists:
        with reading(path):
            content = json.loads(path.read_bytes())
            names, part = dict(enumerate(content["label_names"])), part_of(path)
            entries += [
                Entry(text(str(names[label])), tree.locate(image, path.parent), part)
                for image, label in zip(
                    content["image_names"], content["image_labels"], strict=True
                )
            ]
    return _listing(f"CloserLookFewShot's {', '.join(path.name for path in lists)}", entries)


def _listing(layout: str, entries: list[Entry]) -> Listing:
    """An image that is listed twice could meet itself in an episode, so it counts once."""
    by_path: dict[str, Entry] = {}
    repeated = []
    for entry in entries:
        first = by_path.setdefault(entry.path, entry)
        if (first.label, first.group) != (entry.label, entry.group):
            said = (" in ".join(filter(None, (each.label, each.group))) for each in (first, entry))
            raise InputError(f"{layout}: {entry.path} is listed as both {' and '.join(said)}.")
        if first is not entry:
            repeated.append(Path(entry.path).name)
    warnings = [f"listed twice, and counted once: {first_few(repeated)}."] if repeated else []
    return Listing(layout, by_class(list(by_path.values())), warnings)
