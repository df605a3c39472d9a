"""Reads the figures that a paper printed, from a CSV file that starts with `# CITATION`.

A column is a setting, or holds figures: `TARGET` for accuracy, `TARGET:METRIC`, or `METRIC` for one
that holds for every target. A figure is `61.54`, `61.54 ± 0.89` or empty.

`# Settings: KEY=VALUE ...` gives the paper's protocol, `# Settings for KEY=VALUE: ...` that of some
cells, and `# Images: NAME=COUNT ...` the sizes of its data sets. Further `#` lines are notes.
`# Not comparable for KEY=VALUE: WHY` also marks that value's rows.
"""

import csv
import re
from collections.abc import Container, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import takewhile
from pathlib import Path

from fsray.errors import InputError, unknown
from fsray.fewshot.parts.values import built_in_settings, parse_value
from fsray.fewshot.results.metric_names import MEASURES
from fsray.host.paths import Location, absolute
from fsray.settings import Value
from fsray.table_reading import SEPARATORS, Top, read_sheet, read_text

_SHIPPED = Path(__file__).parents[1] / "published"
_FIGURE = re.compile(r"(\d+(?:\.\d+)?)(?:\s*(?:±|\+-)\s*(\d+(?:\.\d+)?))?")
_EXCEPTION = re.compile(r"Not comparable for (\S+?)=(.+?): ")
_STATEMENT = re.compile(r"(Settings|Images)(?: for (\S+))?:\s+(.*=.*)", re.IGNORECASE)
_ASSIGNMENT = re.compile(r"([^\s=]+)=(.*?)[\s,;]*(?=\s[^\s=]+=|$)")
# What a paper does and fsray by default does not, with its effect.
_AUTHORS_DEFAULTS: dict[tuple[str, Value], str] = {
    ("published_leaks", True): "images of one patient or object can be both support and query",
    ("feature_length", "same"): "the linear head meets the features unscaled",
}

Point = dict[str, Value]


@dataclass(frozen=True)
class PublishedRow:
    settings: Point
    figures: dict[str, str]  # by column, with the digits that were printed


@dataclass(frozen=True)
class PublishedTable:
    name: str
    citation: str
    rows: list[PublishedRow]
    notes: list[str] = field(default_factory=list)
    # The paper got the rows that have one of these in a way that no setting gives.
    exceptions: list[Point] = field(default_factory=list)
    protocol: list[tuple[Point, Point]] = field(default_factory=list)  # which cells, and settings
    images: dict[str, int | None] = field(default_factory=dict)  # None where nobody knows
    # Once a study is compared with it: the cells, without a seed, that are as published.
    following: list[Point] = field(default_factory=list)
    departures: list[str] | None = None

    def label_columns(self, axes: Container[str]) -> list[str]:
        """The settings by which a row is paired with the cells of a grid with these axes."""
        return [
            key
            for key, value in self.rows[0].settings.items()
            if key in axes or any(row.settings[key] != value for row in self.rows)
        ]

    def settings_for(self, cell: Point) -> Point:
        """What the paper had in place of a cell's settings, apart from the label columns."""
        settings = dict(self.rows[0].settings)
        for where, stated in self.protocol:
            if where.items() <= cell.items():
                settings |= stated
        return settings


def authors_defaults_notes(cells: Iterable[Mapping[str, Value]]) -> Iterator[str]:
    """Says which of a paper's leaks and poor defaults some cell's settings ask for."""
    asked = {pair for cell in cells for pair in _AUTHORS_DEFAULTS if cell.get(pair[0]) == pair[1]}
    for (key, value), effect in _AUTHORS_DEFAULTS.items():
        if (key, value) in asked:
            yield f"With {key}={value}, as in the paper, {effect}."


def shipped_tables() -> dict[str, Path]:
    return {path.stem: path for path in sorted(_SHIPPED.glob("*.csv"))}


def read_published(name_or_file: Location) -> PublishedTable:
    shipped = shipped_tables()
    path = shipped.get(str(name_or_file), absolute(name_or_file))
    if not path.is_file():
        if path.suffix:
            raise InputError(f"There is no file of published figures at {path}.")
        raise unknown("published table", str(name_or_file), shipped)
    lines = read_text(path).splitlines()
    top = list(takewhile(lambda line: line.lstrip(f' "{SEPARATORS}')[:1] in "#", lines))
    comments = list(filter(None, map(_comment, top)))
    body = "\n".join([""] * len(top) + lines[len(top) :])
    sheet = read_sheet(path, body, lambda first: Top(first[0]) if comments and first else None)
    if not sheet:
        raise InputError(f"{path} needs a first line `# CITATION`, a header and rows.")
    header, rows = _header(sheet.header, path), []
    for number, fields in zip(sheet.numbers, sheet.rows(), strict=True):
        try:
            rows.append(_row(header, fields))
        except InputError as error:
            raise InputError(f"{path}, line {number}: {error}") from None
    if not rows[0].figures:
        raise InputError(f"{path} has no figures.")
    table = PublishedTable(path.stem, comments[0], rows)
    for comment in comments[1:]:
        try:
            _add_comment(table, comment)
        except InputError as error:
            raise InputError(f"{path}, in {comment!r}: {error}") from None
    return table


def meaning(column: str) -> tuple[str | None, str]:
    """The target, if the column has one, and the metric."""
    target, _, metric = column.rpartition(":")
    return (target or None, metric) if metric in MEASURES else (column, "accuracy")


def _comment(line: str) -> str:
    """A comment's text, without the quotes and the empty cells that a spreadsheet adds."""
    if line.lstrip().startswith('"'):
        line = ",".join(next(csv.reader([line.lstrip()])))
    return line.strip(f"# {SEPARATORS}")


def _add_comment(table: PublishedTable, comment: str) -> None:
    if not (statement := _STATEMENT.fullmatch(comment)):
        table.notes.append(comment)
        if comment.startswith("Not comparable"):
            table.exceptions.append(_exception(comment, table.rows))
        return
    kind, where, text = statement.groups("")
    if _ASSIGNMENT.sub("", f"{where} {text}").strip():
        raise InputError("Write KEY=VALUE, with spaces between them.")
    if kind.lower() == "settings":
        table.protocol.append((_settings(where), _settings(text)))
        return
    for name, count in _ASSIGNMENT.findall(text):
        if not (count.isdecimal() or count == "unknown"):
            raise InputError(f"Give the images of {name} in digits alone, or as `unknown`.")
        table.images[name] = int(count) if count.isdecimal() else None


def _settings(text: str) -> Point:
    return {key: parse_value(key, value) for key, value in _ASSIGNMENT.findall(text)}


def _exception(note: str, rows: list[PublishedRow]) -> Point:
    if (match := _EXCEPTION.match(note)) and match[1] in rows[0].settings:
        key, value = match[1], parse_value(match[1], match[2])
        if any(row.settings[key] == value for row in rows):
            return {key: value}
    raise InputError("It names no row. Write `Not comparable for KEY=VALUE: WHY`.")


def _header(names: list[str], path: Path) -> list[str]:
    """The columns' names, with those of settings in lower case."""
    known = built_in_settings()
    header = [name.lower() if name.lower() in known else name for name in names]
    if twice := [name for name in header if name and header.count(name) > 1]:
        raise InputError(f"{path} has the column {twice[0]} twice.")
    return header


def _row(header: list[str], fields: list[str]) -> PublishedRow:
    known, settings, figures = built_in_settings(), {}, {}
    for column, text in zip(header, fields, strict=True):
        if column in known:
            settings[column] = parse_value(column, text)
        elif column:
            figures[column] = _figure(text)
        elif text:
            raise InputError("It has more fields than the header.")
    return PublishedRow(settings, figures)


def _figure(text: str) -> str:
    if match := _FIGURE.fullmatch(text.replace(",", ".")):
        return " ± ".join(filter(None, match.groups()))
    if text:
        raise InputError(f"{text!r} is no figure such as 61.54 or 61.54 ± 0.89.")
    return ""
