"""Text and its fields, from files as people and spreadsheets save them."""

import csv
import io
from collections.abc import Iterator
from pathlib import Path

import charset_normalizer

from fsray.errors import InputError

SEPARATORS = ",\t;|"
MOST_TITLE_ROWS = 30


def read_text(path: Path) -> str:
    decoded = charset_normalizer.from_bytes(
        path.read_bytes(), cp_isolation=["utf_8", "utf_16", "cp1252"], threshold=1.0
    ).best()
    if decoded is None:
        raise InputError(f"{path} is not text. Save it as UTF-8.")
    return str(decoded)


def split_lines(
    path: Path, content: str, separator: str, strict: bool = False
) -> Iterator[tuple[int, list[str]]]:
    """The number and fields of each line that is not blank."""
    file, number = io.StringIO(content.removesuffix("\x1a"), newline=None), 1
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
