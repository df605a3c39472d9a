"""Tells a table's titles, header and first rows apart. A line that names an image is a row."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from fsray.fewshot.data.images import SUFFIXES
from fsray.fewshot.data.layouts.column_roles import IMAGE, LABEL, matching, plain
from fsray.fewshot.data.layouts.locator import Locator

Fields = list[str]

_COLUMNS_LOOKED_UP = 10  # a table of features has thousands


@dataclass(frozen=True)
class Top:
    header: Fields  # empty texts if the file has none
    skipped: set[int]  # the positions of the header and the titles
    images: int | None  # the column that was seen to name images


def is_file_name(field: str) -> bool:
    return field.lower().endswith(SUFFIXES)


def is_header(fields: Fields) -> bool:
    return not any(map(is_file_name, fields)) and all(
        matching(fields, names) for names in (IMAGE, LABEL)
    )


def is_numbering(fields: Fields) -> bool:
    """The header that pandas gives columns without names."""
    return fields == list(map(str, range(len(fields))))


def find_top(lines: list[Fields], locator: Locator, named: Sequence[str] = ()) -> Top | None:
    """None if the first lines of a file show no table of images."""
    wide = [at for at, fields in enumerate(lines) if sum(map(bool, fields)) > 1]
    given = (at for at in wide if named and set(map(plain, named)) <= set(map(plain, lines[at])))
    header = next(given, next((at for at in wide if is_header(lines[at])), None))
    known = [] if header is None else matching(lines[header], IMAGE)
    column, rows = _rows_with_images(lines, wide, known, locator)
    if header is None:
        header = _likely_header(lines, [at for at in wide if not rows or at < rows[0]], column)
    if header is not None:
        # Sorting a whole file puts rows above its header.
        return Top(lines[header], {header, *set(range(header)).difference(rows)}, column)
    if not rows:
        return None
    width = next(len(lines[at]) for at in rows if at in wide)
    above = [at for at in wide if at < rows[0] and len(lines[at]) == width]
    has_odd_header = above and not any(above[-1] < at < rows[0] for at in wide)
    return Top(lines[above[-1]] if has_odd_header else [""] * width, set(range(rows[0])), column)


def _likely_header(lines: list[Fields], above: list[int], column: int | None) -> int | None:
    headings = {at: matching(lines[at], IMAGE) for at in above}
    found = [at for at in above if column in headings[at]] or [at for at in above if headings[at]]
    return found[0 if column is None else -1] if found else None


def _rows_with_images(
    lines: list[Fields], wide: list[int], known: Sequence[int], locator: Locator
) -> tuple[int | None, list[int]]:
    """The column of images and the lines that name one: by its extension, or else by the disk."""

    def entry(at: int, column: int) -> str:
        return "".join(lines[at][column : column + 1])

    def fullest(
        columns: Sequence[int], counts: Callable[[str], bool]
    ) -> tuple[int | None, list[str]]:
        found = {c: sorted(filter(counts, {entry(at, c) for at in wide})) for c in columns}
        best = max(found, key=lambda column: len(found[column]), default=None)
        return (best, found[best]) if best is not None and found[best] else (None, [])

    def is_there(written: str, like: str = "") -> bool:
        return bool(written) and not matching([written], IMAGE) and locator.has(written, like)

    columns = range(max((len(lines[at]) for at in wide), default=0))
    column, files = fullest(columns, is_file_name)
    if column is None:
        column, _ = fullest(known or columns[:_COLUMNS_LOOKED_UP], is_there)
    if column is None:
        return None, []
    return column, [
        at
        for at, fields in enumerate(lines)
        if is_file_name(entry(at, column))
        or (not (files and is_numbering(fields)) and is_there(entry(at, column), *files[:1]))
    ]
