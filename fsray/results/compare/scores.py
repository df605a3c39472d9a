"""Reads a table of accuracies, from fsray or not: its values, and which rows have a result."""

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from fsray.errors import InputError, first_few
from fsray.results.compare.score_files import (
    NAMING_ADVICE,
    REQUIRED,
    Tell,
    plain_name,
    read_entries,
    with_required,
)
from fsray.results.compare.statuses import finished_among, is_unfinished
from fsray.results.frames import RAN_TRANSDUCTIVE, TRANSDUCTIVE
from fsray.settings import Value

_NO_RESULT = {"", "-", "--", "–", "—", "?", "na", "n/a", "#n/a", "nan", "none", "null", "\\n"}  # noqa: RUF001
_NUMBER = re.compile(r"[-+]?(\d+([.,]\d*)?|[.,]\d+)(e[-+]?\d+)?", re.IGNORECASE)


def read_scores(
    path: Path,
    tell: Tell,
    axes: Collection[str],
    finished: Collection[str],
    named: Mapping[str, str],
) -> pd.DataFrame:
    """`accuracy` is NaN where a row has no result. The index says where in the file each row is.

    Columns of statuses are used up, unless `axes` names them. `finished` are further statuses
    under which a row counts. `named` has the headings of `seed` and `accuracy`.
    """
    table = read_entries(path, tell, named)
    table = _name_columns(path, table.set_axis(with_required(table, named), axis="columns"))
    if table.empty:
        raise InputError(f"{path} has a header and no rows.")
    columns, counts = {}, pd.Series(True, table.index)
    no_statuses = {*REQUIRED, *map(plain_name, axes)}
    for name in table.columns.drop("accuracy"):
        column = _map_distinct(table[name], as_value)
        meant = finished_among(name, column.cat.categories.tolist(), finished)
        if meant is None or plain_name(name) in no_statuses:
            columns[name] = column
        elif not (is_finished := column.isin(meant)).all():
            counts &= is_finished
            tell(listed := _list_unfinished(column[~is_finished]))
            if not counts.any():
                raise InputError(f"{path} has no finished run. {listed}")
    accuracy = _accuracies(path, table["accuracy"][counts]).reindex(table.index)
    return pd.DataFrame({**columns, "accuracy": accuracy})


def as_value(entry: Any) -> Value:
    """5, `5` and `5.0` are one value. Text stays as it is, and a blank is the empty text."""
    if pd.isna(entry):
        return ""
    text = unicodedata.normalize("NFC", " ".join(str(entry).split()))
    text = re.sub(r"^'(?=[-=+@\d])", "", text)  # a spreadsheet's guard
    if re.fullmatch(r"[-+]?\d{1,300}", text):
        return int(text)  # a seed can be too long for a float
    if not _NUMBER.fullmatch(text) or not math.isfinite(number := float(text.replace(",", "."))):
        return text
    if re.fullmatch(r"[1-9]\d{0,2},\d{3}", text):
        return text  # 1,000 is a thousand to some, and one to others
    return int(number) if number.is_integer() else number


def place(path: Path, table: "pd.DataFrame | pd.Series[Any]", label: object) -> str:
    return f"{path}, {table.index.name} {label}"


def _name_columns(path: Path, table: pd.DataFrame) -> pd.DataFrame:
    fixed, names = {*REQUIRED, "status", "episode", TRANSDUCTIVE, RAN_TRANSDUCTIVE}, {}
    for position, (heading, column) in enumerate(table.items()):
        if heading != "":
            names[position] = plain_name(heading) if plain_name(heading) in fixed else str(heading)
        elif not all(str(entry).isdigit() for entry in column.unique() if entry):  # row numbers
            names[position] = f"column {position + 1}"
    if twice := [name for name, count in Counter(names.values()).items() if count > 1]:
        advice = f", or choose with --{twice[0]} COLUMN" * (twice[0] in REQUIRED)
        raise InputError(f"{path} has two columns named {twice[0]!r}. Rename one{advice}.")
    if lacking := sorted(REQUIRED.difference(names.values())):
        raise InputError(
            f"{path} has no column {lacking[0]!r}, only {first_few(names.values(), 12)}. "
            + NAMING_ADVICE
        )
    return table.iloc[:, list(names)].set_axis(list(names.values()), axis="columns")


def _list_unfinished(statuses: "pd.Series[Any]") -> str:
    kinds = (
        f"{status!r} ({statuses.index.name}{'s' * (len(rows) > 1)} {first_few(map(str, rows), 3)})"
        for status, rows in statuses.groupby(statuses, sort=False, observed=True).groups.items()
    )
    return (
        f"Rows that count as missing by their {statuses.name}: {first_few(kinds, 8)}. "
        "--finished names other values that mean a finished run."
    )


def _accuracies(path: Path, column: "pd.Series[Any]") -> "pd.Series[float]":
    def refuse(entry: object, problem: str) -> InputError:
        where = place(path, column, column.index[column == entry][0])
        return InputError(f"{where}: the accuracy {str(entry)!r} {problem}")

    def parse(entry: object) -> float:
        text = unicodedata.normalize("NFKC", str(as_value(entry))).removesuffix("%").strip()
        if text.lower() in _NO_RESULT or is_unfinished(text):
            return math.nan
        if not _NUMBER.fullmatch(text):
            raise refuse(entry, "is not a number. Leave it empty if there is no result.")
        if not 0 <= (number := float(text.replace(",", "."))) <= 100:
            raise refuse(entry, "is not between 0 and 100.")
        return number

    accuracies = _map_distinct(column, parse).astype(float)
    in_percent = _map_distinct(column, lambda entry: str(entry).endswith("%")).astype(bool)
    # Beside 70, 0.68 is a fraction, and 0.1 is a run that learned nothing.
    is_like_others = (100 * accuracies / accuracies[accuracies > 1].median()).between(1 / 4, 4)
    are_all_marked = bool(in_percent.any() and not (accuracies[~in_percent] > 1).any())
    is_doubtful = is_like_others | are_all_marked
    if len(fractions := column[~in_percent & (accuracies <= 1) & is_doubtful]):
        problem = "looks like a fraction, and others are in percent. Use one scale, or write"
        raise refuse(fractions.iloc[0], f"{problem} {fractions.iloc[0]}% if it is that low.")
    return accuracies


def _map_distinct(column: "pd.Series[Any]", convert: Callable[[Any], object]) -> "pd.Series[Any]":
    """A file of episodes has millions of rows, and few distinct entries."""
    codes, distinct = pd.factorize(column, use_na_sentinel=False)
    converted = pd.Series([convert(entry) for entry in distinct], dtype=object)
    merged, values = pd.factorize(converted)
    return pd.Series(
        pd.Categorical.from_codes(merged[codes], values), column.index, name=column.name
    )
