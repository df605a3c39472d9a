"""`fsray compare`: paired differences from any table of accuracies."""

import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from fsray.errors import InputError, counted, first_few, unknown
from fsray.report import wording
from fsray.report.table import Block, Table
from fsray.results.compare.axis_guessing import OUTPUTS, guess_axes, transductive_mark
from fsray.results.compare.score_files import plain_name
from fsray.results.compare.scores import as_value, place, read_scores
from fsray.settings import Value
from fsray.stats.differences import STATISTICS, paired_differences
from fsray.stats.paired import ALPHA, of_complete
from fsray.stats.sequential import check_most_seeds
from fsray.study.claims import check_margin

_SUMMARIES = {"mean", "avg", "average", "median", "std", "sd", "total", "all"}


@dataclass(frozen=True)
class Comparison:
    differences: pd.DataFrame  # the other axes, `arm` and the statistics
    axes: list[str]
    ignored: list[str]  # columns that were taken for no axis
    notes: Sequence[str] = ()  # on rows that were left out, and pairs that are unlike
    digits: int = 2  # of a difference

    def table(self, baseline: str) -> Table:
        labels = [*self.axes, "arm"]
        records = self.differences.to_dict("records")
        entries = [wording.difference_entries(row, self.digits) for row in records]
        rows = [
            [*(str(row[name]) for name in labels), *each.values()]
            for row, each in zip(records, entries, strict=True)
        ]
        bold = frozenset((i, len(labels)) for i, row in enumerate(records) if row["p_holm"] < ALPHA)
        block = Block("", [*labels, *entries[0]], rows, len(labels), bold)
        notes = [
            f"Accuracy minus that of {baseline}, by {wording.TEST}, with Holm's "
            f"correction for {counted(self.differences['p'].count(), 'comparison')}.",
            wording.TEST_NOTE,
            *[wording.SEEDS_NEEDED_NOTE] * any(each["seeds needed"] for each in entries),
            *self.cautions(),
        ]
        return Table("Paired differences", "", [block], notes)

    def cautions(self) -> Iterator[str]:
        yield from wording.untested_notes(self.differences)
        lacking = self.differences.query("missing > 0 and seeds > 1")
        if lacking["p"].count():
            yield f"Comparisons that leave out seeds without a result: {len(lacking):,}."
        elif len(lacking):
            yield "If the methods did not cause that, --ignore-missing tests the other seeds."
        yield from self.notes
        if self.ignored:
            yield (
                f"These columns are not treated as axes: {', '.join(self.ignored)}. Use --axes to "
                "name the axes."
            )


def compare_file(
    path: Path,
    by: Sequence[str],
    baseline: Sequence[str],
    axes: Sequence[str] | None = None,
    finished: Sequence[str] = (),
    until_resolved: int | None = None,
    negligible: float | None = None,
    accuracy: str = "accuracy",
    seed: str = "seed",
    ignore_missing: bool = False,
) -> Comparison:
    """`baseline` has a value for each column of `by`. `axes` are guessed unless they are given.

    `finished` are statuses that mean a finished run, besides the usual words. `accuracy` and
    `seed` are the headings of those columns. `ignore_missing` tests a row that lacks some results.
    """
    if len(by) != len(baseline):
        raise InputError(f"--baseline needs one value for each column of --by: {', '.join(by)}.")
    check_margin(negligible)
    if until_resolved is not None:
        check_most_seeds(until_resolved)
    elif negligible:
        raise InputError("--negligible ends a comparison early, so it needs --until-resolved.")
    notes: list[str] = []
    headings = {"accuracy": accuracy, "seed": seed}
    scores = read_scores(path, notes.append, [*by, *(axes or ())], finished, headings)
    by = [_column(scores, name) for name in by]
    named = guess_axes(scores, by) if axes is None else [_column(scores, name) for name in axes]
    axes = [axis for axis in dict.fromkeys(named) if axis not in by]
    statistics = [*STATISTICS, *["is_negligible"] * bool(negligible)]
    if taken := {*axes, *by} & set(statistics) | {"arm"} & set(axes):
        raise InputError(f"Rename the column {min(taken)!r} of {path}: the output has that name.")
    for name in (*by, *axes, "seed"):
        _check_values(path, scores[name])
    reference = {name: _value(scores[name], text) for name, text in zip(by, baseline, strict=True)}

    cells = _one_row_a_cell(path, scores, [*by, *axes, "seed"])
    rule = until_resolved, negligible or 0, ignore_missing
    differences = paired_differences(cells, [*by, *axes], reference, *rule)
    if until_resolved:
        notes.append(
            f"Each row stops at its first seed with p < {ALPHA}, or at {until_resolved} seeds. The "
            "intervals and p values allow for testing after every seed."
        )
    if not differences["seeds"].any():
        within = f" within the same {', '.join(axes)} (--axes names others)" if axes else ""
        problem = f"No arm in {path} shares a seed with {','.join(baseline)}{within}."
        raise InputError(" ".join([problem, *notes]))
    names = ["/".join(map(str, row)) for row in differences[by].itertuples(index=False)]
    arms = differences[by[0]] if len(by) == 1 else names
    if (mark := transductive_mark(scores)) and mark not in cells and "transductive" not in by:
        notes += _unlike_arms(scores.dropna(subset="accuracy"), mark, axes, reference)
    used = {*cells.columns, *OUTPUTS}
    return Comparison(
        differences.assign(arm=arms)[[*axes, "arm", *statistics]],
        axes,
        [name for name in scores.columns if name not in used and scores[name].nunique() > 1],
        notes,
        4 if cells["accuracy"].max() <= 1 else 2,
    )


def _unlike_arms(
    scores: pd.DataFrame, mark: str, axes: Sequence[str], reference: Mapping[str, Value]
) -> list[str]:
    rows = scores[[*reference, *axes, mark]].drop_duplicates().to_numpy(object).tolist()
    width, baseline = len(reference), list(reference.values())
    of_baseline = {tuple(row[width:-1]): row[-1] for row in rows if row[:width] == baseline}
    unlike = dict.fromkeys(
        f"{'/'.join(map(str, row[:width]))} ({row[-1]})"
        for row in rows
        if of_baseline.get(tuple(row[width:-1]), row[-1]) != row[-1]
    )
    note = f"Arms that also differ from the baseline in `{mark}`: {first_few(unlike)}."
    return [note] if unlike else []


def _column(scores: pd.DataFrame, name: str) -> str:
    columns = [column for column in scores.columns if column not in ("seed", "accuracy")]
    alike = [column for column in columns if plain_name(column) == plain_name(name)]
    if not alike:
        raise unknown("axis", name, columns)
    return name if name in alike else alike[0]


def _value(column: "pd.Series[Value]", text: str) -> Value:
    values: dict[str, Value] = {str(value).casefold(): value for value in column.unique()}
    if (wanted := str(as_value(text)).casefold()) not in values:
        raise unknown(str(column.name), text, map(str, values.values()))
    return values[wanted]


def _check_values(path: Path, column: "pd.Series[Value]") -> None:
    spellings: dict[str, Value] = {}
    for line, value in column.drop_duplicates().items():
        where = place(path, column, line)
        if value == "":
            raise InputError(f"{where}, has no {column.name!r}. Fill it in, or remove the row.")
        plain = unicodedata.normalize("NFKC", str(value)).casefold().removesuffix(".")
        if (other := spellings.setdefault(plain, value)) != value:
            raise InputError(
                f"{where}, has {value!r} where others have {other!r}. Use one spelling."
            )
        if column.name == "seed" and plain in _SUMMARIES:
            raise InputError(f"{where}, sums up other rows and is no seed. Remove it.")


def _one_row_a_cell(path: Path, scores: pd.DataFrame, cell: list[str]) -> pd.DataFrame:
    """Episodes are averaged: they are no replicates of training."""
    identity = list(dict.fromkeys([*cell, "episode"] if "episode" in scores else cell))
    repeated = scores[scores.duplicated(identity, keep=False)]
    if len(repeated):
        twins = repeated[repeated.groupby(identity, sort=False, observed=True).ngroup() == 0]
        shared = ", ".join(f"{name}={twins[name].iloc[0]}" for name in identity)
        raise InputError(
            f"{place(path, scores, twins.index[1])}, repeats {scores.index.name} {twins.index[0]} "
            f"({shared}). Remove one, or name the columns that tell them apart with --axes."
        )
    episodes = scores.groupby(cell, sort=False, observed=True)["accuracy"]
    means = of_complete(episodes, "mean").reset_index()
    return means.astype(dict.fromkeys(cell, object)).infer_objects()
