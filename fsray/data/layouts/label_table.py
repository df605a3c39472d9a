"""Parses a CSV or TSV of images and labels as spreadsheets save it. Every value stays text."""

import csv
import io
import itertools
from dataclasses import dataclass
from pathlib import Path

import charset_normalizer

from fsray.config.errors import InputError
from fsray.data.images import SUFFIXES
from fsray.data.layouts import columns
from fsray.data.layouts.listing import PARTS, reading
from fsray.data.layouts.tree import text

_SEPARATORS = ",\t;|"
_MOST_TITLE_ROWS = 30
_ONE = {"1", "1.0", "1,0", "1.00", "1,00", "true"}
_ZERO = {"0", "0.0", "0,0", "0.00", "0,00", "false", ""}

Line = tuple[int, list[str]]  # its number in the file, and its fields


class NoHeaderError(InputError):
    """The file is not a label table at all."""


@dataclass(frozen=True, slots=True)
class Row:
    image: str
    label: str
    group: str
    part: str


def read_text(path: Path) -> str:
    decoded = charset_normalizer.from_bytes(
        path.read_bytes(), cp_isolation=["utf_8", "utf_16", "cp1252"], threshold=1.0
    ).best()
    if decoded is None:
        raise InputError(f"{path} is not text. Save it as UTF-8.")
    return str(decoded)


def read_label_table(path: Path, grouped: bool = True) -> tuple[list[Row], str]:
    """The rows, and a description of the columns that were used."""
    with reading(path):
        header, lines = _header_and_lines(path)
    image = _image_column(header, lines)
    groups = columns.matching(header, columns.GROUP)[:1] if grouped else []
    parts = [
        index
        for index in columns.matching(header, columns.PART)
        if all(fields[index].lower() in PARTS for _, fields in lines)
    ]
    labels, description = _labels(path, header, lines, taken={image, *groups})
    for index in (image, *groups):
        _require_values(path, header, lines, index)
    rows = [
        Row(
            fields[image],
            text(label),
            text(fields[groups[0]]) if groups else "",
            PARTS[fields[parts[0]].lower()] if parts else "",
        )
        for (_, fields), label in zip(lines, labels, strict=True)
    ]
    return rows, description + "".join(f", groups from {header[index]!r}" for index in groups)


def _header_and_lines(path: Path) -> tuple[list[str], list[Line]]:
    content = read_text(path)
    for separator in _SEPARATORS:
        reader = csv.reader(
            io.StringIO(content, newline=None), delimiter=separator, skipinitialspace=True
        )
        stripped = ((reader.line_num, [field.strip() for field in fields]) for fields in reader)
        filled = ((number, fields) for number, fields in stripped if any(fields))
        previous: list[str] = []
        for number, fields in itertools.islice(filled, _MOST_TITLE_ROWS):
            if sum(map(bool, fields)) < 2:
                continue
            if any(
                map(_is_file_name, fields)
            ):  # the first row of data; above it, an odd header or none
                header = previous if len(previous) == len(fields) else [""] * len(fields)
                return header, _rectangular(path, header, [(number, fields), *filled])
            if columns.matching(fields, columns.IMAGE):
                return fields, _rectangular(path, fields, list(filled))
            previous = fields
    raise NoHeaderError(f"{path} has no column of images. Give it a header such as: path,label")


def _rectangular(path: Path, header: list[str], lines: list[Line]) -> list[Line]:
    lines = [line for line in lines if line[1] != header]  # joined files repeat their header
    if not lines:
        raise InputError(f"{path} has a header and no rows.")
    for number, fields in lines:
        if any(fields[len(header) :]):
            raise InputError(
                f"{path}, line {number}, has more fields than the header. Quote its text."
            )
    return [(number, (fields + [""] * len(header))[: len(header)]) for number, fields in lines]


def _is_file_name(field: str) -> bool:
    return field.lower().endswith(SUFFIXES)


def _image_column(header: list[str], lines: list[Line]) -> int:
    named = columns.matching(header, columns.IMAGE)
    with_files = [index for index, field in enumerate(lines[0][1]) if _is_file_name(field)]
    return ([index for index in named if index in with_files] or with_files or named)[0]


def _labels(
    path: Path, header: list[str], lines: list[Line], taken: set[int]
) -> tuple[list[str], str]:
    def column(index: int) -> list[str]:
        return [fields[index] for _, fields in lines]

    others = [index for index in range(len(header)) if index not in taken and any(column(index))]
    named = [index for index in columns.matching(header, columns.LABEL) if index in others]
    if not named and len(others) == 1 and not columns.matching(header, columns.PART):
        named = others
    if named:
        _require_values(path, header, lines, named[0])
        columns.require_agreement([(header[index], column(index)) for index in named], path)
        return column(named[0]), f"labels from {header[named[0]] or 'its other column'!r}"

    one_hot = [i for i in others if header[i] and {v.lower() for v in column(i)} <= _ONE | _ZERO]
    if len(one_hot) < 2:
        raise NoHeaderError(
            f"{path} has no column of labels. Name one 'label', or use one-hot columns."
        )
    labels = []
    for number, fields in lines:
        marked = [header[index] for index in one_hot if fields[index].lower() in _ONE]
        if len(marked) != 1:
            raise InputError(
                f"{path}, line {number}, marks {len(marked)} of its one-hot columns, not 1."
            )
        labels += marked
    return labels, "one-hot labels"


def _require_values(path: Path, header: list[str], lines: list[Line], index: int) -> None:
    for number, fields in lines:
        if not fields[index]:
            what = header[index] or f"column {index + 1}"
            raise InputError(
                f"{path}, line {number}, has no {what!r}. Fill it in, or remove the row."
            )
