"""Finds the header and rows of a table of images, as spreadsheets save it."""

import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from fsray.errors import InputError
from fsray.fewshot.data.delimited import (
    MOST_TITLE_ROWS,
    SEPARATORS,
    count_lines,
    read_text,
    require_size,
    split_lines,
)
from fsray.fewshot.data.images import SUFFIXES
from fsray.fewshot.data.layouts import column_roles
from fsray.fewshot.data.layouts.column_roles import NoLabelsError
from fsray.fewshot.data.layouts.locator import Locator
from fsray.fewshot.data.layouts.sheet_top import find_top, is_file_name, is_header, is_numbering

GIVE_A_HEADER = "Give it a header such as: path,label"
_PATH_AND_REST = re.compile(rf"(.*?(?:{'|'.join(map(re.escape, SUFFIXES))}))\s+(.+)", re.IGNORECASE)


@dataclass(frozen=True)
class Sheet:
    path: Path
    header: list[str]  # empty texts if the file has none
    rows: list[list[str]]
    line_numbers: list[int]
    images: int | None  # the column that was seen to name images
    unit: str = "line"  # what `line_numbers` count

    def column(self, index: int) -> list[str]:
        return [row[index] for row in self.rows]

    def filled_column(self, index: int) -> list[str]:
        column = self.column(index)
        if "" in column:
            what = self.header[index] or f"column {index + 1}"
            raise self.error(column.index(""), f"has no {what!r}. Fill it in, or remove the row.")
        return column

    def error(self, row: int, problem: str) -> InputError:
        return InputError(f"{self.path}, {self.unit} {self.line_numbers[row]}, {problem}")


def read_sheet(path: Path, locator: Locator, named: Sequence[str] = ()) -> Sheet:
    """`named` are headings that the user has given."""
    for content, separator in _readings(read_text(path)):
        first = itertools.islice(split_lines(path, content, separator), MOST_TITLE_ROWS)
        if top := find_top([fields for _, fields in first], locator, named):
            break
    else:
        raise NoLabelsError(f"{path} has no column of images. {GIVE_A_HEADER}")
    require_size(path, count_lines(content), len(top.header))

    lines = list(split_lines(path, content, separator))
    header_line = next((number for number, fields in lines if fields == top.header), 0)
    lines = [line for at, line in enumerate(lines) if at not in top.skipped]
    header = top.header
    if not any(header):  # sorting may have put it anywhere
        header = next((fields for _, fields in lines if is_header(fields)), header)
    lines = [line for line in lines if line[1] != header]  # joined files repeat it
    if not lines:
        raise NoLabelsError(f"{path} has a header and no rows.")
    if any("\n" in field for _, fields in lines for field in fields):
        # An open quote swallows the rows after it.
        list(split_lines(path, content, separator, strict=True))
    rows = [(fields + [""] * len(header))[: len(header)] for _, fields in lines]
    sheet = Sheet(path, header, rows, [number for number, _ in lines], top.images)
    for row, (_, fields) in enumerate(lines):
        if any(fields[len(header) :]):
            raise sheet.error(row, "has more fields than the header. Quote its text.")
    if not named and _header_may_be_a_row(sheet):
        raise NoLabelsError(
            f"{path}, line {header_line}, could be a header, or a row whose image is missing. "
            + GIVE_A_HEADER
        )
    return sheet


def _readings(content: str) -> Iterator[tuple[str, str]]:
    """The text and its separator, the likeliest first.

    A label may hold a comma in a file whose every line holds a semicolon.
    """
    lines = content[:100_000].splitlines()[:MOST_TITLE_ROWS]
    for separator in sorted(SEPARATORS, key=lambda each: -sum(each in line for line in lines)):
        yield content, separator
    # A table of something else should not be rewritten whole.
    if any(_PATH_AND_REST.match(line[:5000]) for line in lines):
        yield "\n".join(map(_tabbed, content.splitlines())), "\t"


def _tabbed(line: str) -> str:
    """A line of fields between spaces. A path ends at its extension, and a name may have spaces."""
    line = line.replace("\t", " ").strip()
    if not (found := _PATH_AND_REST.fullmatch(line)):
        return line if is_file_name(line) else "\t".join(line.split())
    words = found[2].split()
    return "\t".join([found[1], *(words if any(map(str.isdecimal, words)) else [found[2]])])


def _header_may_be_a_row(sheet: Sheet) -> bool:
    """Its words are none that fsray knows, and one is a label of the rows below."""
    others = [at for at, heading in enumerate(sheet.header) if heading and at != sheet.images]
    return (
        len(others) == 1
        and not column_roles.matching(sheet.header, column_roles.IMAGE)
        and not is_numbering(sheet.header)
        and sheet.header[others[0]] in sheet.column(others[0])
    )
