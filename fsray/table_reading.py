"""Reads a table as people and spreadsheets save it. Every entry stays text.

The caller says which line is the header. `csv` splits the lines, since pandas cannot tell which
line of the file a row came from, and every message names one.
"""

import csv
import io
import itertools
import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import charset_normalizer

from fsray.errors import InputError

SEPARATORS = ",\t;|"
MOST_TITLE_ROWS = 30
MAX_TEXT_BYTES = 10**9
MAX_ROWS = 20_000_000
MAX_COLUMNS = 20_000  # a spreadsheet has 16,384
MAX_ENTRIES = 200_000_000

Fields = list[str]


class TooLargeError(InputError):
    """The file is past a limit of size, and nothing is known of its content."""


@dataclass(frozen=True)
class Top:
    """What a caller makes of a file's first lines."""

    header: Fields  # empty texts if the file has none
    titles: Collection[int] = ()  # the positions among those lines that are no rows
    is_remark: Callable[[Fields], bool] | None = None  # tells later lines that are no rows


@dataclass(frozen=True)
class Sheet:
    path: Path
    header: Fields
    entries: list[str]  # row after row
    numbers: Sequence[int]  # where in the file each row is
    unit: str = "line"  # what `numbers` count
    header_number: int = 0
    remarks: Sequence[int] = ()  # the lines that were left out as such

    def __len__(self) -> int:
        return len(self.numbers)

    def rows(self) -> Iterator[Fields]:
        width = len(self.header)
        return (self.entries[row * width : (row + 1) * width] for row in range(len(self)))

    def column(self, index: int) -> list[str]:
        return self.entries[index :: len(self.header)]

    def filled_column(self, index: int) -> list[str]:
        column = self.column(index)
        if "" in column:
            what = self.header[index] or f"column {index + 1}"
            raise self.error(column.index(""), f"has no {what!r}. Fill it in, or remove the row.")
        return column

    def error(self, row: int, problem: str) -> InputError:
        return InputError(f"{self.path}, {self.unit} {self.numbers[row]}, {problem}")


def read_sheet(
    path: Path, content: str, find_top: Callable[[list[Fields]], Top | None]
) -> Sheet | None:
    """The table in a file's text, or None if `find_top` sees none under any separator.

    The separator that the most lines hold is tried first, since entries may hold the others.
    """
    start = content[:100_000].splitlines()[:MOST_TITLE_ROWS]
    for separator in sorted(SEPARATORS, key=lambda each: -sum(each in line for line in start)):
        first = itertools.islice(split_lines(path, content, separator), MOST_TITLE_ROWS)
        if top := find_top([fields for _, fields in first]):
            return _rows_under(top, path, content, separator)
    return None


def _rows_under(top: Top, path: Path, content: str, separator: str) -> Sheet:
    width, padding = len(top.header), [""] * len(top.header)
    require_size(path, count_lines(content), width)
    entries, numbers, remarks, header_number = list[str](), [], [], 0
    has_quotes, spans_lines = '"' in content, False
    for position, (number, fields) in enumerate(split_lines(path, content, separator)):
        spans_lines = spans_lines or (has_quotes and "\n" in "".join(fields))
        if fields == top.header:  # joined files repeat it
            header_number = header_number or number
        elif position in top.titles:
            continue
        elif top.is_remark and top.is_remark(fields):
            remarks.append(number)
        elif any(fields[width:]):
            raise InputError(
                f"{path}, line {number}, has more fields than the header. Quote text and numbers "
                "that hold the separator."
            )
        else:
            numbers.append(number)
            # A table of millions of rows has few distinct entries.
            entries.extend(map(sys.intern, (fields + padding)[:width]))
    if spans_lines:  # perhaps by an open quote, which swallows the rows after it
        for _ in split_lines(path, content, separator, strict=True):
            pass
    return Sheet(path, top.header, entries, numbers, "line", header_number, remarks)


def read_text(path: Path) -> str:
    require_bytes(path)
    # With no sample to judge by, the first encoding that is valid wins, and UTF-8 comes first.
    decoded = charset_normalizer.from_path(
        path,
        steps=1,
        chunk_size=0,
        cp_isolation=["utf_8", "utf_16", "cp1252"],
        preemptive_behaviour=False,
    ).best()
    if decoded is None:
        raise InputError(f"{path} is not text. Save it as UTF-8.")
    return str(decoded)


def require_bytes(path: Path) -> None:
    if path.stat().st_size > MAX_TEXT_BYTES:
        raise TooLargeError(
            f"{path} is larger than the limit of {MAX_TEXT_BYTES / 1e9:g} GB of text."
        )


def require_size(path: Path, rows: int, columns: int) -> None:
    for count, limit, what in (
        (rows, MAX_ROWS, "rows"),
        (columns, MAX_COLUMNS, "columns"),
        (rows * columns, MAX_ENTRIES, "entries (rows times columns)"),
    ):
        if count > limit:
            raise TooLargeError(f"{path} has {count:,} {what}, more than the limit of {limit:,}.")


def count_lines(content: str) -> int:
    return max(content.count("\n"), content.count("\r"))


def split_lines(
    path: Path, content: str, separator: str, strict: bool = False
) -> Iterator[tuple[int, Fields]]:
    """The number and the fields of each line that is not blank."""
    # StringIO would take four bytes a character.
    encoded = io.BytesIO(content.removesuffix("\x1a").encode())
    file, number = io.TextIOWrapper(encoded, "utf-8"), 1
    reader = csv.reader(file, delimiter=separator, skipinitialspace=True, strict=strict)
    try:
        for fields in reader:
            if any(stripped := [field.strip() for field in fields]):
                yield number, stripped
            number = reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"{path}, line {number}, has a quote that is not closed ({error})."
        ) from None
