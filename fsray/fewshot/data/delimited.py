"""Text and its fields, from files as people and spreadsheets save them."""

import csv
import io
from collections.abc import Iterator
from pathlib import Path

import charset_normalizer

from fsray.errors import InputError

SEPARATORS = ",\t;|"
MOST_TITLE_ROWS = 30
MAX_TEXT_BYTES = 10**9
MAX_ROWS = 20_000_000
MAX_COLUMNS = 20_000  # a spreadsheet has 16,384
MAX_ENTRIES = 200_000_000

Line = tuple[int, list[str]]  # its number, and its fields


class TooLargeError(InputError):
    """The file is past a limit of size, and nothing is known of its content."""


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


def split_lines(path: Path, content: str, separator: str, strict: bool = False) -> Iterator[Line]:
    """Each line that is not blank."""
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
