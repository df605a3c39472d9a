"""Reads a table of accuracies, from fsray or not, as spreadsheets and scripts save it."""

import itertools
import math
import re
import unicodedata
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow

from fsray.config.dotted import Value
from fsray.data.delimited import MOST_TITLE_ROWS, SEPARATORS, read_text, split_lines
from fsray.errors import InputError, first_few

_REQUIRED = {"seed", "accuracy"}
_NO_RESULT = {"", "-", "--", "–", "—", "?", "na", "n/a", "#n/a", "nan", "none", "null", "\\n"}  # noqa: RUF001
_NOT_DONE = {"failed", "unfinished", "error", "crashed", "killed", "running", "pending"}
_NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)(e[-+]?\d+)?", re.IGNORECASE)


def read_scores(path: Path) -> pd.DataFrame:
    """`accuracy` is NaN where a row has no result. The index says where in the file each row is."""
    try:
        with path.open("rb") as file:
            signature = file.read(4)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    if signature in (b"PK\x03\x04", b"\xd0\xcf\x11\xe0"):
        raise InputError(f"{path} is a workbook or an archive. Save the sheet as CSV.")
    table = _read_parquet(path) if signature == b"PAR1" else _read_csv(path)
    table = _name_columns(path, table)
    if table.empty:
        raise InputError(f"{path} has a header and no rows.")
    accuracy = _accuracies(path, table["accuracy"])
    others = table.drop(columns="accuracy").items()
    scores = pd.DataFrame({name: _map_distinct(column, as_value) for name, column in others})
    if "status" in scores:
        accuracy = accuracy.mask(_map_distinct(scores["status"], _is_not_done).astype(bool))
    return scores.assign(accuracy=accuracy)


def as_value(entry: Any) -> Value:
    """5, `5` and `5.0` are one value. Text stays as it is, and a blank is the empty text."""
    if pd.isna(entry):
        return ""
    text = unicodedata.normalize("NFC", " ".join(str(entry).split()))
    text = re.sub(r"^'(?=[-=+@\d])", "", text)  # a spreadsheet's guard
    if re.fullmatch(r"[-+]?\d+", text):
        return int(text)  # a seed can be too long for a float
    if not _NUMBER.fullmatch(text) or not math.isfinite(number := float(text.replace(",", "."))):
        return text
    if re.fullmatch(r"[1-9]\d{0,2},\d{3}", text):
        return text  # 1,000 is a thousand to some, and one to others
    return int(number) if number.is_integer() else number


def plain_name(heading: object) -> str:
    """`Accuracy (%)` is `accuracy`."""
    return re.sub(r"\s*(\(%\)|\[%\]|%)$", "", " ".join(str(heading).split())).lower()


def place(path: Path, table: "pd.DataFrame | pd.Series[Any]", label: object) -> str:
    return f"{path}, {table.index.name} {label}"


def _read_parquet(path: Path) -> pd.DataFrame:
    try:
        table = pd.read_parquet(path)
    except (pyarrow.ArrowException, OSError) as error:
        raise InputError(f"{path} is a damaged Parquet file: {error}") from None
    table = table.reset_index(drop=not any(table.index.names))
    nested = [name for name in table if not pd.api.types.is_hashable(next(iter(table[name]), 0))]
    return table.drop(columns=nested).set_axis(pd.RangeIndex(1, len(table) + 1, name="row"))


def _read_csv(path: Path) -> pd.DataFrame:
    content = read_text(path)
    for separator in SEPARATORS:
        lines = split_lines(path, content, separator)
        for _, header in itertools.islice(lines, MOST_TITLE_ROWS):
            if set(map(plain_name, header)) >= _REQUIRED:
                return _rows_under(path, header, lines)
    first = content.strip().partition("\n")[0].strip()[:200]
    raise InputError(f"{path} needs a header with `seed` and `accuracy`. It starts: {first!r}")


def _rows_under(
    path: Path, header: list[str], lines: Iterator[tuple[int, list[str]]]
) -> pd.DataFrame:
    rows = {}
    for number, fields in lines:
        is_remark = not any(fields[1:]) or fields[0].startswith("# ")
        if fields == header or is_remark:  # joined files repeat their header
            continue
        if any(fields[len(header) :]):
            raise InputError(
                f"{path}, line {number}, has more fields than the header. Quote text and numbers "
                "that hold the separator."
            )
        rows[number] = (fields + [""] * len(header))[: len(header)]
    index = pd.Index(list(rows), name="line")
    return pd.DataFrame(list(rows.values()), index=index, columns=header, dtype=object)


def _name_columns(path: Path, table: pd.DataFrame) -> pd.DataFrame:
    """A column with no name is empty, or holds row numbers."""
    table = table.loc[:, [name != "" for name in table.columns]]
    fixed = {*_REQUIRED, "status", "episode"}
    names = [plain_name(name) if plain_name(name) in fixed else str(name) for name in table.columns]
    if twice := [name for name in names if names.count(name) > 1]:
        raise InputError(f"{path} has two columns named {twice[0]!r}. Rename one.")
    if lacking := sorted(_REQUIRED - set(names)):
        raise InputError(f"{path} has no column {lacking[0]!r}, only {first_few(names, 12)}.")
    return table.set_axis(names, axis="columns")


def _accuracies(path: Path, column: "pd.Series[Any]") -> "pd.Series[float]":
    def refuse(entry: object, problem: str) -> InputError:
        where = place(path, column, column.index[column == entry][0])
        return InputError(f"{where}: the accuracy {str(entry)!r} {problem}")

    def parse(entry: object) -> float:
        text = str(as_value(entry)).removesuffix("%").strip()
        if text.lower() in _NO_RESULT | _NOT_DONE:
            return math.nan
        if not _NUMBER.fullmatch(text):
            raise refuse(entry, "is not a number. Leave it empty if there is no result.")
        if not 0 <= (number := float(text.replace(",", "."))) <= 100:
            raise refuse(entry, "is not between 0 and 100.")
        return number

    accuracies = _map_distinct(column, parse).astype(float)
    in_percent = _map_distinct(column, lambda entry: str(entry).endswith("%")).astype(bool)
    if in_percent.any() and len(fractions := column[~in_percent & (accuracies <= 1)]):
        raise refuse(fractions.iloc[0], "has no % sign, as others do. Use one scale.")
    return accuracies


def _is_not_done(status: object) -> bool:
    return str(status).lower() in _NOT_DONE


def _map_distinct(column: "pd.Series[Any]", convert: Callable[[Any], object]) -> "pd.Series[Any]":
    """A file of episodes has millions of rows, and few distinct entries."""
    codes, distinct = pd.factorize(column, use_na_sentinel=False)
    converted = pd.Series([convert(entry) for entry in distinct], dtype=object)
    merged, values = pd.factorize(converted)
    return pd.Series(pd.Categorical.from_codes(merged[codes], values), index=column.index)
