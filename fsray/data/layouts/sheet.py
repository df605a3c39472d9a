"""Finds the header and rows of a table of images, as spreadsheets save it."""

import itertools
from dataclasses import dataclass
from pathlib import Path

from fsray.data.delimited import MOST_TITLE_ROWS, SEPARATORS, read_text, split_lines
from fsray.data.images import SUFFIXES
from fsray.data.layouts import column_roles
from fsray.errors import InputError


class NoLabelsError(InputError):
    """The file is not a label table at all."""


@dataclass(frozen=True)
class Sheet:
    path: Path
    header: list[str]  # empty texts if the file has none
    rows: list[list[str]]
    line_numbers: list[int]

    def column(self, index: int) -> list[str]:
        return [row[index] for row in self.rows]

    def filled_column(self, index: int) -> list[str]:
        column = self.column(index)
        if "" in column:
            what = self.header[index] or f"column {index + 1}"
            raise self.error(column.index(""), f"has no {what!r}. Fill it in, or remove the row.")
        return column

    def error(self, row: int, problem: str) -> InputError:
        return InputError(f"{self.path}, line {self.line_numbers[row]}, {problem}")


def is_file_name(field: str) -> bool:
    return field.lower().endswith(SUFFIXES)


def read_sheet(path: Path) -> Sheet:
    content = read_text(path)
    for separator in SEPARATORS:
        top = [
            fields
            for _, fields in itertools.islice(
                split_lines(path, content, separator), MOST_TITLE_ROWS
            )
        ]
        if found := _find_header(top):
            break
    else:
        raise NoLabelsError(f"{path} has no column of images. Give it a header such as: path,label")

    header, start = found
    # Joined files repeat their header.
    lines = [
        line for line in list(split_lines(path, content, separator))[start:] if line[1] != header
    ]
    if not lines:
        raise NoLabelsError(f"{path} has a header and no rows.")
    if any("\n" in field for _, fields in lines for field in fields):
        # An open quote swallows the rows after it.
        list(split_lines(path, content, separator, strict=True))
    rows = [(fields + [""] * len(header))[: len(header)] for _, fields in lines]
    sheet = Sheet(path, header, rows, [number for number, _ in lines])
    for row, (_, fields) in enumerate(lines):
        if any(fields[len(header) :]):
            raise sheet.error(row, "has more fields than the header. Quote its text.")
    return sheet


def _find_header(top: list[list[str]]) -> tuple[list[str], int] | None:
    """The header, and the position of the first row of data."""
    wide = [position for position, fields in enumerate(top) if sum(map(bool, fields)) > 1]
    first_file = next((at for at in wide if any(map(is_file_name, top[at]))), len(top))
    above = [at for at in wide if at < first_file]
    with_image = [at for at in above if column_roles.matching(top[at], column_roles.IMAGE)]
    with_label = [at for at in with_image if column_roles.matching(top[at], column_roles.LABEL)]
    if with_image:
        position = with_label[0] if with_label else with_image[-1 if first_file < len(top) else 0]
        return top[position], position + 1
    if first_file == len(top):
        return None
    has_odd_header = above and len(top[above[-1]]) == len(top[first_file])
    return top[above[-1]] if has_odd_header else [""] * len(top[first_file]), first_file
