"""Tells the axes of somebody's table from its timings, dates and remarks."""

import re
from collections.abc import Sequence

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from fsray.fewshot.dotted import flatten
from fsray.fewshot.settings import STEP_AXES, Experiment
from fsray.results.cells import MEASURES, is_measure
from fsray.results.compare.score_files import plain_name
from fsray.results.frames import RAN_TRANSDUCTIVE, TRANSDUCTIVE

# In most tables, `precision` is a score.
_SURE_AXES = {
    *(flatten(Experiment()).keys() - {"arm", "weights", "precision", *STEP_AXES}),
    *("dataset", "domain", "shot", "way"),
}
OUTPUTS = {
    *MEASURES,
    "seed",
    "episode",
    "run_id",
    "error",
    "untuned_accuracy",
    "saw",
    RAN_TRANSDUCTIVE,
}
_COST = re.compile(
    r"(?<![a-z])(seconds|secs?|ms|minutes|hours|(run)?time|duration|elapsed|flops)\W*s?\W*$"
)

# A number for each row, which rows share if they agree in some columns.
Groups = NDArray[np.intp]


def guess_axes(scores: pd.DataFrame, by: Sequence[str]) -> list[str]:
    """The axes besides `by`: fsray's settings, and the other columns that tell rows apart.

    Another column is an axis if its values come back in other arms and seeds, rows would be
    repeated without it, and it leaves the grid about as full as it was.
    """
    columns = [name for name in scores.columns if name not in by and not _is_result(name)]
    sure = [name for name in columns if plain_name(name) in _SURE_AXES]
    doubtful = [
        name
        for name in columns
        if name not in sure and scores[name].nunique() > 1 and _recurs(scores, name, by)
    ]
    replicates = _groups(scores, [*by, "seed"])

    def fullness(points: Groups) -> float:
        return _count(_crossed(points, replicates)) / _count(points)

    doubtful.sort(key=lambda name: (fullness(_groups(scores, [name])), name))
    episode = ["episode"] if "episode" in scores else []
    needed = _needed(scores, doubtful, [*sure, *by, "seed", *episode])
    # What is left may only tell a repeated run from its twin, which the caller must hear of.
    whole = fullness(_groups(scores, [*sure, *needed]))
    axes = sure + [
        name
        for name in needed
        if whole > 0.6 * fullness(_groups(scores, [*sure, *(set(needed) - {name})]))
    ]
    if TRANSDUCTIVE in scores and (
        RAN_TRANSDUCTIVE in scores or _varies(scores, TRANSDUCTIVE, [*by, *axes])
    ):
        axes.append(TRANSDUCTIVE)
    return [name for name in scores.columns if name in axes and name not in by]


def transductive_mark(scores: pd.DataFrame) -> str | None:
    """The column that says which rows were run transductively."""
    return next((name for name in (RAN_TRANSDUCTIVE, TRANSDUCTIVE) if name in scores), None)


def _varies(scores: pd.DataFrame, mark: str, arm: list[str]) -> bool:
    """fsray leaves a failed cell unmarked, which says nothing unless it has a marked twin."""

    def within(rows: pd.DataFrame, columns: list[str]) -> bool:
        return _count(_groups(rows, [*columns, mark])) > _count(_groups(rows, columns))

    return within(scores.dropna(subset="accuracy"), arm) or within(scores, [*arm, "seed"])


def _needed(scores: pd.DataFrame, columns: Sequence[str], given: Sequence[str]) -> list[str]:
    """Drops each column in turn that tells no rows apart which the others do not."""
    following = [_groups(scores, given)]
    for name in reversed(columns):
        following.append(_crossed(following[-1], _groups(scores, [name])))
    distinct, needed, kept = _count(following.pop()), [], _groups(scores, [])
    for name in columns:
        if _count(_crossed(kept, following.pop())) < distinct:
            needed.append(name)
            kept = _crossed(kept, _groups(scores, [name]))
    return needed


def _groups(scores: pd.DataFrame, columns: Sequence[str]) -> Groups:
    groups = np.zeros(len(scores), np.intp)
    for name in columns:
        groups = _crossed(groups, pd.factorize(scores[name])[0])
    return groups


def _crossed(first: Groups, second: Groups) -> Groups:
    return pd.factorize(first * _count(second) + second)[0]


def _count(groups: Groups) -> int:
    return int(groups.max(initial=0)) + 1


def _is_result(heading: str) -> bool:
    name = plain_name(heading)
    return (
        is_measure(name) or name in {*OUTPUTS, TRANSDUCTIVE, "device"} or bool(_COST.search(name))
    )


def _recurs(scores: pd.DataFrame, name: str, by: Sequence[str]) -> bool:
    """Whether most rows share their value with another arm of the same seed."""
    distinct = scores[[name, "seed", *by]].drop_duplicates()
    arms = distinct.groupby([name, "seed"], sort=False, observed=True).size()
    return bool(arms[arms > 1].sum() >= arms.sum() / 2)
