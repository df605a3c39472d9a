"""The entries of a CSV or Parquet file of accuracies, as spreadsheets and scripts save it."""

import itertools
import re
import sys
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow
import pyarrow.parquet

from fsray.errors import InputError, first_few
from fsray.table_reading import (
    MOST_TITLE_ROWS,
    SEPARATORS,
    count_lines,
    read_text,
    require_size,
    split_lines,
)

REQUIRED = {"seed", "accuracy"}
NAMING_ADVICE = "--seed COLUMN and --accuracy COLUMN name others."
# What the exports of MLflow, Optuna and Ray Tune put before a name.
_EXPORT_PREFIX = re.compile(r"^(metrics\.|params[._]|values_|user_attrs_|config/)")

# Takes a sentence on what was left out, or could have been meant otherwise.
Line = tuple[int, list[str]]
Tell = Callable[[str], None]


def read_entries(path: Path, tell: Tell, named: Mapping[str, str]) -> pd.DataFrame:
    """The index says where in the file each row is. `named` is as for `with_required`."""
    if path.exists() and not path.is_file():
        raise InputError(f"{path} is a folder or a pipe. Name a CSV or Parquet file.")
    try:
        with path.open("rb") as file:
            signature = file.read(4)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    if signature in (b"PK\x03\x04", b"\xd0\xcf\x11\xe0"):
        raise InputError(f"{path} is a workbook or an archive. Save the sheet as CSV.")
    return _read_parquet(path, tell) if signature == b"PAR1" else _read_csv(path, tell, named)


def plain_name(heading: object) -> str:
    """`Accuracy (%)` is `accuracy`."""
    return re.sub(r"\s*(\(%\)|\[%\]|%)$", "", " ".join(str(heading).split())).lower()


def with_required(header: Iterable[object], named: Mapping[str, str]) -> list[str]:
    """The header with the names `seed` and `accuracy`, whose own headings `named` may give."""
    given = list(map(str, header))
    renamed, names = list(given), list(map(plain_name, given))
    for role in REQUIRED:
        wanted = plain_name(named.get(role, role))
        found = [at for at, name in enumerate(names) if name == wanted]
        found = found or [at for at, n in enumerate(names) if _EXPORT_PREFIX.sub("", n) == wanted]
        for at, name in enumerate(names):
            if at in found:
                renamed[at] = role
            elif name == role and renamed[at] == given[at]:
                renamed[at] = f"other {role}"
    return renamed


def _read_parquet(path: Path, tell: Tell) -> pd.DataFrame:
    try:
        metadata = pyarrow.parquet.read_metadata(path)
        require_size(path, metadata.num_rows, metadata.num_columns)
        table = pd.read_parquet(path)
    except (pyarrow.ArrowException, OSError) as error:
        raise InputError(f"{path} is a damaged Parquet file: {error}") from None
    table = table.reset_index(drop=not any(table.index.names))
    nested = [
        str(name)
        for name, column in table.items()
        if column.dtype == object and not pd.api.types.is_hashable(next(iter(column.dropna()), 0))
    ]
    if nested:
        tell(f"Columns of lists or records, which are not read: {first_few(nested)}.")
    return table.drop(columns=nested).set_axis(pd.RangeIndex(1, len(table) + 1, name="row"))


def _read_csv(path: Path, tell: Tell, named: Mapping[str, str]) -> pd.DataFrame:
    content = read_text(path)
    for separator in SEPARATORS:
        lines, above = split_lines(path, content, separator), list[Line]()
        for number, fields in itertools.islice(lines, MOST_TITLE_ROWS):
            if set(names := list(map(plain_name, with_required(fields, named)))) >= REQUIRED:
                require_size(path, count_lines(content), len(fields))
                # Sorting a whole file puts rows above its header.
                rows = (line for line in above if _has_result(line[1], names))
                table = _rows_under(path, fields, names, itertools.chain(rows, lines), tell)
                return _without_comments(table, names, tell)
            above.append((number, fields))
    if re.match(r'\s*(\[\s*)?\{\s*"', content):
        raise InputError(f"{path} holds JSON. Save it as CSV, as with pandas.json_normalize.")
    first = re.match(r"\s*([^\r\n]{0,200})", content)
    start = first[1].strip() if first else ""
    seed, accuracy = (named.get(role, role) for role in ("seed", "accuracy"))
    raise InputError(
        f"{path} needs a header with `{seed}` and `{accuracy}`. It starts: {start!r}. "
        + NAMING_ADVICE
    )


def _has_result(fields: list[str], names: list[str]) -> bool:
    entries = dict(zip(names, fields, strict=False))
    return all(re.fullmatch(r"(# )?[\d.,]+ ?%?", entries.get(name, "")) for name in REQUIRED)


def _rows_under(
    path: Path, header: list[str], names: list[str], lines: Iterable[Line], tell: Tell
) -> pd.DataFrame:
    padding = [""] * len(header)
    numbers, entries, remarks = [], list[str](), []
    for number, fields in lines:
        if fields == header:  # joined files repeat it
            continue
        is_comment = fields[0].startswith("# ") and not _has_result(fields, names)
        if is_comment or not any(fields[1:]):
            remarks.append(str(number))
            continue
        if any(fields[len(header) :]):
            raise InputError(
                f"{path}, line {number}, has more fields than the header. Quote text and numbers "
                "that hold the separator."
            )
        numbers.append(number)
        # A file of episodes has millions of rows, and few distinct entries.
        entries.extend(map(sys.intern, (fields + padding)[: len(header)]))
    if remarks:
        tell(f"Lines taken for remarks, since they hold no result: {first_few(remarks)}.")
    rows = np.array(entries, dtype=object).reshape(-1, len(header))
    return pd.DataFrame(rows, pd.Index(numbers, name="line"), header, dtype=object, copy=False)


def _without_comments(table: pd.DataFrame, names: list[str], tell: Tell) -> pd.DataFrame:
    """`# bn` beside `bn` was commented out, but `# layers` and `# 3` may be names."""
    first = table.iloc[:, 0]
    distinct = set(first.unique())
    marked = {entry for entry in distinct if entry.startswith("# ")}
    commented = {entry for entry in marked if entry[2:].strip() in distinct or names[0] in REQUIRED}
    for entries, words in (
        (commented, "Lines left out, since `# ` comments them out"),
        (marked - commented, "Lines that start with `# `, and count as rows"),
    ):
        if entries:
            tell(f"{words}: {first_few(map(str, table.index[first.isin(entries)]))}.")
    return table[~first.isin(commented)] if commented else table
